"""The wrapper under faults with workers.on_failure: shrink, with and without a reknit.Loop."""

import collections
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from ddp_lab import SHRINK, Run, run_under_gloo

from harness import DEADLINE_S, REKNIT, ROOT, reknit, wait_until
from lab import COMMON

EXAMPLES = ROOT / "examples" / "pytorch"
NO_RESTART = {"workers.restart": False}
# So that some gradients have left when a worker is held in backward.
SMALL_BUCKETS = {"reducer.bucket_size": 0}


@pytest.fixture
def train(lab, python):
    def start(workers, holds=(), settings=None, **options):
        settings = SHRINK | SMALL_BUCKETS | (settings or {})
        return Run(lab, python, workers, "trainer.py", holds, settings, **options)

    return start


def finish(run, workers):
    """The job ends well, and this many workers have the same model, optimiser and the rest."""
    run.job.wait()
    run.job.assert_each_step_once(run.job.summary["steps"])
    ends = run.events("ended")
    assert sorted(rank for _, _, rank, _, _ in ends) == list(range(workers))
    assert {(size, digest) for *_, size, digest in ends} == {(workers, ends[0][-1])}
    return ends[0][-1]


def tallies(run):
    """By turn. All workers have the same."""
    seen = collections.defaultdict(set)
    for _, _, turn, tally in run.events("tally"):
        seen[turn].add(tally)
    assert all(len(values) == 1 for values in seen.values())
    return {turn: values.pop() for turn, values in seen.items()}


def mean_of(*ranks):
    return pytest.approx(sum(2**rank for rank in ranks) / len(ranks))


def saved(path):
    import torch

    return {name: tensor.numpy().tobytes() for name, tensor in torch.load(path).items()}


# ---- With no Loop


def test_the_examples_get_the_bits_of_pytorchs_ddp(lab, python, tmp_path):
    text = (EXAMPLES / "stock.py").read_text()
    text = text.replace('("reknit")', f'("gloo", "file://{tmp_path}/store", None, 2, RANK)')
    text = text.replace("reknit.Distributed", "nn.parallel.Distributed")
    text = text.replace("import reknit", "import os; RANK = int(os.environ['RANK'])")
    # Gloo's threads can deadlock with the end of its group.
    text = text.replace("dist.destroy_process_group()", "dist.barrier(); os._exit(0)")
    (tmp_path / "original.py").write_text(text)
    ends = run_under_gloo([*python, tmp_path / "original.py", tmp_path / "original.pt"])
    assert [status for status, _ in ends] == [0, 0], ends

    for name in ("stock", "stock_loop"):
        command = [*python, EXAMPLES / f"{name}.py", tmp_path / f"{name}.pt"]
        job = lab.start(COMMON | {"workers.count": 2}, command).wait()
        job.assert_each_step_once(4 * 32)
        assert "epoch 3: loss" in job.stdout
        assert saved(tmp_path / f"{name}.pt") == saved(tmp_path / "original.pt")


def test_four_workers_finish_through_two_kills(train):
    run = train(4, [(0, "backward 2"), (1, "all_reduce 4")], NO_RESTART)
    run.kill_at(0, "backward 2")
    run.kill_at(1, "all_reduce 4", victim=2)
    finish(run, workers=2)
    means = [mean_of(0, 1, 2, 3), *[mean_of(1, 2, 3)] * 3, *[mean_of(1, 3)] * 2]
    assert tallies(run) == dict(enumerate(means, 1))
    changes = [event[2:] for event in run.events("change") if event[0] == "worker-0-3"]
    assert changes == [[2, 3], [1, 2]]


@pytest.mark.parametrize("victim", ["membership", "host-0", "buffers"])
def test_the_death_of_a_service_changes_nothing(train, victim):
    places = ["wrapped", "backward 2", "all_reduce 4"]
    run = train(2, [(1, place) for place in places], epochs=1)
    for place in places:
        run.kill_at(1, place, victim)
    finish(run, workers=2)
    assert tallies(run) == dict.fromkeys(range(1, 7), 1.5)
    assert not run.events("change")


