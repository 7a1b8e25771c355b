"""Workers that outlive their reducer, membership or the first machine."""

import os
import shutil
from signal import SIGCONT, SIGKILL, SIGSTOP

from harness import ENDLESS, wait_until
from lab import SHORT_LEASE

# Without extra state, a worker that misses a step can never return.
PER_WORKER = ENDLESS | {"batch.mode": "per_worker", "custom.samples": 0, "workers.count": 3}


def start_two_machines(lab):
    head = lab.running_probe(SHORT_LEASE | {"workers.count": 1})
    guest = lab.join(head)
    head.wait_for_workers(2)
    wait_until(lambda: "false" in (head.directory / "roster.json").read_text(), "roster.json")
    return head, guest, {"network.port": int(head.address().rpartition(":")[2])}


def kill_run(job):
    job.process.kill()
    job.wait(-SIGKILL)


def test_a_restarted_first_machine_waits_for_a_late_host_that_holds_the_state(lab, finish):
    head, guest, same_port = start_two_machines(lab)
    ((name, reducer_pid),) = guest.processes("reducer").items()
    kill_run(head)
    for pid in (guest.process.pid, reducer_pid):
        os.kill(pid, SIGSTOP)
    resumed = lab.resume(head, same_port)
    resumed.wait_for("pause", reason=f"for {name} to reconnect")
    for pid in (reducer_pid, guest.process.pid):
        os.kill(pid, SIGCONT)
    finish(resumed)
    assert not resumed.events("resume")


def test_a_restart_with_other_settings_is_refused_while_a_host_holds_later_steps(lab):
    head, guest, same_port = start_two_machines(lab)
    kill_run(head)
    changes = same_port | {"steps": head.settings["steps"] + 1}
    refused = lab.resume(head, changes).wait(2)
    assert "under other settings" in refused.stderr
    assert not refused.events("resume")
    (saved_step,) = guest.wait(2).checkpoint_steps()
    assert head.last("commit")["step"] - saved_step in (0, 1)
    shutil.copytree(
        guest.directory / "checkpoints", head.directory / "checkpoints", dirs_exist_ok=True
    )
    plan_count = len(head.events("plan"))
    resumed = lab.resume(head, changes)
    (plan, *_) = wait_until(lambda: resumed.events("plan")[plan_count:], "a new plan")
    assert plan["after_step"] == saved_step


def test_the_wait_for_a_dead_host_ends_after_the_start_timeout(lab):
    head, guest, same_port = start_two_machines(lab)
    kill_run(head)
    kill_run(guest)
    resumed = lab.resume(head, same_port | {"workers.start_timeout": "1s"})
    assert resumed.wait_for("resume")["step"] == 0
    assert resumed.events("pause", reason="to reconnect")


def test_new_hosts_that_replace_all_expected_hosts_end_the_wait(lab):
    head, guest, same_port = start_two_machines(lab)
    kill_run(head)
    kill_run(guest)
    resumed = lab.resume(head, same_port | {"membership.expected_hosts": 2})
    resumed.wait_for("pause", reason="to reconnect")
    lab.join(resumed)
    resumed.wait_for_workers(2)


def test_a_resume_after_a_stop_waits_for_no_former_host(lab):
    head, _, same_port = start_two_machines(lab)
    head.stop()
    resumed = lab.resume(head, same_port)
    resumed.wait_for_workers(1)
    assert not resumed.events("pause", reason="to reconnect")


def test_a_plan_waits_for_a_worker_that_attaches_late_to_a_replaced_reducer(lab):
    job = lab.running_probe(PER_WORKER | {"hosts": 2})
    (worker_pid,) = job.signal(SIGSTOP, "worker-0-1")
    job.signal(SIGKILL, "host-0")
    job.wait_for("swap", reason="has joined")
    os.kill(worker_pid, SIGCONT)
    job.wait_for_workers(6)
    assert {len(plan["workers"]) for plan in job.events("plan")} == {6}


def test_a_plan_does_not_wait_for_a_worker_that_died_with_its_reducer(lab):
    """The lease, which bounds the wait for a live worker, never expires here."""
    job = lab.running_probe(PER_WORKER | {"workers.restart": False})
    job.signal(SIGSTOP, "worker-0-1")
    job.signal(SIGKILL, "host-0")
    job.wait_for("swap", reason="has joined")
    job.signal(SIGKILL, "worker-0-1")
    job.wait_for_workers(2)


def test_the_job_continues_when_an_evicted_worker_wakes_and_is_rejected(lab):
    job = lab.running_probe(PER_WORKER | SHORT_LEASE)
    (worker_pid,) = job.signal(SIGSTOP, "worker-0-1")
    job.wait_for_workers(2)
    os.kill(worker_pid, SIGCONT)
    wait_until(lambda: "not restarting it" in job.stdout, "the exit of the rejected worker")
    job.wait_for_workers(2)
    assert job.events("refused", name="worker-0-1")
