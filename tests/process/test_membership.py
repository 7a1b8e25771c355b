"""Hosts and workers join, leave with notice, and are turned away."""

import socket
import time
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest

from harness import process_stat, wait_until
from lab import STEPS, needs_namespace


def test_a_host_joins_and_gets_the_state_from_a_peer(lab, finish):
    head = lab.running_probe()
    guest = lab.join(head, {"workers.count": 3})
    plan = head.wait_for_workers(5)
    assert set(guest.processes("worker")) < set(plan["workers"])
    assert head.events("plan", after_step=bool, joiners=bool)
    assert not head.checkpoint_steps()
    finish(head)
    guest.wait().assert_no_crash()


@pytest.mark.plain_only
def test_100_mib_of_state_reach_joiners_near_and_far(lab):
    size = {"custom.ballast_bytes": 100 << 20, "batch.shares": 1, "workers.count": 1}
    head = lab.running_probe(size | {"reducer.chunk_size": "256KiB"})
    guest = lab.join(head)
    head.wait_for_workers(2)
    head.signal(SIGKILL, "worker-0-0")
    head.wait_for("plan", joiners=["worker-0-0"])
    head.wait_for_workers(2)
    head.assert_each_step_once(head.stop())
    guest.wait()


def test_a_host_with_no_workers_serves_chunks(lab, finish):
    head = lab.running_probe({"hosts": 2})
    server = lab.join(head, {"workers.count": 0})
    plan = head.wait_for("plan", hosts=lambda names: len(names) == 3)
    assert len(plan["workers"]) == 4
    head.wait_for("commit")
    (reducer,) = server.processes()
    server.signal(SIGKILL, reducer)
    head.wait_for("lost", name=reducer)
    head.wait_for("plan", hosts=lambda names: len(names) == 3)
    finish(head)
    server.wait().assert_no_crash()


def test_a_head_with_no_workers_keeps_the_checkpoints(lab, finish):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    head = lab.probe({"workers.count": 0, "network.port": port, "steps": 40})
    guest = lab.join(head, {"workers.count": 2})
    finish(head)
    guest.wait()


def test_a_whole_joined_host_dies(lab, finish):
    head = lab.running_probe()
    guest = lab.join(head)
    head.wait_for_workers(4)
    (reducer,) = guest.processes("reducer")
    guest.process.kill()
    head.wait_for("lost", name=reducer)
    guest.wait(-SIGKILL)
    finish(head)


def test_a_joiner_that_comes_as_the_job_ends_exits_0(lab, finish):
    head = lab.probe({"steps": 40, "custom.faults": "hang:40:done"})
    head.wait_for("done")
    lab.join(head).wait(0)
    head.signal(SIGCONT, lab.victim("hang:40:done"))
    finish(head)


def test_a_worker_killed_after_the_job_has_finished_fails_the_run(lab):
    job = lab.probe({"steps": 40, "custom.faults": "hang:40:done"})
    worker_name = lab.victim("hang:40:done")
    job.signal(SIGKILL, worker_name)
    assert f"a worker then failed: {worker_name} was killed" in job.wait(1).stderr
    assert job.summary["steps"] == 40


def test_a_stop_that_kills_a_worker_of_a_finished_job_is_a_failure(lab):
    job = lab.probe({"steps": 40, "custom.faults": "hang:40:done"})
    lab.victim("hang:40:done")
    job.process.send_signal(SIGINT)
    assert "did not stop in time" in job.wait(-SIGINT).stderr


def test_a_host_that_is_frozen_at_the_end_learns_of_it(lab, finish):
    head = lab.running_probe({"custom.faults": f"hang:{STEPS}:evaluate"})
    server = lab.join(head, {"workers.count": 0})
    head.wait_for("plan", hosts=lambda names: len(names) == 2)
    lab.release()
    victim = lab.victim(f"hang:{STEPS}:evaluate")
    (reducer,) = server.processes()
    server.signal(SIGSTOP, reducer)
    head.signal(SIGCONT, victim)
    head.wait_for("done")
    server.signal(SIGCONT, reducer)
    finish(head)
    server.wait()


def test_a_joiner_that_comes_after_the_end_exits_0(lab):
    head = lab.probe({"steps": 5}).wait()
    assert "finished" in lab.join(head, folder=head.folder).wait(0).stdout
    assert "finished" in lab.join(head).wait(0).stdout


def test_a_job_that_is_given_more_steps_loses_its_old_summary(lab):
    first = lab.probe({"steps": 5}).wait()
    lab.brake()
    second = lab.resume(first, {"steps": 100})
    second.wait_for_workers(2)
    assert not (second.directory / "summary.json").exists()


def test_a_joiner_that_finds_no_job_gives_up(lab):
    head = lab.running_probe()
    head.signal(SIGSTOP, "membership")
    # With no worker, only membership's answer can time out.
    guest = lab.join(head, {"workers.start_timeout": "300ms", "workers.count": 0}).wait(1)
    assert "membership has not answered" in guest.stderr


