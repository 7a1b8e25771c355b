import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("job_lab")

from job_lab import Scripts  # noqa: E402

ZYGOTE = Path(__file__).with_name("zygote.py")


@pytest.fixture(scope="session")
def python():
    """A COMMAND like [sys.executable], but whose scripts start with PyTorch imported."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/zygote"
        command = [sys.executable, "-u", ZYGOTE, "serve", path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=environment, **pipes) as zygote:
            assert zygote.stdout.readline() == b"ready\n"
            yield [sys.executable, "-I", "-S", ZYGOTE, path]


@pytest.fixture(scope="session")
def python_exec(python, tmp_path_factory):
    """The same as one executable, for the PYTHON_EXEC of `reknit launch`."""
    path = tmp_path_factory.mktemp("zygote") / "python-zygote"
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, python))} "$@"\n')
    path.chmod(0o700)
    return str(path)


@pytest.fixture
def scripts(lab, python):
    return Scripts(lab, python)
