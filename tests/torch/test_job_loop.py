"""The loop of reknit.Job: what it gives a script, and the ways out of it."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict

import pytest
from job_lab import DEVICES, SCRIPTS, Scripts, notes

from harness import DEADLINE_S, REKNIT, matches, process_stat, read_tensors, wait_until
from lab import SHORT_LEASE


@pytest.fixture(scope="module")
def plain(references, python):
    return Scripts(references, python).finish("stories.py plain", 1)


def test_every_share_and_update_finds_the_same_world_on_any_worker(scripts):
    settings = {"workers.threads": 2, "buffers": [{"match": "untouched", "policy": "mean"}]}
    jobs = [scripts.finish("facts.py", n, settings, num_workers=n // 5) for n in (1, 5)]
    draws = defaultdict(set)
    for job in jobs:
        assert set(notes(job, "threads")) == {2}
        for place, numbers in notes(job, "draws"):
            draws[place].add(tuple(numbers))
        steps = {tuple(step) for step in notes(job, "steps")}
        assert steps == {(1, 4, 0, False), (2, 4, 0, True), (3, 4, 1, False), (4, 4, 1, True)}
        shares = {(e, step, share): samples for e, step, share, samples in notes(job, "samples")}
        assert len(shares) == 16 and all(shares.values())
        for epoch in (0, 1):
            samples = [s for (e, *_), share in shares.items() if e == epoch for s in share]
            assert sorted(samples) == list(range(23))
    assert len(draws) == 2 + 4 * (2 + 2 * 4) and all(len(seen) == 1 for seen in draws.values())
    numbers = [number for (seen,) in draws.values() for number in seen]
    assert len(set(numbers)) == len(numbers), "two places have the same random numbers"


def test_workers_order_a_set_of_strings_alike(lab):
    script = "import os; print(hash('a'), os.environ['REKNIT_RUN_WORKER'])"
    job = lab.start({"workers.count": 2, "workers.restart": False}, [sys.executable, "-c", script])
    job.wait(1)
    assert job.log("worker-0-0").split()[0] == job.log("worker-0-1").split()[0]


def test_hosts_change_no_bit(scripts, plain):
    scripts.finish("stories.py plain", 2, {"hosts": 2}).assert_same_state(plain)


def test_an_autocast_around_the_whole_loop_leaves_no_worker_with_old_weights(scripts):
    reference = scripts.finish("stories.py autocast_throughout", 1)
    scripts.disturbed("stories.py autocast_throughout", 2).assert_same_state(reference)


def test_a_joiner_gets_a_modules_numbers_but_not_the_key_of_its_cache(scripts):
    reference = scripts.finish("stories.py caches", 1)
    scripts.disturbed("stories.py caches", 2).assert_same_state(reference)
    assert (reference.stdout + reference.stderr).count("each worker has its own") == 1


def test_metrics_are_weighted_and_reach_the_history_and_the_summary(scripts):
    job = scripts.finish("stories.py metrics", 3)
    expected = [{"value": pytest.approx(10 * n + 14 / 6), "rare": 7} for n in (1, 2, 3)]
    assert [commit["metrics"] for commit in job.events("commit")] == expected
    assert sorted(notes(job, "metrics"), key=lambda m: m["value"])[::3] == expected
    assert matches(job.summary, ones=1, final=1.5, rare=7)


def test_what_is_logged_after_a_commit_goes_with_the_next(scripts):
    job = scripts.finish("stories.py late_metrics", 2)
    metrics = [commit["metrics"] for commit in job.events("commit")]
    assert [(m.get("after"), m.get("accuracy")) for m in metrics] == [
        (None, None),
        (1, 0.5),
        (2, None),
    ]
    assert matches(job.summary, after=3, accuracy=0.5, loss=metrics[-1]["loss"])


def test_the_job_file_wins_over_the_script(scripts, plain):
    job = scripts.finish("stories.py plain", 2, {"steps": 3, "batch.size": 10, "batch.shares": 2})
    assert job.summary["steps"] == 3
    assert "batch.size is 10 in the job, which wins over 22" in job.stdout + job.stderr
    header = job.checkpoint(3).read_bytes()
    label = json.loads(header[8 : 8 + int.from_bytes(header[:8], "little")])["__metadata__"]
    assert [label[f"reknit.{key}"] for key in ("seed", "batch_size", "shares")] == ["7", "10", "2"]


@pytest.mark.parametrize("story", ["plain", "duties"])
def test_plan_shows_a_scripts_buckets_and_buffers(python, tmp_path, story):
    file = tmp_path / "job.yaml"
    file.write_text("buffers: [{match: '*.running_*', policy: mean}]")
    command = [REKNIT, "plan", file, "--", *python, SCRIPTS / "stories.py", story]
    environment = os.environ | {"CUES": json.dumps({"folder": str(tmp_path)})}
    plan = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=DEADLINE_S
    )
    assert plan.returncode == 0, plan.stderr
    assert "3.weight" in plan.stdout and "1.running_var: mean" in plan.stdout
    assert "the loop has ended" not in plan.stdout


def test_clipping_in_a_share_is_what_gets_reduced(scripts):
    assert scripts.finish("stories.py clipped", 2, {"reducer.bucket_size": 0}).summary["steps"] == 3


def test_a_steps_gradient_lasts_for_as_long_as_the_script_holds_it(scripts):
    reference = scripts.finish("stories.py kept_gradients", 1)
    scripts.disturbed("stories.py kept_gradients", 2).assert_same_state(reference)


def test_what_is_ignored_stays_with_each_worker(scripts, plain):
    job = scripts.disturbed("stories.py ignored", 2)
    assert (
        read_tensors(job.checkpoint(12))["0.weight"]
        == read_tensors(plain.checkpoint(12))["0.weight"]
    )
    assert "process" not in read_tensors(job.checkpoint(12))


# ---- Loading


@pytest.fixture(scope="module")
def loaded_in_place(references, python):
    return Scripts(references, python).finish("stories.py loading", 1, num_workers=0)


def test_loader_processes_change_no_bit_through_swaps(scripts, loaded_in_place):
    job = scripts.disturbed("stories.py loading", 3, num_workers=2, unreadable=50)
    job.assert_same_state(loaded_in_place)
    assert (job.folder / "unread").exists() and len(set(notes(job, "loaders"))) > 6


def test_a_killed_workers_loaders_neither_hide_its_death_nor_stay(scripts, loaded_in_place):
    # The lease is ten minutes, and `wait` finds whatever is left of the run's session.
    job = scripts.start("stories.py loading", 1, python=[sys.executable], num_workers=2, hold=2)
    job.wait_for("commit", step=2)
    # The process that loaded the samples for the data check has exited.
    loaders = set(filter(process_stat, notes(job, "loaders")))
    for loader in loaders:
        os.kill(loader, signal.SIGSTOP)  # so that PyTorch's own watchdog cannot end it
    job.signal(signal.SIGKILL, "worker-0-0")
    job.wait_for("lost", name="worker-0-0")
    wait_until(lambda: all(process_stat(p)[:1] in ([], ["Z"]) for p in loaders), "them to die")
    assert len(loaders) == 2


# ---- Leaving


def test_break_ends_the_job_at_that_step(scripts, plain):
    job = scripts.disturbed("stories.py early_stopping", 3)
    job.assert_same_state(plain)
    assert len(notes(job, "ends")) == 3


def test_a_worker_that_breaks_alone_fails_alone(scripts, plain):
    job = scripts.start("stories.py lone_break", 3).wait()
    job.assert_same_state(plain)
    assert job.events("lost")


@pytest.mark.parametrize("workers", [1, 3])
def test_a_share_that_is_left_counts_for_nothing_and_comes_again(scripts, plain, workers):
    job = scripts.finish("stories.py retry", workers, {"reducer.bucket_size": 0})
    job.assert_same_state(plain)
    assert (job.folder / "raised").exists() and (job.folder / "broke").exists()


def test_an_exception_shows_once_with_its_worker_step_and_share(scripts):
    job = scripts.start("stories.py exception", 3, {"workers.crash_limit": 3}).wait(1)
    output = job.stdout + job.stderr
    assert output.count("Traceback") == 1 and 'raise ValueError("a bad sample")' in output
    assert re.search(r"worker-0-\d failed in share 2 of step 5: ValueError: a bad sample", output)


@pytest.mark.parametrize("place", ["share", "update"])
def test_a_frozen_worker_that_wakes_joins_again(scripts, plain, place):
    # In a share, the script's variables are of a step that is past, so it starts from its top.
    lives = {5: 2, 9: 3 if place == "share" else 2}
    job = scripts.start("stories.py frozen", 2, SHORT_LEASE, place=place, hold=5, lives=lives)
    (frozen,) = wait_until(lambda: notes(job, "frozen"), "a worker to freeze")
    job.wait_for("commit", step=5)
    os.kill(frozen, signal.SIGCONT)
    wait_until(lambda: notes(job, "awake"), "it to wake")
    (job.folder / "go").touch()
    job.wait().assert_same_state(plain)
    assert job.events("transferred")


def press_control_c(process):
    os.killpg(process.pid, signal.SIGINT)


def test_control_c_stops_a_run_with_a_checkpoint(scripts):
    job = scripts.start("stories.py endless", 2)
    job.wait_for("commit", step=3)
    press_control_c(job.process)
    job.wait(-signal.SIGINT)
    assert job.checkpoint_steps()[-1] == job.last("commit")["step"]
    assert not re.search("Traceback|the loop has ended", job.describe())


def test_plain_python_has_the_same_bits_and_stops_and_resumes(plain, tmp_path):
    (tmp_path / "job.yaml").write_text("seed: 7")
    # A shell ignores SIGINT for what it runs in the background.
    command = ["setpriv", "--pdeathsig", "KILL", "env", "--default-signal=INT", sys.executable]
    command += [SCRIPTS / "stories.py", "plain"]
    history = tmp_path / "run" / "history.jsonl"

    def options(**cues):
        cues = json.dumps({"folder": str(tmp_path), "alone": True} | cues)
        return {"env": os.environ | {"CUES": cues}, "text": True, "stdout": subprocess.PIPE}

    with subprocess.Popen(command, start_new_session=True, **options(brake=5)) as script:
        wait_until(lambda: history.exists() and '"step":5' in history.read_text(), "five steps")
        press_control_c(script)
        output = script.communicate(timeout=DEADLINE_S)[0]
    assert script.returncode == 130 and "the loop has ended" not in output
    assert list(tmp_path.glob("run/checkpoints/step-*"))
    output = subprocess.run(command, check=True, timeout=DEADLINE_S, **options()).stdout
    assert "the loop has ended" in output and history.read_text().count('"step":5,"gen') == 1
    assert (
        json.loads((tmp_path / "run/summary.json").read_text())["digest"] == plain.summary["digest"]
    )


# ---- Beside PyTorch's own


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shares", "steps"), [(2, 50), (3, 1), (4, 1)])
def test_shares_are_the_ranks_of_ddp_over_gloo(scripts, python, tmp_path, shares, steps, device):
    from safetensors.numpy import load_file

    arguments = [device, str(steps), str(shares)]
    command = [*python, SCRIPTS / "beside_ddp.py", tmp_path / "theirs", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(shares)]
    for rank in ranks:
        scripts.lab.callback(rank.kill)
    assert [rank.wait(DEADLINE_S) for rank in ranks] == [0] * shares
    scripts.finish(["beside_ddp.py", tmp_path / "ours", *arguments], 2)
    ours, theirs = load_file(tmp_path / "ours"), load_file(tmp_path / "theirs")
    assert ours.keys() == theirs.keys() and ours["1.num_batches_tracked"] == steps
    if shares == 2:
        assert read_tensors(tmp_path / "ours") == read_tensors(tmp_path / "theirs")
    for name in (name for name in ours if name.startswith("gradient")):
        assert abs(ours[name] - theirs[name]).max() <= 1e-6
