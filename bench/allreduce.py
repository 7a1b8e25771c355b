"""Allreduce on one host.

reknit's time is a whole committed step of [`reknit bench allreduce`](commands.md), through the C
interface, with the gradients already in their slots and `workers.min` at all the workers. The peers
do a bare allreduce in place, and commit nothing. For all, steps follow one another with no barrier,
a step lasts from the end of the one before, and a sample is one launch's median step. Every rank
checks every element of a sum before and after its timed steps.

- **Open MPI** uses shared memory, and yields when it has more ranks than cores. Each tuning is
  tried once, at 100 MiB at most, with huge pages and with glibc keeping freed memory. Leads are
  over the faster of its two columns. Its bf16 is an operation of our own, built for this processor.
- **Gloo** has only TCP. It is called directly, in one call or several at once, whichever is faster.
  Its ranks are bound to cores and run under `SCHED_BATCH`, which makes it up to four times as fast.
- **Tensors.** The peers reduce one flat buffer whatever their number, which is their best.
- **Shares.** With several, each worker's gradients lie in its own memory. reknit is handed one
  after another, and a peer adds one after another before its allreduce.
- **The limit.** An allreduce must at least read each gradient once and write each worker's result
  once. The limit is the time in which all cores move that many bytes with `memcpy`, half of them
  read and half written, in huge pages, through the caches or past them, whichever is faster.
"""

from contest import gloo, limits, open_mpi, ours
from contest.case import GIB, KIB, MIB, Case, Contender, contest
from frame.tables import Row, Table, at_least, ratio

TABLES = {
    "Large gradients": [
        Case(25 * MIB),
        Case(100 * MIB + 4),
        Case(GIB),
        Case(25 * MIB, workers=4),
        Case(100 * MIB + 4, workers=4),
        Case(25 * MIB, workers=8),
    ],
    "Small gradients": [
        Case(4 * KIB),
        Case(100_004),
        Case(MIB),
        Case(4 * KIB, workers=4),
        Case(MIB, workers=4),
        Case(4 * KIB, workers=8),
        Case(5_000_004, workers=3),
    ],
    "Tensors, shares and types": [
        Case(25 * MIB, tensors=100),
        Case(25 * MIB, tensors=10_000),
        Case(25 * MIB, shares=2),
        Case(25 * MIB, shares=8),
        Case(25 * MIB, dtype="bf16"),
    ],
}
QUICK_TABLES = {"A few rows": [Case(4 * KIB), Case(100_002, tensors=9, shares=2, dtype="bf16")]}
LEAD_OVER_MPI = {2: 2, 4: 4}


def targets(case, leads, percent):
    if case.size <= MIB:
        yield at_least("One host, up to 1 MiB: a lead of 2 over Gloo", leads["Gloo"], 2)
    if case.size >= 25 * MIB:
        goal = "One host, from 25 MiB"
        if least := LEAD_OVER_MPI.get(case.workers):
            lead = f"{goal}, {case.workers} workers: a lead of {least} over Open MPI"
            yield at_least(lead, leads["Open MPI"], least)
        yield at_least(f"{goal}: a lead of 5 over Gloo", leads["Gloo"], 5)
        yield at_least(f"{goal}: 80% of the memory copy rate", percent, 80)


def measure(quick):
    default_mpi, tuned_mpi = open_mpi.contenders()
    with gloo.contender() as best_gloo:
        contenders = {
            "reknit, ms": Contender(ours.time_bench),
            "Open MPI, ms": default_mpi,
            "Open MPI tuned, ms": tuned_mpi,
            "Gloo, ms": best_gloo,
            "Limit, ms": limits.memory(),
        }

        def row(case):
            cells = contest(case, contenders, 1 if quick else 3)
            reknit, default, tuned, over_gloo, limit = cells.values()
            over_mpi = min(ratio(default, reknit), ratio(tuned, reknit))
            leads = {"Open MPI": over_mpi, "Gloo": ratio(over_gloo, reknit)}
            percent = 100 * ratio(limit, reknit)
            cells["Of the limit, %"] = percent
            cells["Peers' best"] = f"{tuned_mpi.best(case)}; {best_gloo.best(case)}"
            return Row(str(case), cells, leads, list(targets(case, leads, percent)))

        for title, cases in (QUICK_TABLES if quick else TABLES).items():
            yield Table(title, [row(case) for case in cases])