def test_a_replacement_is_refused_with_the_lines_to_add(train):
    run = train(2, [(0, "backward 3")], joiners=1)
    run.kill_at(0, "backward 3")
    wait_until(lambda: "loop.batches" in run.job.log("worker-0-0"), "the refusal")
    (run.folder / "enough").touch()
    finish(run, workers=1)
    for line in ("loop = reknit.Loop(optimizer=optimizer", "for epoch in loop.epochs("):
        assert line in run.job.log("worker-0-0")
    assert "reknit.Loop" in run.job.stdout + run.job.stderr


def test_a_long_evaluation_on_rank_0_evicts_nobody(train):
    places = ["first evaluation", "evaluation 0", "evaluation 1"]
    short = {"membership.stall": "1s"}
    run = train(2, [(0, place) for place in places], short)
    for place in places:
        run.wait_at(0, place)
        time.sleep(1.5)
        run.release(0, place)
    finish(run, workers=2)
    run.job.assert_undisturbed(workers=2)


def test_a_rank_that_outstays_the_timeout_is_left_behind(train):
    run = train(2, [(1, "forward 2")], NO_RESTART, timeout=3, epochs=1)
    finish(run, workers=1)
    assert tallies(run) == {1: 1.5} | dict.fromkeys(range(2, 7), 1)


def test_a_crash_after_the_last_step_fails_the_run(lab, python, tmp_path):
    (tmp_path / "saves.py").write_text(
        "import atexit, time, reknit, torch, torch.distributed as dist\n"
        "atexit.register(time.sleep, 0.5)  # so that the job has ended before it exits\n"
        "dist.init_process_group('reknit')\n"
        "reknit.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()\n"
        "if dist.get_rank() == 0: raise OSError('the disk is full')\n"
    )
    job = lab.start(COMMON | SHRINK | {"workers.count": 2}, [*python, tmp_path / "saves.py"]).wait(
        status=1
    )
    assert "a worker then failed: worker-0-0" in job.stderr
    assert "the disk is full" in job.stderr
    assert job.summary["steps"] == 1


def test_a_crash_before_the_last_step_does_not(train):
    run = train(2, [(0, "forward 6"), (1, "forward 6")], NO_RESTART, epochs=1)
    run.wait_at(0, "forward 6")
    run.job.signal(signal.SIGABRT, "worker-0-0")
    wait_until(lambda: "SIGABRT" in run.job.stdout, "the crash to be reported")
    run.release(1, "forward 6")
    finish(run, workers=1)


def test_a_script_that_may_have_noted_the_world_size_is_warned(lab, python, tmp_path):
    (tmp_path / "notes.py").write_text(
        "import os, reknit, torch, torch.distributed as dist\n"
        "dist.init_process_group('reknit')\n"
        "model = reknit.DistributedDataParallel(torch.nn.Linear(1, 1))\n"
        "for step in range(3):\n"
        "    if step == 2 and dist.get_rank() == 1: os.kill(os.getpid(), 9)\n"
        "    model(torch.ones(1)).sum().backward()\n"
    )
    job = lab.start(
        COMMON | SHRINK | NO_RESTART | {"workers.count": 2}, [*python, tmp_path / "notes.py"]
    )
    assert job.wait().log("worker-0-0").count("the world size has changed") == 1


def test_a_second_run_without_a_loop_is_sent_to_another_directory(train, lab):
    run = train(1, epochs=1)
    finish(run, workers=1)
    assert "use another run directory" in lab.resume(run.job).wait(status=2).stderr


