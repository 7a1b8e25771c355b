"""Open MPI's side, and its tunings."""

from pathlib import Path

from contest.case import KIB, Contender, as_one_buffer
from frame.machine import CORES
from frame.running import BUILD, TUNED_MALLOC, run, scratch

PROGRAM = BUILD / "bench" / "mpi-allreduce"
ONE_HOST = {"pml": "ob1", "btl": "self,vader", "oob_tcp_if_include": "lo"}
SEVERAL_HOSTS = ONE_HOST | {
    "btl": "self,vader,tcp",
    "btl_tcp_if_include": "127.0.0.0/8",
    "plm_rsh_agent": Path(__file__).with_name("mpi_host.sh"),
    "plm_rsh_no_tree_spawn": 1,
    "hwloc_base_binding_policy": "none",  # every host would choose the same cores
}


def time_ms(case, steps, parameters=None, environment=None, route="flat"):
    parameters = (ONE_HOST if case.hosts == 1 else SEVERAL_HOSTS) | (parameters or {})
    parameters["mpi_yield_when_idle"] = int(case.ranks > CORES)
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", case.ranks]
    if case.hosts > 1:
        command += [
            "--host",
            ",".join(f"127.0.0.{2 + i}:{case.workers}" for i in range(case.hosts)),
        ]
    for name, value in parameters.items():
        command += ["--mca", name, value]
    command += [PROGRAM, case.size, case.shares, case.dtype, steps, route]
    with scratch("/dev/shm") as folder:
        return float(run(command, {"TMPDIR": folder} | (environment or {})))


def tuning(algorithm, segment_kib=0, **parameters):
    parameters |= {
        "coll_tuned_use_dynamic_rules": 1,
        "coll_tuned_allreduce_algorithm": algorithm,
        "coll_tuned_allreduce_algorithm_segmentsize": segment_kib * KIB,
    }
    return {"parameters": parameters, "environment": TUNED_MALLOC}


def tunings(case):
    choices = {
        "ring": tuning("ring"),
        "Rabenseifner": tuning("rabenseifner"),
        "recursive doubling": tuning("recursive_doubling"),
    }
    # With fewer than two segments a rank, the segmented ring is the plain one.
    for kib in 256, 1024, 4096:
        if case.size > case.ranks * kib * KIB:
            choices[f"ring of {kib} KiB segments"] = tuning("segmented_ring", kib)
    if case.workers > 1:
        two_copies = tuning("segmented_ring", 1024, btl_vader_single_copy_mechanism="none")
        choices["ring, two copies"] = two_copies
    if case.workers > 1 and case.hosts > 1:
        choices["one rank a host"] = tuning("segmented_ring", 1024) | {"route": "by-hosts"}
    return choices


def contenders():
    """With its defaults, and with its best tuning."""
    return Contender(time_ms), Contender(time_ms, tunings, as_one_buffer)
