"""One row's allreduce, and the contest over it."""

import dataclasses
import functools
from dataclasses import dataclass

from frame.running import alternate

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
FEWEST_STEPS, MOST_STEPS = 5, 1000
TRIAL_MS, TURN_MS = 80, 200
LARGEST_TRIAL_BYTES = 100 * MIB
# Only to choose the number of steps before anything is known.
GUESSED_MS_A_RANK, GUESSED_BYTES_PER_MS = 0.3, 2e6


def spell_size(size):
    for unit, name in (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"):
        whole, rest = divmod(size, unit)
        if whole and rest < 10:
            return f"{whole} {name}" + (f" + {rest} bytes" if rest else "")
    return f"{size:,} bytes"


@dataclass(frozen=True)
class Case:
    """`workers` are on each host, and `shares` on each worker. With `namespaces`, each host has
    one of those; otherwise the hosts talk over loopback."""

    size: int
    workers: int = 2
    hosts: int = 1
    tensors: int = 1
    shares: int = 1
    dtype: str = "f32"
    namespaces: tuple = ()

    @property
    def ranks(self):
        return self.hosts * self.workers

    def __str__(self):
        group = (
            f"{self.hosts} hosts of {self.workers}" if self.hosts > 1 else f"{self.ranks} workers"
        )
        parts = [
            group,
            spell_size(self.size),
            self.tensors > 1 and f"{self.tensors:,} tensors",
            self.shares > 1 and f"{self.shares} shares each",
            self.dtype != "f32" and self.dtype,
        ]
        return ", ".join(filter(None, parts))


def as_one_buffer(case):
    """What decides the best configuration of a peer that reduces one flat buffer."""
    return dataclasses.replace(case, size=min(case.size, LARGEST_TRIAL_BYTES), tensors=1, shares=1)


class Contender:
    """Times a case with `time_ms(case, steps, **options)`, under the fastest of its configurations.

    `configurations(case)` gives their options by name. Each is tried once, on `trial(case)`.
    """

    def __init__(self, time_ms, configurations=lambda _: {"": {}}, trial=lambda case: case):
        self.time_ms, self.configurations, self.trial = time_ms, configurations, trial
        self.latest_ms, self.winners = {}, {}

    def _time(self, case, duration_ms, options):
        guess = case.ranks * (GUESSED_MS_A_RANK + case.shares * case.size / GUESSED_BYTES_PER_MS)
        steps = round(duration_ms / self.latest_ms.get(case, guess))
        steps = min(max(steps, FEWEST_STEPS), MOST_STEPS)
        self.latest_ms[case] = self.time_ms(case, steps, **options)
        return self.latest_ms[case]

    def best(self, case):
        case = self.trial(case)
        if case not in self.winners:
            choices = self.configurations(case)
            times = {
                name: len(choices) > 1 and self._time(case, TRIAL_MS, options)
                for name, options in choices.items()
            }
            self.winners[case] = min(times, key=times.get)
        return self.winners[case]

    def __call__(self, case):
        return self._time(case, TURN_MS, self.configurations(self.trial(case))[self.best(case)])


def contest(case, contenders, rounds):
    """Takes functions of a case by heading, and returns their samples."""
    turns = {heading: functools.partial(timer, case) for heading, timer in contenders.items()}
    return alternate(turns, rounds)
