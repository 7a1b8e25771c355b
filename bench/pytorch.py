"""A PyTorch step.

Two ranks of one thread each train with plain SGD: with no synchronisation, under DDP with Gloo in
the fastest of six configurations, and under each of reknit's interfaces. All stay alive and take
turns of a few steps. A sample is the slower rank's median step in one turn, and the overhead is a
step's time less that with no synchronisation. Replicas are checked to be equal.

Every contender has glibc keep freed memory, in huge pages. Otherwise each step maps its gradients
afresh, which slows those most that do not reduce in place. The ranks of DDP and of the baseline
also have a core each and SCHED_BATCH, which Gloo is faster with. reknit has its defaults.
"""

import contextlib
import statistics
from functools import partial

from frame.running import TUNED_MALLOC, alternate
from frame.tables import Row, Table, at_most, ratio
from pytorch_ranks import OUR_WAYS, Ranks

# Each with the steps of a turn.
MODELS = {
    "6 x Linear(2048, 2048)": (["linear_stack", 6, 2048], 3),
    "Transformer, 4 layers of 512": (["transformer"], 3),
    "20 x Conv2d(128) with BatchNorm": (["convolutions"], 5),
    "200 x Linear(64, 64)": (["linear_stack", 200, 64], 15),
    "1 x Linear(8, 8)": (["linear_stack", 1, 8], 100),
}
VIEWS = {"gradient_as_bucket_view": True}
DDP_CONFIGURATIONS = {
    "default": {},
    "views": VIEWS,
    "views, static graph": VIEWS | {"static_graph": True},
    "views, batched copy": VIEWS | {"batched_grad_copy": True},
    "views, 4 MiB": VIEWS | {"bucket_cap_mb": 4},
    "views, one bucket": VIEWS | {"bucket_cap_mb": 1024},
}
ALONE, DDP = "No synchronisation", "DDP"


def turn(ranks, steps, **variant):
    return max(map(statistics.median, ranks.ask("time_steps", steps, **variant)))


def time_model(model, steps, rounds):
    """Returns the samples by contender, and the name of DDP's best configuration."""
    with contextlib.ExitStack() as stack:
        ranks = {
            way: stack.enter_context(Ranks(way, {"model": model}, TUNED_MALLOC))
            for way in ("ddp", *OUR_WAYS)
        }
        ours = {name: partial(turn, ranks[way], steps) for way, name in OUR_WAYS.items()}
        alone = {ALONE: partial(turn, ranks["ddp"], steps, way="nothing")}
        alternate(ours | alone, 1)  # to warm up
        theirs = {
            name: partial(turn, ranks["ddp"], steps, **options)
            for name, options in DDP_CONFIGURATIONS.items()
        }
        trials = alternate(theirs, 2)
        best = min(trials, key=lambda name: min(trials[name]))
        samples = alternate(alone | {DDP: theirs[best]} | ours, rounds)
        ranks["ddp"].check_replicas(way="nothing")
        ranks["ddp"].check_replicas(**DDP_CONFIGURATIONS[best])
        for way in OUR_WAYS:
            ranks[way].check_replicas()
    return samples, best


def overheads(samples, name):
    """Round by round, so that a slow spell of the machine cancels out."""
    return [step - alone for step, alone in zip(samples[name], samples[ALONE], strict=True)]


def step_row(case, samples, best):
    cells = {f"{name}, ms": times for name, times in samples.items()} | {"DDP's best": best}
    leads = {f"DDP, by {name}": ratio(samples[DDP], samples[name]) for name in OUR_WAYS.values()}
    return Row(case, cells, leads)


def overhead_row(case, samples):
    theirs = overheads(samples, DDP)
    parts = {name: ratio(overheads(samples, name), theirs) for name in OUR_WAYS.values()}
    goal = "A PyTorch step: overhead of at most 0.5 of the best DDP's"
    cells = {"DDP, ms": theirs} | {f"{name}, of DDP's": part for name, part in parts.items()}
    return Row(case, cells, targets=[at_most(goal, part, 0.5) for part in parts.values()])


def measure(quick):
    cases = ["200 x Linear(64, 64)"] if quick else MODELS
    timed = {case: time_model(*MODELS[case], 3 if quick else 5) for case in cases}
    yield Table("A whole PyTorch step", [step_row(case, *timed[case]) for case in cases])
    yield Table(
        "The overhead of synchronising", [overhead_row(case, timed[case][0]) for case in cases]
    )
