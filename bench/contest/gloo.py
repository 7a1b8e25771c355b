"""Gloo's side, and its configurations."""

import contextlib
import multiprocessing
import sys
from pathlib import Path

from contest.case import KIB, Contender, as_one_buffer
from frame.running import TIMEOUT_S, TUNED_MALLOC, Program

SERVER = Path(__file__).with_name("gloo_server.py")
ENVIRONMENT = TUNED_MALLOC | {"OMP_NUM_THREADS": 1}


def configurations(case):
    choices = {"one call": {"pieces": 1, "devices": 1}}
    if case.size > 256 * KIB:
        choices["2 calls on 2 sockets"] = {"pieces": 2, "devices": 2}
        choices["8 calls"] = {"pieces": 8, "devices": 1}
        choices["8 calls on 2 sockets"] = {"pieces": 8, "devices": 2}
    return choices


@contextlib.contextmanager
def contender():
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, SERVER, theirs.fileno()]
    with ours, Program(command, ENVIRONMENT, [theirs.fileno()]) as server:
        theirs.close()

        def time_ms(case, steps, **options):
            with contextlib.suppress(EOFError, OSError):
                ours.send((case, steps, options))
                if ours.poll(TIMEOUT_S):
                    return ours.recv()
            raise server.failure(f"gave no time for {case}")

        yield Contender(time_ms, configurations, as_one_buffer)