def test_plain_python_trains_alone(python, tmp_path):
    command = [*python, EXAMPLES / "stock_loop.py", tmp_path / "model.pt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE_S)
    assert done.returncode == 0, done.stderr
    assert "epoch 3: loss" in done.stdout
    assert saved(tmp_path / "model.pt")


def test_torchrun_is_refused(python):
    for status, error in run_under_gloo([*python, EXAMPLES / "stock.py"]):
        assert status == 1
        assert "one of 2 processes that reknit did not start" in error


def test_spawn_is_refused(lab, python, tmp_path):
    (tmp_path / "spawns.py").write_text(
        "import reknit, torch\n"
        "def main(rank): torch.distributed.init_process_group('reknit', world_size=2, rank=rank)\n"
        "torch.multiprocessing.start_processes(main, nprocs=2, start_method='fork')\n"
    )
    job = lab.start(COMMON | NO_RESTART | {"workers.count": 1}, [*python, tmp_path / "spawns.py"])
    assert "In place of torchrun or spawn" in job.wait(status=1).log("worker-0-0")


def test_plan_shows_the_wrapped_model(python):
    done = reknit("plan", EXAMPLES / "stock.yaml", "--", *python, EXAMPLES / "stock.py")
    assert done.returncode == 0, done.stderr
    for name in ("0.weight", "3.bias", "1.running_mean"):
        assert name in done.stdout


def test_a_drill_skips_what_is_not_promised(tmp_path):
    # A drill strikes only its own descendants, and so no fork of the `python` fixture.
    command = [REKNIT, "drill", EXAMPLES / "stock-drill.yaml", "--dir", tmp_path / "drill"]
    command += ["--", sys.executable, EXAMPLES / "stock_loop.py"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=3 * DEADLINE_S
    )
    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads((tmp_path / "drill" / "report.json").read_text())["checks"]
    skipped = {check["name"] for check in checks if check["status"] == "skipped"}
    assert skipped == {"deterministic", "digest", "samples"}


# ---- With a Loop

JOINS = {
    "batches": ({"style": "batches", "scales": True, "loaders": 1}, "backward 3"),
    "accumulation": ({"style": "batches", "accumulates": 3, "hook": True}, "forward 5"),
    "gan": ({"style": "gan", "scales": True}, "between 3"),
    "iterations": ({"style": "iterations"}, "all_reduce 3"),
}


@pytest.mark.parametrize(("options", "place"), JOINS.values(), ids=JOINS)
def test_a_replacement_joins_live(train, options, place):
    run = train(3, [(0, place)], joiners=1, **options)
    run.kill_at(0, place)
    finish(run, workers=3)
    run.job.assert_no_crash()
    assert ["worker-0-0", 1, 2] in [event[:3] for event in run.events("ended")]
    assert not run.job.events("resume")


def test_samples_are_dealt_over_the_live_workers(train):
    run = train(3, [(1, "backward 1")], NO_RESTART, style="batches")
    run.kill_at(1, "backward 1")
    finish(run, workers=2)
    # 12 samples and then 8 at a time leave 4, which are filled up to whole batches.
    for wanted, repeats in [(0, 4), (1, 0)]:
        dealt = [batch for *_, epoch, _, batch in run.events("samples") if epoch == wanted]
        assert {len(batch) for batch in dealt} == {4}
        assert {sample for batch in dealt for sample in batch} == set(range(48))
        assert 4 * len(dealt) == 48 + repeats


@pytest.mark.parametrize(
    ("style", "place"),
    [("batches", "forward 3"), ("batches", "all_reduce 4"), ("gan", "forward 3")],
)
def test_a_job_that_is_short_of_workers_is_joined(train, style, place):
    options = {"style": style, "accumulates": 1 if style == "gan" else 2, "joiners": 1}
    run = train(2, [(0, place)], {"workers.min": 2}, **options)
    run.kill_at(0, place)
    finish(run, workers=2)
    run.job.assert_no_crash()


def test_a_replacement_before_the_first_step_takes_the_others_model(train):
    run = train(2, [(0, "wrapped"), (1, "wrapped")], style="iterations", joiners=1)
    run.wait_at(1, "wrapped")
    run.kill_at(0, "wrapped")
    wait_until(lambda: len(run.events("wrapped")) == 3, "the replacement")
    run.release(1, "wrapped")
    finish(run, workers=2)
    assert [event[2] for event in run.events("first")] == [run.events("wrapped")[0][2]] * 2


def test_a_replacement_that_misses_the_last_step_does_no_harm(train):
    run = train(2, [(0, "end")], style="batches", epochs=1)
    run.kill_at(0, "end")
    finish(run, workers=1)
    run.job.assert_no_crash()


def test_a_replacement_that_is_ready_only_after_the_loop_does_no_harm(train):
    run = train(2, [(0, "forward 2"), (1, "end")], style="iterations", joiners=1)
    run.wait_at(0, "forward 2")
    run.hold(0, "wrapped")
    run.kill_at(0, "forward 2")
    run.wait_at(0, "wrapped")
    (run.folder / "enough").touch()
    run.wait_at(1, "end")
    run.release(0, "wrapped")
    run.release(1, "end")
    finish(run, workers=1)
    run.job.assert_no_crash()


def test_several_hosts(train):
    holds = [("worker-1-0", "backward 2")]
    run = train(2, holds, {"hosts": 2}, style="batches", joiners=1)
    run.kill_at(*holds[0])
    finish(run, workers=4)
    assert tallies(run)[1] == mean_of(0, 1, 2, 3)
    assert tallies(run)[2] == mean_of(0, 1, 3)
    assert all(rank == given for _, life, rank, given, _ in run.events("began") if not life)


def test_another_machine_joins_and_rank_0_is_preempted(train, lab):
    run = train(2, [], NO_RESTART, style="batches", joiners=1)
    run.job.wait_for_workers(2)
    other = lab.join(run.job, {"workers.count": 1})
    run.job.wait_for_workers(3)
    run.job.signal(signal.SIGTERM, "worker-0-0")
    run.job.wait_for_workers(2)
    (run.folder / "enough").touch()
    finish(run, workers=2)
    other.wait().assert_no_crash()


def test_a_frozen_worker_starts_over_and_joins(train):
    lease = {"membership.lease": "2s"}
    run = train(2, [(0, "forward 5")], lease, style="iterations", freezes=3, joiners=1)
    run.wait_at(0, "forward 5")
    [[name, _, pid]] = run.events("frozen")
    os.kill(pid, signal.SIGCONT)
    run.release(0, "forward 5")
    finish(run, workers=2)
    assert "has missed steps, and starts over" in run.job.log(name)
    assert tallies(run)[4] == mean_of(0)


def test_a_run_directory_resumes_to_the_same_bits(train, lab):
    options = {"style": "batches", "is_repeatable": True, "scales": True}
    whole = finish(train(2, **options), workers=2)

    run = train(2, [(0, "forward 4")], **options)
    run.wait_at(0, "forward 4")
    run.job.process.terminate()
    wait_until(lambda: "stop" in run.job.stdout.lower(), "the job to begin stopping")
    run.release(0, "forward 4")
    assert run.job.wait().last("stopped")["step"] < 12
    assert not run.events("ended")
    run.job = lab.resume(run.job)
    assert finish(run, workers=2) == whole

    longer = train(2, epochs=1, **options)
    finish(longer, workers=2)
    (longer.folder / "events").unlink()
    longer.job = lab.resume(longer.job, {"custom.epochs": 2})
    assert finish(longer, workers=2) == whole


# ---- On a GPU, where backward's hooks run on another thread


@pytest.mark.cuda
def test_survivors_average_on_a_gpu(train):
    run = train(3, [(0, "backward 2")], NO_RESTART, cuda=True, epochs=1)
    run.kill_at(0, "backward 2")
    finish(run, workers=2)
    assert tallies(run) == dict(enumerate([mean_of(0, 1, 2), *[mean_of(1, 2)] * 3], 1))


@pytest.mark.cuda
@pytest.mark.parametrize(("options", "place"), JOINS.values(), ids=JOINS)
def test_a_replacement_joins_live_on_a_gpu(train, options, place):
    test_a_replacement_joins_live(train, options | {"cuda": True}, place)
