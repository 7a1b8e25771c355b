"""Allreduce over a link of 1 Gbit/s.

Two hosts lie in network namespaces of their own, joined by a veth pair whose ends `tc tbf` limits.
One joins the other's job with `reknit run --join`, and a step's time is that between two commits.
reknit's sums are checked after the timed steps. The rest of the method is that of one host.

Each host must send and receive the whole gradient. *Plain TCP* is the time for that at the rate of
one stream in each direction at once. Percentages are of the nominal rate, which counts headers too.
The lead is that of reknit's default, which encrypts. Gloo does not.
"""

import contextlib
import dataclasses
import functools

from contest import gloo, limits, namespaces, ours
from contest.case import MIB, Case, Contender, contest
from frame.tables import Row, Table, at_least, ratio

TITLE = "Over 1 Gbit/s"
BITS_PER_S = 10**9
CASES = [
    Case(4 * MIB, hosts=2, workers=1),
    Case(25 * MIB, hosts=2, workers=1),
    Case(10_000_004, hosts=2, workers=2),
]
QUICK_CASES = [Case(MIB, hosts=2, workers=1)]


def row(case, contenders, rounds):
    cells = contest(case, contenders, rounds)
    clear, encrypted, over_gloo, stream = cells.values()
    nominal_ms = 1e3 * 8 * limits.sent_by_a_host(case) / BITS_PER_S
    percents = {
        f"{name}, %": 100 * ratio([nominal_ms], samples)
        for name, samples in {"Clear": clear, "Encrypted": encrypted, "Plain TCP": stream}.items()
    }
    targets = [
        at_least(f"1 Gbit/s, {name.lower()}: 90% of the link's rate", percents[f"{name}, %"], 90)
        for name in ("Clear", "Encrypted")
    ]
    cells |= {"Nominal, ms": nominal_ms} | percents
    return Row(str(case), cells, {"Gloo": ratio(over_gloo, encrypted)}, targets)


def measure(quick):
    with contextlib.ExitStack() as stack:
        try:
            pair = stack.enter_context(namespaces.linked_pair(BITS_PER_S))
        except PermissionError:
            yield Table(TITLE, [], "Not measured: making network namespaces takes root.")
            return
        contenders = {
            "Clear, ms": Contender(functools.partial(ours.time_across_namespaces, encrypted=False)),
            "Encrypted, ms": Contender(ours.time_across_namespaces),
            "Gloo, ms": stack.enter_context(gloo.contender()),
            "Plain TCP, ms": limits.tcp(),
        }
        cases = [dataclasses.replace(c, namespaces=pair) for c in (QUICK_CASES if quick else CASES)]
        yield Table(TITLE, [row(case, contenders, 1 if quick else 3) for case in cases])
