"""One rank of the PyTorch suites: trains a model in one way, for as many steps as it is told.

    pytorch_worker.py FOLDER WAY RECIPE

It reads a request a line from FOLDER/socket, and answers each. See pytorch_ranks.py.
"""

import itertools
import json
import os
import socket
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

from frame.running import settle

FOLDER, WAY, RECIPE = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
RANK, RANKS = int(os.environ["RANK"]), RECIPE.get("ranks", 2)
ENDLESS = 10**9

if WAY != "ddp":
    import reknit


def linear_stack(layers, width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))), (16, width)


def transformer(layers=4, width=512, batch=2, length=32):
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, layers), (batch, length, width)


def convolutions(batch=2, side=8):
    blocks = (
        [nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()] for _ in range(20)
    )
    return nn.Sequential(*itertools.chain(*blocks)), (batch, 128, side, side)


class Training:
    """Each of the `under_` methods is a generator that takes one step at a time."""

    DEVICE = "cpu"

    def __init__(self, way, **options):
        torch.manual_seed(0)
        builder, *arguments = RECIPE["model"]
        self.model, shape = globals()[builder](*arguments)
        self.model.to(self.DEVICE)
        kind = getattr(torch.optim, RECIPE.get("optimizer", "SGD"))
        self.optimizer = kind(self.model.parameters(), lr=1e-6)
        # Each rank's loss is its own, so that equal replicas show that gradients were reduced.
        self.batch = torch.randn(shape, device=self.DEVICE)
        self.scale = torch.tensor(1.0 + RANK, device=self.DEVICE)
        self.steps = getattr(self, f"under_{way}")(**options)

    def learn(self, model):
        model(self.batch).sum().backward(self.scale)

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, model, turns):
        for _ in turns:
            self.learn(model)
            yield self.update()

    def under_nothing(self):
        return self.train(self.model, itertools.count())

    def under_ddp(self, **options):
        wrapped = nn.parallel.DistributedDataParallel(self.model, **options)
        return self.train(wrapped, itertools.count())

    def under_wrapper(self):
        return self.train(reknit.DistributedDataParallel(self.model), itertools.count())

    def under_loop(self):
        wrapped = reknit.DistributedDataParallel(self.model)
        loop = reknit.Loop(optimizer=self.optimizer)
        if "samples" not in RECIPE:
            return self.train(wrapped, loop.iterations(ENDLESS))
        epochs = (loop.batches(range(RECIPE["samples"]), 16) for _ in loop.epochs(ENDLESS))
        return self.train(wrapped, itertools.chain.from_iterable(epochs))

    def under_job(self):
        job = reknit.Job(model=self.model, optimizer=self.optimizer)
        data = range(RECIPE["samples"]) if "samples" in RECIPE else lambda _step, _share: None
        for step in job.steps(data, 16 * RANKS, RANKS, steps=ENDLESS):
            for _ in step:
                self.learn(self.model)
            yield self.update()

    def time_steps(self, count):
        ends = [time.perf_counter() for _ in itertools.islice(self.steps, count + 1)]
        return [1e3 * (later - earlier) for earlier, later in itertools.pairwise(ends)]

    def checksum(self):
        return sum(parameter.detach().sum().item() for parameter in self.model.parameters())

    def save(self):
        """As reknit does by itself when a script ends."""
        if WAY == "ddp" and RANK == 0:
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], f"{FOLDER}/saved")


def serve(kind):
    trainings = {}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{FOLDER}/socket")
        for line in connection.makefile():
            variant, method, *arguments = json.loads(line)
            key = json.dumps(variant)
            if key not in trainings:
                trainings[key] = kind(**{"way": WAY} | variant)
            answer = getattr(trainings[key], method)(*arguments)
            connection.sendall(json.dumps(answer).encode() + b"\n")


def main(kind):
    if WAY == "ddp":
        settle(RANK, RANKS)
        backend = RECIPE.get("backend", "gloo")
        dist.init_process_group(backend, f"file://{FOLDER}/store", rank=RANK, world_size=RANKS)
        serve(kind)
        dist.barrier()
        os._exit(0)  # destroy_process_group sometimes deadlocks
    else:
        reknit.init() if WAY == "job" else dist.init_process_group("reknit")
        serve(kind)


if __name__ == "__main__":
    main(Training)
