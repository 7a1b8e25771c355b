"""Allreduce through the Python interfaces.

Two workers on one host train a model that computes nothing: its backward pass hands autograd
gradients that are ready, and there is no update. A time is the whole step, with nothing taken off,
so it includes what autograd costs for each tensor. DDP runs the same model over Gloo, tuned as for
[a PyTorch step](#a-pytorch-step). A sample is the slower rank's median step in one turn, and every
element of a sum is checked before each turn.

The C interface and the limit are as on one host. In Python a gradient does not lie in its slot, so
it is copied first, as DDP copies it into a bucket.
"""

import contextlib
import dataclasses
import functools
from pathlib import Path

from contest import limits, ours
from contest.case import KIB, MIB, Case, Contender, contest
from frame.running import TUNED_MALLOC
from frame.tables import Row, Table, ratio
from pytorch import DDP_CONFIGURATIONS, turn
from pytorch_ranks import OUR_WAYS, Ranks

WORKER = Path(__file__).with_name("interfaces_worker.py")
CASES = [
    Case(4 * KIB),
    Case(100 * MIB, tensors=100),
    Case(25 * MIB + 2, tensors=100, dtype="bf16"),
    Case(25 * MIB, tensors=10_000),
]
QUICK_CASES = [Case(100_002, tensors=9, dtype="bf16")]


def time_ms(ranks, _case, steps, **variant):
    ranks.ask("verify", **variant)
    return turn(ranks, steps, **variant)


def row(case, rounds):
    with contextlib.ExitStack() as stack:

        def timer(way, environment=None):
            ranks = Ranks(way, dataclasses.asdict(case), environment, WORKER)
            return functools.partial(time_ms, stack.enter_context(ranks))

        job, wrapper, ddp = timer("job"), timer("wrapper"), timer("ddp", TUNED_MALLOC)
        for start_up in job, wrapper, ddp:
            start_up(case, 2)
        contenders = {
            "Job, ms": Contender(job),
            "wrapper, ms": Contender(wrapper),
            "DDP, ms": Contender(ddp, lambda _: DDP_CONFIGURATIONS),
            "reknit in C, ms": Contender(ours.time_bench),
            "Limit, ms": limits.memory(),
        }
        cells = contest(case, contenders, rounds)
    names = OUR_WAYS["job"], OUR_WAYS["wrapper"]
    leads = {f"DDP, by {name}": ratio(cells["DDP, ms"], cells[f"{name}, ms"]) for name in names}
    return Row(str(case), cells | {"DDP's best": contenders["DDP, ms"].best(case)}, leads)


def measure(quick):
    cases, rounds = (QUICK_CASES, 1) if quick else (CASES, 3)
    yield Table("Through Python", [row(case, rounds) for case in cases])
