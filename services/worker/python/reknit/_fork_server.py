"""A process that has imported PyTorch, and forks workers for the supervisor.

services/cli/fork_request.h describes the messages.
"""

import gc
import os
import signal
import socket
import sys
import time
from pathlib import Path

from ._import_plan import read_plan
from ._preload import PreloadedModules

_MAX_REQUEST_BYTES = 1 << 20
_DESCRIPTOR_COUNT = 4
_REPARENT_POLL_SECONDS = 0.0005


def _check_fork_safety() -> None:
    # OpenBLAS stops its threads when the process forks.
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    if len(os.listdir("/proc/self/task")) > 1:
        sys.exit("importing PyTorch has started a thread, so the process cannot be forked")
    descriptors = Path("/proc/self/fd").iterdir()
    if any(os.path.realpath(path).startswith("/dev/nvidia") for path in descriptors):
        sys.exit("importing PyTorch has initialized CUDA, so the process cannot be forked")


def _fork_orphan() -> bool:
    """Returns True in a new process, whose parent is about to be the supervisor, a subreaper."""
    if os.fork():
        return False
    try:
        is_orphan = os.fork() == 0
    except OSError:
        is_orphan = False
    if not is_orphan:
        os._exit(0)
    return True


def _become_worker(request: bytes, descriptors: list[int]) -> None:
    handshake, _tether, standard_output, standard_error = descriptors
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.write(handshake, b"%d" % os.getpid())
    supervisor_pid = int(os.read(handshake, 64) or 0)
    if not supervisor_pid:
        os._exit(1)
    os.dup2(standard_output, 1)
    os.dup2(standard_error, 2)
    for descriptor in (handshake, standard_output, standard_error):
        os.close(descriptor)

    argument_count, *words = map(os.fsdecode, request.split(b"\0")[:-1])
    arguments, variables = words[: int(argument_count)], words[int(argument_count) :]
    os.environ.update(zip(variables[::2], variables[1::2], strict=True))
    script_index = len(arguments) - len(sys.argv[1:])
    sys.orig_argv = sys.orig_argv[: -len(sys.argv[1:])] + arguments[script_index:]
    sys.argv[1:] = arguments[script_index:]
    while os.getppid() != supervisor_pid:
        time.sleep(_REPARENT_POLL_SECONDS)


def serve_until_forked(descriptor: int) -> None:
    """Returns only in a new worker, which has that worker's environment and sys.argv."""
    plan = read_plan()
    if plan.has_conflict:
        sys.exit("the workers import PyTorch with different variables, sys.path or CPU affinity")
    modules = PreloadedModules(plan)
    _check_fork_safety()
    modules.hide()
    # Otherwise a worker's first collection would copy every page that holds an object.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=descriptor) as supervisor:
        supervisor.send(b"%d" % os.getpid())
        print(f"The fork server is ready, with pid {os.getpid()}")
        while True:
            request, descriptors, _, _ = socket.recv_fds(
                supervisor, _MAX_REQUEST_BYTES, _DESCRIPTOR_COUNT
            )
            if not request:
                os._exit(0)
            if _fork_orphan():
                break
            for received in descriptors:
                os.close(received)
    _become_worker(request, descriptors)
    modules.prepare_worker()
