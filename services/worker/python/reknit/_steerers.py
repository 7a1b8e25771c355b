"""Finds what steers training: optimisers, schedulers and scalers.

A joiner, or a job that resumes, would have a stray one as it was built, and go wrong in silence.
"""

import gc
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ._torch_internals import has_scaled_loss
from ._worker import Error

KINDS = Optimizer, LRScheduler, GradScaler


def _list_members(path: str, value: object) -> Iterator[tuple[str, object]]:
    """Yields the attributes of `value`, and the items of those that are lists, tuples or dicts."""
    for key, member in getattr(value, "__dict__", {}).items():
        yield f"{path}.{key}", member
        if type(member) in (list, tuple, dict):
            items = member.items() if type(member) is dict else enumerate(member)
            yield from ((f"{path}.{key}.{k}", v) for k, v in items if isinstance(k, int | str))


def find_wrapped(path: str, value: object, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yields the optimisers, schedulers and scalers inside `value`, each with its path.

    A scheduler has none: it only refers to its optimiser, and it saves its own inner schedulers.
    """
    if depth and not isinstance(value, LRScheduler):
        for member_path, member in _list_members(path, value):
            if isinstance(member, KINDS):
                yield member_path, member
                yield from find_wrapped(member_path, member, depth - 1)


def reachable(objects: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    """These, and the optimisers, schedulers and scalers that they wrap."""
    for value in objects:
        yield value
        # A scheduler's state does not cover its optimiser.
        kinds = LRScheduler if isinstance(value, LRScheduler) else KINDS
        members = _list_members("", value) if depth else ()
        yield from reachable([m for _, m in members if isinstance(m, kinds)], depth - 1)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """It may be only half built."""
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def optimised_by(objects: Iterable[Any]) -> list[torch.Tensor]:
    return [p for value in objects if isinstance(value, Optimizer) for p in parameters_of(value)]


def not_given(value: object, name: str, keeper: str) -> Error:
    return Error(
        f"the {type(value).__name__} was not given to {keeper}, so a worker that joins would "
        f"start it afresh. Add it: {keeper}(..., {name}={name})"
    )


def instances_of(*kinds: type) -> list[Any]:
    """All that this process has. They go by type, since isinstance would wake lazy proxies."""
    objects = gc.get_objects()
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    return list(itertools.compress(objects, map(wanted.__contains__, map(type, objects))))


def _strays(known: set[int], trained: Container[int]) -> Iterator[tuple[object, str]]:
    for value in instances_of(*KINDS):
        if id(value) in known:
            continue
        if isinstance(value, Optimizer):
            if any(id(parameter) in trained for parameter in parameters_of(value)):
                yield value, "optimizer"
        elif isinstance(value, LRScheduler) and id(getattr(value, "optimizer", None)) in known:
            yield value, "scheduler"
        elif isinstance(value, GradScaler) and has_scaled_loss(value):
            yield value, "scaler"


def refuse_strays(known: set[int], keeper: str, trained: Container[int]) -> None:
    """After a first backward, when a scaler that is in use shows it."""
    if next(_strays(known, trained), None):
        gc.collect()  # it may be garbage
        for value, name in _strays(known, trained):
            raise not_given(value, name, keeper)
