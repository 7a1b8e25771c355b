"""Starts Python workers in milliseconds, by forking a process that has imported PyTorch.

    python zygote.py serve SOCKET
    python -I -S zygote.py SOCKET SCRIPT [ARGUMENT]...
    python -I -S zygote.py SOCKET -u -c CODE [ARGUMENT]...

A client is a job's COMMAND. It lends its environment and output to a fork, passes on SIGTERM, and
ends as the fork does. If it is killed, so is the fork's process group. SIGSTOP does not reach the
fork, so a script that is to freeze stops itself.
"""

import fcntl
import json
import os
import signal
import socket
import sys

MESSAGE_BYTES = 1 << 20


def stand_in(path, arguments):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(path)
    request = json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode()
    socket.send_fds(connection, [request], [1, 2])
    fork = int(connection.recv(64))
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(fork, number))
    status = int(connection.recv(64) or -signal.SIGKILL)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def serve(path):
    """Returns, in a fork, what to run."""
    import gc
    import select

    import reknit
    import torch._dynamo  # noqa: F401 (optimisers import it)

    for name in reknit.__all__:
        getattr(reknit, name)  # they load at first use
    gc.freeze()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen(64)
    print("ready", flush=True)
    forks = {}
    while True:
        for ready in select.select([sys.stdin, listener, *forks], [], [])[0]:
            if ready is sys.stdin:
                os._exit(0)
            if ready is listener:
                connection = listener.accept()[0]
                request, outputs, _, _ = socket.recv_fds(connection, MESSAGE_BYTES, 2)
                if request and not (pid := os.fork()):
                    for other in [listener, *(other for _, other in forks.values())]:
                        other.close()
                    return become_worker(connection, outputs, *json.loads(request))
                for output in outputs:
                    os.close(output)
                if request:
                    forks[os.pidfd_open(pid)] = pid, connection
            else:
                report_end(ready, *forks.pop(ready))


def report_end(descriptor, pid, connection):
    import contextlib

    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError), connection:
        connection.send(b"%d" % status)
    os.close(descriptor)


def become_worker(connection, outputs, arguments, directory, environment):
    import select

    import torch

    os.setpgid(0, 0)
    connection.send(b"%d" % os.getpid())
    # The stand-in sends nothing more, so the next event is its end.
    fcntl.fcntl(connection, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([connection], [], [], 0)[0]:
        os._exit(1)
    os.set_inheritable(connection.detach(), True)
    for number, output in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(output, number)
        os.close(output)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.orig_argv = [sys.executable, *arguments]
    # As different as in processes that start afresh.
    torch.seed()
    sys.modules["numpy"].random.seed()
    return arguments


def run_command(arguments):
    import runpy

    if arguments[:2] == ["-u", "-c"]:
        sys.argv, sys.path[0] = ["-c", *arguments[3:]], ""
        exec(arguments[2], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if sys.argv[1] == "serve":
    import atexit

    arguments, status = serve(sys.argv[2]), 0
    try:
        run_command(arguments)
    except Exception:
        status = 1
        sys.excepthook(*sys.exc_info())
    # Taking PyTorch apart costs more than most tests.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)
else:
    stand_in(sys.argv[1], sys.argv[2:])
