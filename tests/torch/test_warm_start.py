"""The fork server. The test imports PyTorch in real processes, so it covers several cases."""

import json
import sys
from pathlib import Path

from launchers import start_launch

SCRIPTS = Path(__file__).with_name("launch_scripts")


def read_reports(job):
    return [json.loads(line) for line in job.stdout.splitlines()]


def test_restart_is_forked_unless_the_conditions_of_the_import_differ(lab, tmp_path):
    attempts = ["disable_jit", "disable_jit", "disable_jit", "enable_jit"]
    command = [SCRIPTS / "warm_start.py", tmp_path, *attempts]
    job = start_launch(lab, sys.executable, 1, *command, max_restarts=3).wait()
    reports = read_reports(job)
    assert [report["is_warm"] for report in reports] == [False, True, True, False]
    assert [report["has_jit"] for report in reports] == [False, False, False, True]
    assert (tmp_path / "starts").read_text().split() == ["0", "1", "2", "3", "3"]
    for report in reports:
        pid, group, parent = report["process"]
        assert (group, parent) == (pid, job.process.pid)
        assert report["is_patched"]
        assert not report["had_torch"]
        assert report["argv"] == list(map(str, command))
    for numbers in zip(*(report["random_numbers"] for report in reports), strict=True):
        assert len(set(numbers)) == len(attempts)
