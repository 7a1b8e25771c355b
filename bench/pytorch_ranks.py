"""The ranks of pytorch_worker.py, which stay alive and train only when it is their turn."""

import contextlib
import json
import os
import socket
import sys
from pathlib import Path

from frame.running import REKNIT, Failure, Program, scratch

WORKER = Path(__file__).with_name("pytorch_worker.py")
PATIENCE_S = 90
# As `reknit run` and torchrun start theirs.
ONE_THREAD = {"OMP_NUM_THREADS": 1, "MKL_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
OUR_WAYS = {"job": "Job", "wrapper": "wrapper", "loop": "wrapper and Loop"}


def under_reknit(folder, workers, command, settings=()):
    run = [REKNIT, "run", os.devnull, "--dir", folder / "run", f"--set=workers.count={workers}"]
    return [*run, *(f"--set={setting}" for setting in settings), "--", *command]


class Ranks(contextlib.ExitStack):
    """`way` is "ddp" or one of OUR_WAYS. A `recipe` has a model, and may name more: see WORKER."""

    def __init__(self, way, recipe, environment=None, worker=WORKER):
        super().__init__()
        self.way, self.recipe, self.environment = way, recipe, ONE_THREAD | (environment or {})
        self.worker, self.programs, self.streams = worker, [], []
        self.count = recipe.get("ranks", 2)

    def __enter__(self):
        folder = self.enter_context(scratch())
        self.listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self.listener.bind(str(folder / "socket"))
        self.listener.listen()
        self.listener.settimeout(PATIENCE_S)
        worker = [sys.executable, self.worker, folder, self.way, json.dumps(self.recipe)]
        launches = self.list_launches(folder, worker)
        self.programs = [self.enter_context(Program(*launch)) for launch in launches]
        return self

    def list_launches(self, directory, command):
        """Returns the command line and the added environment of each program to start."""
        if self.way == "ddp":
            return [(command, self.environment | {"RANK": i}) for i in range(self.count)]
        settings = self.recipe.get("settings", ())
        return [(under_reknit(directory, self.count, command, settings), self.environment)]

    def _accept(self):
        with self.listener.accept()[0] as connection:
            connection.settimeout(PATIENCE_S)
            return self.enter_context(connection.makefile("rw"))

    def ask(self, method, *arguments, **variant):
        """Every rank's answer. Each `variant` of the way has a model of its own."""
        try:
            self.streams = self.streams or [self._accept() for _ in range(self.count)]
            for stream in self.streams:
                print(json.dumps([variant, method, *arguments]), file=stream, flush=True)
            return [json.loads(stream.readline()) for stream in self.streams]
        except (OSError, ValueError):
            raise self.programs[0].failure("gave no answer") from None

    def check_replicas(self, **variant):
        are_equal = len(set(self.ask("checksum", **variant))) == 1
        if self.count > 1 and are_equal == (variant.get("way") == "nothing"):
            raise Failure(f"{self.way}: replicas must be equal if, and only if, they synchronise")

    def finish(self):
        """The script ends, and so does the job."""
        self.check_replicas()
        self.ask("save")
        for stream in self.streams:
            stream.close()
        for program in self.programs:
            program.finish()
