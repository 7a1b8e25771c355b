"""The first all-gather of a torchrun script, which assigns the ranks. It needs no PyTorch."""

import functools
import os

from ._native import lib
from ._worker import Minutes, worker


@functools.cache
def gather_ranks() -> Minutes:
    """Blocks until the job's workers have joined. A later worker gets the recorded result."""
    me = worker()
    me.propose("workers.on_failure", "replace")
    result = me.meet("init_process_group")
    if me.has_fixed_ranks:
        if not result.workers:
            me.restart_all_ranks("the other ranks no longer have the results of their collectives")
        me.finish_on_hard_exit()
    return result


def assign_ranks() -> None:
    """Sets torchrun's variables that depend on which nodes have joined."""
    result = gather_ranks()
    size, rank = len(result.workers), lib.reknit_get_fixed_rank(worker().handle)
    if rank < 0:
        worker().wait_for_restart()
    # A worker's name is its host's label, a hyphen and its index there.
    worker_hosts = [name.rpartition("-")[0] for name in result.names]
    hosts = list(dict.fromkeys(worker_hosts))
    numbers = {"RANK": rank, "ROLE_RANK": rank, "WORLD_SIZE": size, "ROLE_WORLD_SIZE": size}
    numbers |= {"GROUP_RANK": hosts.index(worker_hosts[rank]), "GROUP_WORLD_SIZE": len(hosts)}
    os.environ.update({name: str(number) for name, number in numbers.items()})
