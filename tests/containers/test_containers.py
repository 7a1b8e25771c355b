"""The CPU image, in real containers: non-root, read-only, and with `reknit` as their PID 1."""

import pytest

from cluster import JOB_FILE, NETWORK, USER
from harness import ENDLESS, as_job_file, wait_until

KILLED = 128 + 9
MODEL = {
    "seed": 7,
    "trainer.hidden": [24, 16],
    "buffers": [{"match": "*.running_*", "policy": "mean"}],
}
JOB = MODEL | NETWORK | {"hosts": 3, "workers.count": 1, "workers.start_timeout": "10m"}


def restart_membership(cluster, old, signal, status):
    """At a new address, and with no name in between."""
    old.kill(signal).wait(status)
    cluster.name_membership(None)
    new = cluster.start_membership("--watch")
    assert new.ip != old.ip
    return new


def test_a_job_in_separate_containers_survives_and_ends_with_the_undisturbed_digest(cluster):
    cluster.configure(JOB | ENDLESS)
    nameless = ["--hostname", "(none)"]
    hosts = [cluster.join("host", options=nameless) for _ in range(3)]
    buffers = cluster.join("buffers")
    for container in [*hosts, buffers]:
        container.wait_for_line("Waiting for membership")
    membership = cluster.start_membership("--watch")
    membership.wait_for_workers(3)
    for container in (membership, buffers, hosts[0]):
        assert container.is_healthy()
        assert container.execute("stat", "--format=%u", "/proc/1") == f"{USER}\n"

    hosts.pop().kill("KILL").wait(KILLED)
    membership.wait_for_workers(2)
    membership = restart_membership(cluster, membership, "KILL", KILLED)
    membership.wait_for_workers(2)
    hosts.append(cluster.join("host"))
    membership.wait_for_workers(3)

    buffers.kill("KILL").wait(KILLED)
    buffers = cluster.join("buffers")
    membership.wait_for_workers(3)
    membership = restart_membership(cluster, membership, "TERM", 0)
    membership.wait_for_workers(3)

    cluster.configure(JOB | ENDLESS | {"workers.count": 2})
    membership.wait_for_workers(6)
    (cluster.folder / "job" / "job.yaml").write_text(as_job_file(JOB | ENDLESS))
    membership.wait_for_workers(3)
    hosts.pop().kill("TERM").wait()
    assert membership.events("left", reason="has drained")
    membership.wait_for_workers(2)

    # An endless job cannot end before its faults. Now it is stopped, and resumed to its finish.
    everyone = [*hosts, buffers, membership]
    for container in everyone:
        container.kill("TERM")
    for container in everyone:
        container.wait().assert_no_crash()
    steps = {"steps": membership.last("stopped")["step"] + 20}
    cluster.configure(JOB | steps)
    membership = cluster.start_membership()
    others = [cluster.join(service) for service in ("buffers", "host", "host", "host")]
    for container in [membership, *others]:
        container.wait().assert_no_crash()
    membership.assert_each_step_once(steps["steps"])

    cluster.configure(MODEL | steps | {"workers.count": 1})
    reference = cluster.start().wait()
    reference.assert_undisturbed(workers=1)
    assert membership.summary["digest"] == reference.summary["digest"]
    assert membership.checkpoint(steps["steps"]).exists()


def test_probes_while_waiting_training_and_staying(cluster):
    def probes():
        return [cluster.ask(membership, path) for path in ("/healthz", "/readyz", "/metrics")]

    cluster.configure(JOB | ENDLESS | {"hosts": 1})
    membership = cluster.start_membership("--stay")
    membership.wait_for("swap")
    assert probes() == [200, 503, 200]
    others = [cluster.join("buffers"), cluster.join("host")]
    membership.wait_for_workers(1)
    assert probes() == [200, 200, 200]
    for container in [*others, membership]:
        container.kill("TERM").wait()

    cluster.configure(JOB | {"hosts": 1, "steps": membership.last("stopped")["step"] + 1})
    membership = cluster.start_membership("--stay")
    for container in [cluster.join("buffers"), cluster.join("host")]:
        container.wait()
    membership.wait_for_line("Staying")
    assert probes() == [200, 503, 200] and membership.is_healthy()
    membership.kill("TERM").wait()


def test_a_host_that_never_finds_membership_gives_up_or_stops(cluster):
    cluster.configure(JOB | {"workers.start_timeout": "300ms"})
    assert "cannot reach membership:7400" in cluster.join("host").wait(1).stderr
    cluster.configure(JOB)
    host = cluster.join("host")
    host.wait_for_line("Waiting for membership")
    host.kill("TERM").wait()


def test_a_model_far_larger_than_dev_shm(cluster):
    large = {"steps": 2, "trainer.hidden": [4096] * 3, "batch.size": 4, "batch.shares": 2}
    cluster.configure(large | {"membership.lease": "10m"})
    job = cluster.start(options=["--shm-size", "64m"]).wait()
    job.assert_undisturbed(workers=2)
    assert job.checkpoint(2).stat().st_size > 6 * 64 * 2**20
    job.checkpoint(2).unlink()


def test_fold_threads_follow_the_cpu_quota(cluster):
    def threads(*options):
        job = cluster.start(options=options)
        job.wait_for("commit")
        pid = job.processes()["host-0"]
        count = len(job.execute("ls", f"/proc/{pid}/task").split())
        job.kill("TERM").wait()
        return count

    worth_threads = ENDLESS | {"trainer.hidden": [1024, 1024], "checkpoint.every": 0}
    cluster.configure(worth_threads | {"reducer.threads": 1})
    one = threads()
    cluster.configure(worth_threads | {"reducer.threads": 2})
    assert threads("--cpus", 1) > one
    cluster.configure(worth_threads)
    assert threads("--cpus", 1) == one


@pytest.mark.parametrize(("signal", "status"), [("TERM", 0), ("INT", 128 + 2)])
def test_as_pid_1_it_reaps_orphans_and_heeds_signals(cluster, signal, status):
    cluster.configure(MODEL | ENDLESS | {"workers.count": 1})
    script = "(setsid true & echo $! >orphan); exec reknit-trainer"
    job = cluster.start("run", JOB_FILE, "--dir", "run", "--", "sh", "-c", script)
    job.wait_for("commit")
    orphan = (job.folder / "orphan").read_text().strip()
    wait_until(lambda: orphan not in job.execute("ls", "/proc").split(), "the orphan to be reaped")
    job.kill(signal).wait(status)
    assert job.checkpoint_steps()[-1] == job.last("commit")["step"]
