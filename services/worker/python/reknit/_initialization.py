"""What init_process_group and new_group do for the backend "reknit"."""

import multiprocessing
import os
import warnings
from typing import Any

from . import _process, _takeover
from ._backend import ProcessGroup
from ._group import Group, group
from ._native_backend import NativeBackend, get_native_settings
from ._patching import bypass_rank_prefix
from ._worker import Error


def _check_launcher(claimed_size: int) -> None:
    """Each of another launcher's processes would train a model of its own."""
    is_worker = _process.is_supervised() and not multiprocessing.parent_process()
    if claimed_size > 1 and not is_worker:
        raise Error(
            f"this is one of {claimed_size} processes that reknit did not start. In place of "
            f"torchrun or spawn, use: reknit launch --nproc-per-node {claimed_size} train.py"
        )


def join_job(claimed_rank: int, claimed_size: int) -> Group:
    """The arguments are those that the script gave init_process_group, or -1."""
    if not group.cache_info().currsize:
        _check_launcher(max(claimed_size, int(os.environ.get("WORLD_SIZE") or 1)))
    members = group()
    if members.was_present and claimed_rank not in (-1, members.rank):
        warnings.warn(
            f"this worker is rank {members.rank}, not {claimed_rank}: ask dist.get_rank() after "
            "init_process_group",
            stacklevel=1,
        )
    return members


def create_process_group(options: Any) -> ProcessGroup:
    ranks = list(options.global_ranks_in_group)
    if ranks:
        members = group()
    else:
        # There has been no rendezvous if the script gave a store of its own.
        members = join_job(options.group_rank, options.group_size)
        # Between steps a script may evaluate or save on one rank, for as long as PyTorch allows.
        members.me.allow(options.timeout.total_seconds())
        get_native_settings()
        _takeover.install()
        bypass_rank_prefix()
    native = NativeBackend(
        options.group_id, options.group_rank, options.group_size, options.timeout
    )
    return ProcessGroup(members, native, () if ranks == list(range(members.size)) else ranks)
