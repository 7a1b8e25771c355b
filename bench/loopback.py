"""Allreduce between hosts, over loopback TCP.

The method is that of one host. The hosts are all on this machine, and share its cores. Neither peer
encrypts, so leads are those of reknit with `network.encrypt_tensors: false`; its default is beside
that. Open MPI has a daemon for each host, and uses shared memory within one and TCP between two.

Of H hosts, each must at least send and receive 2 (H - 1) / H of the gradient. The limit is the time
for that at the rate of plain TCP streams, from every host to the next at once, in the fastest of
three block sizes, with bytes that stay in the cache.
"""

import functools

from contest import gloo, limits, open_mpi, ours
from contest.case import KIB, MIB, Case, Contender, contest
from frame.tables import Row, Table, at_least, ratio

CASES = [
    Case(4 * KIB, hosts=2, workers=1),
    Case(MIB, hosts=2, workers=1),
    Case(25 * MIB, hosts=2, workers=1),
    Case(5_000_004, hosts=3, workers=1),
    Case(25 * MIB, hosts=4, workers=1),
    Case(25 * MIB, hosts=2, workers=2),
    Case(5_000_004, hosts=4, workers=2),
]
QUICK_CASES = [Case(100_004, hosts=2, workers=2)]
GOALS = {
    1: "Loopback TCP, one worker a host: a lead of 1 over Gloo",
    2: "Loopback TCP, two workers a host: a lead of 2 over Gloo",
}


def measure(quick):
    default_mpi, tuned_mpi = open_mpi.contenders()
    with gloo.contender() as best_gloo:
        contenders = {
            "reknit, ms": Contender(functools.partial(ours.time_bench, encrypted=False)),
            "Encrypted, ms": Contender(ours.time_bench),
            "Open MPI, ms": default_mpi,
            "Open MPI tuned, ms": tuned_mpi,
            "Gloo, ms": best_gloo,
            "Limit, ms": limits.tcp(),
        }

        def row(case):
            cells = contest(case, contenders, 1 if quick else 3)
            clear, encrypted, default, tuned, over_gloo, limit = cells.values()
            over_mpi = min(ratio(default, clear), ratio(tuned, clear))
            leads = {"Open MPI": over_mpi, "Gloo": ratio(over_gloo, clear)}
            cells["Of the limit, %"] = 100 * ratio(limit, clear)
            cells["Encryption adds, %"] = 100 * (ratio(encrypted, clear) - 1)
            cells["Peers' best"] = f"{tuned_mpi.best(case)}; {best_gloo.best(case)}"
            target = at_least(GOALS[case.workers], leads["Gloo"], case.workers)
            return Row(str(case), cells, leads, [target])

        yield Table("Over loopback TCP", [row(case) for case in (QUICK_CASES if quick else CASES)])
