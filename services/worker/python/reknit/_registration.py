"""Registers the backend "reknit" with torch.distributed. Its code loads when a script names it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from ._torch_internals import HashStore, Store, get_backend_being_initialized, rendezvous_handlers

NAME = "reknit"
_Rendezvous = Iterator[tuple[Store, int, int]]


def _create_process_group(options: Any, _backend_options: Any) -> dist.ProcessGroup:
    from ._initialization import create_process_group

    return create_process_group(options)


def _run_rendezvous(handler: Callable[..., _Rendezvous], url: str, **kwargs: Any) -> _Rendezvous:
    """PyTorch's handlers wait for a store on rank 0, which a replacement process may never find."""
    if get_backend_being_initialized() != NAME:
        return handler(url, **kwargs)
    from ._initialization import join_job

    query = parse_qs(urlparse(url).query)
    members = join_job(*(int(query.get(name, ["-1"])[0]) for name in ("rank", "world_size")))
    return iter([(HashStore(), members.rank, members.size)])


def register_backend() -> None:
    dist.Backend.register_backend(
        NAME, _create_process_group, extended_api=True, devices=["cpu", "cuda"]
    )
    # init_process_group runs a rendezvous before it creates any backend.
    for scheme, handler in rendezvous_handlers.items():
        rendezvous_handlers[scheme] = functools.partial(_run_rendezvous, handler)
