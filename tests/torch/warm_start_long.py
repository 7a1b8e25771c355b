"""The death of the fork server, which imports PyTorch three times."""

import os
import signal
import sys
from pathlib import Path

from launchers import start_launch
from test_warm_start import SCRIPTS, read_reports

from harness import process_stat, wait_until


def test_killed_server_is_replaced_and_its_forks_die_with_the_supervisor(lab, tmp_path):
    command = [SCRIPTS / "warm_start.py", tmp_path, "wait_for_test", "wait_for_test"]
    job = start_launch(lab, sys.executable, 1, *command, max_restarts=1)

    def find_servers():
        children = Path(f"/proc/{job.process.pid}/task/{job.process.pid}/children").read_text()
        return [
            pid
            for pid in map(int, children.split())
            if b"REKNIT_RUN_FORK_SERVER" in Path(f"/proc/{pid}/environ").read_bytes()
        ]

    wait_until(lambda: job.stdout, "the first attempt's report")
    wait_until(lambda: "is ready" in job.log("fork-server"), "the fork server")
    [first_server] = find_servers()
    os.kill(first_server, signal.SIGKILL)
    wait_until(lambda: not process_stat(first_server), "the server to be reaped")
    job.signal(signal.SIGKILL, "worker-0-0")
    wait_until(lambda: len(read_reports(job)) == 2, "the second attempt's report")
    report = read_reports(job)[1]
    assert report["is_warm"]
    wait_until(lambda: job.processes("worker") == {"worker-0-0": report["process"][0]}, "its pid")
    job.process.kill()
    job.wait(-signal.SIGKILL)