def test_a_joiner_with_no_way_to_membership_names_that_as_the_cause(lab):
    no_network = ["unshare", "--net"]
    needs_namespace(no_network)
    settings = {"workers.start_timeout": "300ms"}
    guest = lab.join(lab.running_probe(), settings, wrapper=no_network).wait(1)
    assert "reknit: cannot reach 127.0.0.1:" in guest.stderr


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"network.secret_file": "other-secret"}, "wrong secret"),
        ({"name": "another"}, "wrong job"),
        ({"seed": 8}, "seed"),
        ({"workers.threads": 2}, "workers.threads"),
        ({"network.encrypt_tensors": False}, "network.encrypt_tensors"),
        ({"custom.ballast_bytes": 64}, "ballast"),
        ({"custom.samples": 660}, "660 samples"),
        ({"custom.compute": "other kernels"}, "other kernels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_host_that_does_not_fit_is_refused_with_the_cause_on_both_sides(
    lab, finish, changes, cause
):
    head = lab.running_probe()
    folder = lab.folder / "guest"
    folder.mkdir()
    (folder / "other-secret").write_text("not the secret of this job\n")
    guest = lab.join(head, changes, folder=folder).wait(2)
    assert cause in guest.stderr
    wait_until(lambda: cause in head.log("membership"), "membership to log the cause")
    finish(head)
    head.assert_undisturbed(workers=2)


def test_a_worker_drains(lab, finish):
    job = lab.running_probe({"workers.count": 3, "workers.restart": False})
    job.signal(SIGTERM, "worker-0-1")
    job.wait_for("left", name="worker-0-1")
    job.wait_for_workers(2)
    finish(job)
    assert not job.events("recovered"), "no step was interrupted"


def test_the_last_worker_checkpoints_before_it_leaves(lab, finish):
    job = lab.running_probe({"workers.count": 1})
    job.signal(SIGTERM, "worker-0-0")
    saved = job.wait_for("checkpoint")
    job.wait_for("left", name="worker-0-0")
    assert job.wait_for("commit")["step"] == saved["step"] + 1
    finish(job)


def test_a_joined_host_drains(lab, finish):
    head = lab.running_probe()
    guest = lab.join(head)
    head.wait_for_workers(4)
    names = set(guest.processes())
    guest.process.terminate()
    guest.wait(0).assert_no_crash()
    finish(head)
    assert {event["name"] for event in head.events("left")} == names
    assert not head.events("recovered"), "no step was interrupted"


def test_sigterm_of_the_head_stops_every_host_and_loses_nothing(lab, finish):
    head = lab.running_probe()
    guest = lab.join(head)
    head.wait_for_workers(4)
    step = head.stop()
    guest.wait(0).assert_no_crash()
    assert head.checkpoint_steps() == [step] == [head.last("commit")["step"]]
    finish(lab.resume(head))


def test_a_hot_spare_steps_in_without_fetching_anything(lab, finish):
    spare = {"batch.shares": 2, "workers.count": 3, "workers.restart": False}
    job = lab.probe(spare | {"steps": 40, "custom.faults": "kill:10:gradient"})
    finish(job)
    assert len(job.last("plan")["workers"]) == 2
    assert not job.events("plan", joiners=bool)


def pause(lab):
    job = lab.running_probe({"hosts": 2, "workers.min": 4, "workers.restart": False})
    job.signal(SIGKILL, "worker-0-1")
    job.wait_for("pause", reason="3 of the 4 workers")
    return job


def test_below_workers_min_the_job_pauses_and_resumes_by_itself(lab, finish):
    job = pause(lab)
    lab.release()
    wait_until(lambda: "paused after step" in job.stdout, "the pause to be shown")
    assert job.status()["step"] < STEPS
    guest = lab.join(job, {"workers.count": 1})
    finish(job)
    guest.wait()
    assert all(len(plan["workers"]) == 4 for plan in job.events("plan"))


def count_sleeps(pid):
    """Returns how often the process's threads have blocked."""
    threads = (status.read_text() for status in Path(f"/proc/{pid}/task").glob("*/status"))
    return sum(int(text.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for text in threads)


def is_sleeping(pid):
    return all(process_stat(task.name)[:1] == ["S"] for task in Path(f"/proc/{pid}/task").iterdir())


@pytest.mark.plain_only
def test_a_paused_job_is_idle(lab):
    """No thread spins, and none polls each millisecond. Only timers wake a paused process, so its
    wakeups per second have an upper bound that does not depend on the machine's speed."""
    job = pause(lab)
    wait_until(lambda: "worker-0-1" not in job.processes(), "the dead worker to be struck off")
    pids = job.processes() | {"supervisor": job.process.pid}
    for name, pid in pids.items():
        wait_until(lambda pid=pid: is_sleeping(pid), f"every thread of {name} to sleep")
    started = time.monotonic()
    before = {name: count_sleeps(pid) for name, pid in pids.items()}
    time.sleep(1)
    after = {name: count_sleeps(pid) for name, pid in pids.items()}
    seconds = time.monotonic() - started
    for name in pids:
        assert after[name] - before[name] <= 250 * seconds, name


def test_hosts_that_joined_outlast_the_first_machine(lab, finish):
    head = lab.running_probe({"workers.count": 1})
    port = head.address().rpartition(":")[2]
    guest = lab.join(head)
    head.wait_for_workers(2)
    head.process.kill()
    head.wait(status=-SIGKILL)
    again = lab.resume(head, {"network.port": port})
    again.wait_for_workers(2)
    finish(again)
    guest.wait()
    assert not again.events("resume")
