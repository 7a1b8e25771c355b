"""Gloo's ranks, forked from one import of PyTorch: gloo_server.py DESCRIPTOR.

It answers each request of gloo.py with the median step in milliseconds.
"""

import itertools
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection, wait

import torch
import torch.distributed as dist

from contest.gradients import Gradients
from frame.running import scratch, settle


def join_group(case, rank, folder, devices):
    interface = "lo"
    if case.namespaces:
        namespace = case.namespaces[rank // case.workers]
        namespace.enter()
        interface = namespace.interface
    options = dist.ProcessGroupGloo._Options()
    create = dist.ProcessGroupGloo.create_device
    options._devices = [create(interface=interface) for _ in range(devices)]
    options._threads = 2 * devices
    store = dist.FileStore(str(folder / "store"), case.ranks)
    return dist.ProcessGroupGloo(store, rank, case.ranks, options)


def take_part(case, steps, rank, folder, pieces, devices):
    settle(rank, case.ranks)
    group = join_group(case, rank, folder, devices)
    gradients = Gradients(case, rank)
    first, *others = gradients.flats
    total = torch.empty_like(first) if others else first
    parts = total.chunk(pieces)

    def step():
        for index, gradient in enumerate(others):
            torch.add(total if index else first, gradient, out=total)
        for call in [group.allreduce([part]) for part in parts]:
            call.wait()
        return time.perf_counter()

    step()
    gradients.check(total, is_mean=False)
    ends = [step() for _ in range(1 + steps)]
    gradients.fill()
    step()
    gradients.check(total, is_mean=False)
    group.barrier().wait()
    if rank == 0:
        seconds = statistics.median(b - a for a, b in itertools.pairwise(ends))
        (folder / "ms").write_text(str(1e3 * seconds))


def time_ms(case, steps, options):
    fork = multiprocessing.get_context("fork").Process
    with scratch() as folder:
        running = {}
        for rank in range(case.ranks):
            arguments = case, steps, rank, folder
            process = fork(target=take_part, args=arguments, kwargs=options, daemon=True)
            process.start()
            running[process.sentinel] = process
        while running:
            process = running.pop(wait(running)[0])
            process.join()
            if process.exitcode != 0:
                sys.exit(f"a rank ended with status {process.exitcode}")
        return float((folder / "ms").read_text())


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as connection:
        while True:
            connection.send(time_ms(*connection.recv()))
