"""Survivors that find no memory for the shares that they take over."""

from signal import SIGKILL

from harness import wait_until
from lab import needs_namespace

# Slots of several huge pages, and more steps than any test waits for.
JOB = {
    "steps": 1_000_000,
    "batch.size": 6,
    "batch.shares": 3,
    "workers.count": 3,
    "workers.restart": False,
    "trainer.hidden": [1024, 1024],
    "reducer.bucket_size": "25MiB",
    "checkpoint.every": 0,
}
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def test_the_job_waits_for_memory_and_loses_no_replica(lab):
    needs_namespace(OWN_MOUNTS)
    meminfo = lab.folder / "meminfo"

    def leave_free(kib):
        with meminfo.open("r+") as file:  # in place, so that it is never empty
            file.write(f"MemAvailable: {kib:12} kB\n")

    meminfo.touch()
    leave_free(1 << 24)
    mount = 'mount --bind "$0" /proc/meminfo && exec "$@"'
    job = lab.trainer(JOB, wrapper=[*OWN_MOUNTS, "sh", "-c", mount, meminfo])
    job.wait_for_workers(3)
    leave_free(1)
    job.signal(SIGKILL, "worker-0-2")
    wait_until(lambda: "no slots for 2 shares: not enough memory" in job.stdout, "the shortage")
    leave_free(1 << 24)
    job.wait_for_workers(2)
    last = job.stop()
    assert [event["name"] for event in job.events("lost")] == ["worker-0-2"]
    job.assert_each_step_once(last)
