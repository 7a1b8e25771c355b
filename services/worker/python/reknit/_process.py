"""A worker as a process: running without `reknit run`, dying with a parent, and starting over."""

import ctypes
import multiprocessing
import os
import select
import signal
import subprocess
import sys
from typing import NoReturn

from ._paths import COMMAND

_PR_SET_PDEATHSIG = 1
_RUN_PREFIX = "REKNIT_RUN_"
_libc = ctypes.CDLL(None)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def is_supervised() -> bool:
    return _RUN_PREFIX + "CHANNEL" in os.environ


def _parse_environment(block: bytes) -> dict[str, str]:
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in block.split(b"\0") if entry)


def flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def start_over(directory: str, environment: dict[str, str]) -> NoReturn:
    """Runs the script again from its top, as the same process."""
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    flush_output()
    os.chdir(directory)
    os.execve(sys.executable, sys.orig_argv, environment)


class OwnSupervisor:
    """A `reknit run` whose one worker is this process, so that debuggers and notebooks work.

    Its COMMAND is a stand-in that passes on its environment, and exits when it is told to.
    """

    def __init__(self, job_file: str | os.PathLike[str] | None, directory: str | None) -> None:
        hear, speak = os.pipe()
        self._listen, self._dismiss = os.pipe()
        stand_in = 'cat /proc/self/environ >"$1"; echo >"$1"; read -r _ <"$2"'
        command = [
            COMMAND,
            "run",
            job_file or os.devnull,
            *(["--dir", directory] if directory else []),
        ]
        command += ["--set=hosts=1", "--set=workers.count=1", "--set=workers.min=1"]
        command += ["--set=workers.restart=false", "--", "sh", "-c", stand_in, "sh"]
        command += [f"/proc/{os.getpid()}/fd/{end}" for end in (speak, self._listen)]
        # In a session of its own, so that Ctrl-C reaches the script first.
        self._run = subprocess.Popen(command, start_new_session=True, preexec_fn=die_with_parent)
        self.environment = {
            name: value
            for name, value in _parse_environment(self._hear_from(hear)).items()
            if os.environ.get(name) != value and name.isidentifier() and name not in ("_", "SHLVL")
        }
        os.close(hear)
        os.close(speak)

    def _hear_from(self, pipe: int) -> bytes:
        ended = os.pidfd_open(self._run.pid)
        block = b""
        while not block.endswith(b"\0\n"):
            if pipe not in select.select([pipe, ended], [], [])[0]:
                raise SystemExit(self._run.wait())  # it has said why
            block += os.read(pipe, 1 << 16)
        os.close(ended)
        return block

    def stop(self) -> None:
        """Asks for a checkpoint and an end."""
        self._run.terminate()

    def dismiss(self) -> int:
        """For when the job has ended. Returns the exit status of the run."""
        os.write(self._dismiss, b"\n")
        return self._run.wait()

    def kill(self) -> None:
        self._run.kill()
        self._run.wait()
