"""Gradients that go through meetings: slower than the job's steps, but they need no declaring.

They serve parameters that come after training began, and the steps that only some ranks take.
"""

import gc
import io
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import _tensors
from ._backend import combine
from ._group import Group, name_call, overwrite
from ._steerers import KINDS, instances_of, parameters_of, reachable
from ._worker import Error

_JOINED = "a step under join()"
_MEETING_BYTES = 32 << 20
# The last byte of what an active rank brings.
_MORE, _NO_MORE = b"\1", b"\0"


def shadow(members: Group) -> None:
    """What an idle rank does for each time that the active ones give notice."""
    while any(data.endswith(_MORE) for data in members.meet(_JOINED).data):
        continue


def _in_batches(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    batches: list[list[Tensor]] = []
    size = _MEETING_BYTES
    for parameter in parameters:
        if size >= _MEETING_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(parameter)
        size += parameter.nbytes
    return batches


@torch.no_grad()
def average_gradients(
    members: Group, parameters: Sequence[Tensor], is_joined: bool, counts_idle_ranks: bool
) -> None:
    batches = _in_batches(parameters)
    for batch in batches:
        used = torch.tensor([parameter.grad is not None for parameter in batch])
        gradients = [parameter.grad.to_dense() for parameter in batch if parameter.grad is not None]
        minutes = members.meet(
            _JOINED if is_joined else name_call("backward", batch),
            _tensors.pack([used, *gradients]) + (_NO_MORE if batch is batches[-1] else _MORE),
        )
        columns: list[list[Tensor]] = [[] for _ in batch]
        for data in filter(None, minutes.data):
            indices = _tensors.unpack(data, [used])[0].nonzero().flatten().tolist()
            values = _tensors.unpack(data, [used, *(batch[index] for index in indices)])[1:]
            for index, value in zip(indices, values, strict=True):
                columns[index].append(value)
        divisor = sum(counts_idle_ranks or bool(data) for data in minutes.data)
        for parameter, column in zip(batch, columns, strict=True):
            if column:
                _set_mean(parameter, column, divisor)


def _set_mean(parameter: Tensor, column: list[Tensor], divisor: int) -> None:
    wide = torch.promote_types(parameter.dtype, torch.float32)
    mean = torch.empty_like(parameter).copy_(combine([g.to(wide) for g in column]) / divisor)
    is_sparse = parameter.grad is not None and parameter.grad.is_sparse
    parameter.grad = mean.to_sparse(1) if is_sparse else mean


def copy_from_last(members: Group, tensors: Sequence[Tensor]) -> None:
    """From the highest rank that is not idle."""
    minutes = members.meet(_JOINED, _tensors.pack(tensors) + _NO_MORE)
    overwrite(tensors, _tensors.unpack(next(filter(None, minutes.data[::-1])), tensors))


# ---- The end of join(). Ranks that have taken different numbers of steps would drift apart.


def _keyed_steerers(places: dict[int, int]) -> Iterator[tuple[object, Any]]:
    """Whatever steers these parameters, each under a key that is the same on every rank."""

    def key_of(optimizer: Any) -> tuple[int, ...]:
        return tuple(places[id(p)] for p in parameters_of(optimizer) if id(p) in places)

    gc.collect()
    found = instances_of(*KINDS)
    schedulers = [value for value in found if isinstance(value, LRScheduler)]
    inner = {id(part) for outer in schedulers for part in reachable([outer]) if part is not outer}
    for value in found:
        if isinstance(value, GradScaler):
            key: object = value.is_enabled()
        else:
            key = key_of(value if isinstance(value, Optimizer) else value.optimizer)
        if key and id(value) not in inner:
            yield (type(value).__qualname__, key), value


def _find_steerers(places: dict[int, int]) -> dict[object, Any]:
    steerers: dict[object, Any] = {}
    for key, value in _keyed_steerers(places):
        if steerers.setdefault(key, value) is not value:
            raise Error(
                f"after join() every rank takes the state of the last one's {type(value).__name__}"
                ", and there are two that cannot be told apart"
            )
    return steerers


def _hear_whole(members: Group, speaker: int, data: bytes) -> bytearray | None:
    """One worker's bytes, however many. None if it dies first."""
    heard = bytearray()
    while True:
        end = len(heard) + _MEETING_BYTES
        piece = data and data[len(heard) : end] + (_MORE if end < len(data) else _NO_MORE)
        minutes = members.meet("the end of join()", piece)
        if speaker not in minutes.workers:
            return None
        heard += minutes.data[minutes.workers.index(speaker)]
        if heard.pop() != _MORE[0]:
            return heard


def _load(steerer: Any, state: Any, places: dict[int, int]) -> None:
    """An optimiser keeps its own state for parameters that are not the model's."""
    states = steerer.state if isinstance(steerer, Optimizer) else {}
    own = {p: state for p, state in states.items() if isinstance(p, Tensor) and id(p) not in places}
    steerer.load_state_dict(state)
    if own:
        steerer.state.update(own)


def even_out(members: Group, tensors: Sequence[Tensor], steps_alone: int) -> bool:
    """All take the model, optimisers, schedulers and scaler of the survivor that went furthest.

    Returns False, having done nothing, if no survivor took a step that another did not.
    """
    places, heard = {id(tensor): place for place, tensor in enumerate(tensors)}, None
    while heard is None:
        minutes = members.meet("the end of join()", b"%d" % steps_alone)
        furthest, rank = max((int(data), rank) for rank, data in enumerate(minutes.data))
        if not furthest:
            return False
        steerers, file = _find_steerers(places), io.BytesIO()
        if rank == members.rank:
            states = {key: steerer.state_dict() for key, steerer in steerers.items()}
            torch.save(([tensor.detach() for tensor in tensors], states), file)
        heard = _hear_whole(members, minutes.workers[rank], file.getvalue())
    values, states = torch.load(io.BytesIO(heard), map_location="cpu", weights_only=False)
    if states.keys() != steerers.keys():
        raise Error("after join() the ranks do not have the same optimisers and schedulers")
    overwrite(tensors, values)
    # Optimisers last, since a scheduler that is loaded may set the learning rate.
    for key in sorted(states, key=lambda key: isinstance(steerers[key], Optimizer)):
        _load(steerers[key], states[key], places)
    return True
