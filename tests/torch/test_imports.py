"""What importing reknit does to PyTorch, and which versions of PyTorch it accepts."""

import subprocess
import sys

import pytest
from job_lab import SCRIPTS
from launchers import run_torchrun
from reknit import _torch_internals

from harness import DEADLINE_S


def run_python(code, directory):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, cwd=directory, capture_output=True, text=True, timeout=DEADLINE_S
    )


def test_backend_works_when_reknit_is_imported_before_torch(tmp_path):
    result = run_python(
        "import sys, reknit, reknit._worker\n"
        "assert 'torch' not in sys.modules\n"
        "from torch.distributed import init_process_group, get_backend\n"
        "init_process_group('reknit')\n"
        "print('backend:', get_backend())\n",
        tmp_path,
    )
    assert result.returncode == 0, result.stderr
    assert "backend: reknit" in result.stdout


def test_job_replaces_no_function_or_class_of_pytorch(scripts):
    job = scripts.start("torch_identity.py", 1, {"workers.restart": False}, python=[sys.executable])
    assert job.wait().summary["steps"] == 2


def test_job_with_collectives_continues_after_a_death(scripts):
    job = scripts.start("collectives_between_steps.py", 2, {"workers.restart": False}).wait()
    assert job.summary["steps"] == 6


def test_job_with_collectives_is_joined_by_a_replacement(scripts):
    job = scripts.start("collectives_between_steps.py rejoin", 2).wait()
    assert job.events("transferred")


def test_job_under_torchrun_is_refused(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError, match="one of 2 processes that torchrun"):
        run_torchrun(python, 2, SCRIPTS / "collectives_between_steps.py")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", ["2.11.0+cu130", "2.16.3", "2.16.0a0+git1234"])
def test_version_in_range_is_accepted(version):
    assert _torch_internals.check_version(version) is None


@pytest.mark.parametrize("version", ["1.13.1", "2.9.1", "2.17.0.dev20270101", "3.0.0"])
def test_version_out_of_range_is_refused(version):
    with pytest.raises(ImportError, match=f"PyTorch 2.11 to 2.16, and PyTorch {version} is"):
        _torch_internals.check_version(version)
