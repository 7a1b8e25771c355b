"""Connects a script that does not import reknit to the job, under `reknit launch`.

Process groups stay PyTorch's own. DistributedDataParallel becomes reknit's.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from . import _ddp, _store
from ._group import Group, group
from ._patching import TorchDistributedDataParallel, bypass_rank_prefix, replace_everywhere
from ._registration import NAME

_Call = dict[str, Any]
# Has the worker's entry, but none for a process that the script has forked.
_job_size_by_pid: dict[int, int] = {}


def _get_claimed_number(call: _Call, name: str) -> int:
    """Returns the `rank` or `world_size` that PyTorch would use for `call`, or -1."""
    if call.get(name, -1) != -1:
        return int(call[name])
    query = parse_qs(urlparse(call.get("init_method") or "").query)
    return int(query.get(name, [os.environ.get(name.upper()) or "-1"])[0])


def _uses_environment(call: _Call) -> bool:
    return call.get("store") is None and urlparse(call.get("init_method") or "env:").scheme == "env"


def _initialize_for_job(
    members: Group, call: _Call, rank: int, original: Callable[..., None]
) -> None:
    members.require_full_restart("PyTorch's own process group")
    # A rank that waits in one of PyTorch's collectives is not stuck. That has its own timeout.
    members.me.allow(float("inf"))
    timeout = call.get("timeout") or dist.default_pg_timeout
    members.timeout_seconds = timeout.total_seconds()
    ranks = members.meet("the ranks given to init_process_group", b"%d" % rank).data
    if _uses_environment(call):
        shared_store = _store.get_shared_store(members)
        store = shared_store.connect(shared_store.reserve_prefix("default_pg"), timeout)
        call |= {"init_method": None, "store": store, "rank": rank, "world_size": members.size}
    if _store.is_loopback(_store.get_listen_address(members)):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
    bypass_rank_prefix()
    original(**call)
    _ddp.launch_state.has_job_ranks = list(map(int, ranks)) == list(range(members.size))


def _wrap_init_process_group(original: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        call = dict(signature.bind(*args, **kwargs).arguments)
        if dist.is_initialized():
            return original(**call)  # which raises
        _ddp.launch_state.has_job_ranks = False
        rank, size = (_get_claimed_number(call, name) for name in ("rank", "world_size"))
        # A script may fork its own ranks, or form a group of only some of the workers.
        is_job = _job_size_by_pid.get(os.getpid()) == size and rank >= 0
        if not is_job or str(call.get("backend")).lower() in (NAME, "fake", "mpi"):
            return original(**call)
        return _initialize_for_job(group(), call, rank, original)

    return init_process_group


def install() -> None:
    """Call it in the worker, after the first import of torch and before the script continues."""
    _job_size_by_pid[os.getpid()] = int(os.environ.get("WORLD_SIZE") or 1)
    _patch_torch()


@functools.cache
def _patch_torch() -> None:
    """A worker that the fork server has forked inherits the patches."""
    _ddp.launch_state.is_launched = True
    # A pickled model then names PyTorch's class, and loads without reknit.
    _ddp.DistributedDataParallel.__module__ = TorchDistributedDataParallel.__module__
    replace_everywhere(
        {
            dist.init_process_group: _wrap_init_process_group(dist.init_process_group),
            TorchDistributedDataParallel: _ddp.DistributedDataParallel,
        }
    )
