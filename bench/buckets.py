"""Buckets.

What unused parameters save, and what rebuilding the buckets gains. Every case is a real job of two
workers and two shares, whose workers verify their results. A step's time is that between two
commits. Between two hosts the link is encrypted.
"""

import functools
import statistics

from contest.ours import time_trainer
from frame.running import alternate
from frame.tables import Row, Table, ratio

MIB = 1 << 20
TIMED_STEPS = 5
PLACEMENTS = {
    "One host": {"hosts": 1, "workers.count": 2},
    "Two hosts": {"hosts": 2, "workers.count": 1},
}
TENSORS = 100
ORDERS = {"Not rebuilt, ms": "held", "Rebuilt, ms": "rebuilt", "In the best order, ms": "best"}
REBUILD_NOTE = """\
Backward goes in the declared order, so the first bucket fills last. It sleeps for as long as the
reduction alone takes, so overlap can at best halve a step. An order of backward that never lasts
keeps the layout from being rebuilt."""


def compare(settings, key, values, rounds):
    """Adds the speed-up from the first value to the second."""
    jobs = {
        name: functools.partial(time_trainer, settings | {key: value}, TIMED_STEPS)
        for name, value in values.items()
    }
    cells = alternate(jobs, rounds)
    return cells | {"Speed-up": ratio(*list(cells.values())[:2])}


def measure(quick):
    mib, rounds = (10, 1) if quick else (100, 3)
    model = {
        "batch.shares": 2,
        "custom.tensors": TENSORS,
        "custom.elements": mib * MIB // 4 // TENSORS,
    }
    unused, rebuilt = [], []
    for case, placement in PLACEMENTS.items():
        usage = {"All used, ms": 1, "90% unused, ms": 10}
        cells = compare(model | placement, "custom.used_one_in", usage, rounds)
        unused.append(Row(case, cells))
        backward_ms = statistics.median(cells["All used, ms"])
        slow = model | placement | {"custom.backward_us": round(1000 * backward_ms)}
        cells = compare(slow, "custom.order", ORDERS, rounds)
        rebuilt.append(Row(case, {"Backward, ms": backward_ms} | cells))
    yield Table(f"Unused parameters, of {mib} MiB in {TENSORS} tensors", unused)
    yield Table("The same with a backward pass, declared in the worst order", rebuilt, REBUILD_NOTE)
