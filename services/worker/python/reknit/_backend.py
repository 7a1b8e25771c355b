"""The process groups of the backend "reknit".

A collective that runs on the job's all-gathers has finished when it returns. With fixed ranks, the
others run on PyTorch's own backends.
"""

# PyTorch's stubs overload each method with C++ signatures that torch.distributed never calls.
# mypy: disable-error-code="override, assignment"

import functools
import pickle
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from ._group import Group, name_call, overwrite
from ._native_backend import NativeBackend
from ._registration import NAME
from ._torch_internals import PythonProcessGroup, update_group_ranks
from ._worker import Error

# A collective is large if the ranks' inputs together exceed this. Below it, a replacement process
# can be given the recorded result, which matters more than the time that Gloo would save.
LARGE_COLLECTIVE_BYTES = 4 << 20
# Every version of Gloo and NCCL implements these.
_NATIVE_OPERATIONS = ("SUM", "PRODUCT", "MIN", "MAX")
_OPERATION_TYPES = (ReduceOp, ReduceOp.RedOpType)
_Method = Callable[..., dist.Work]
_JOINS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def _operation_of(options: Any) -> str:
    operation = getattr(options, "reduceOp", ReduceOp.SUM if options is None else options)
    name: str = getattr(operation, "op", operation).name
    if name not in _JOINS:
        raise Error(f"the reknit backend has no ReduceOp.{name}")
    return name


def combine(values: Sequence[Tensor], operation: str = "SUM") -> Tensor:
    """In order of rank, so that all get the same bits. Half-width floats are rounded once."""
    dtype = values[0].dtype
    is_narrow = dtype.is_floating_point and dtype.itemsize < 4
    total = functools.reduce(_JOINS[operation], (v.float() if is_narrow else v for v in values))
    return (total / len(values) if operation == "AVG" else total).to(dtype)


class Finished(dist.Work):
    def __init__(self, tensors: Sequence[Any]) -> None:
        super().__init__()
        self._tensors = list(tensors)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def result(self) -> list[Any]:
        return self._tensors

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._tensors)
        return future


def _fill(places: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """The places of ranks that have gone become zeros."""
    if len(places) < len(values):
        raise Error(f"there are {len(values)} ranks now, and room for only {len(places)}")
    for place, value in zip(places, values, strict=False):
        if place.numel() != value.numel():
            raise Error(f"{value.numel()} elements came for a tensor of {place.numel()}")
        overwrite([place], [value.reshape(place.shape)])
    for place in places[len(values) :]:
        overwrite([place], [torch.zeros_like(place)])


def _cut(whole: Tensor, parts: int, sizes: Sequence[int] = ()) -> list[Tensor]:
    """Along the first dimension, equally unless there are sizes."""
    if not sizes and len(whole) % parts:
        raise Error(f"{len(whole)} rows cannot be dealt equally to the {parts} ranks there are now")
    return list(torch.split(whole, list(sizes) or [len(whole) // parts] * parts))


def _dump(tensors: Sequence[Tensor]) -> bytes:
    """For tensors whose shapes the receivers do not know."""
    return pickle.dumps([tensor.detach().to("cpu", copy=True) for tensor in tensors])


def _flatten(values: Sequence[Any]) -> list[Tensor]:
    """Returns the tensors in nested lists, and skips everything else."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _flatten(value)
    return tensors


def _route(get_input_bytes: Callable[..., int] | None = None) -> Callable[[_Method], _Method]:
    """Decorates a collective, so that it runs on PyTorch's own backend when it must or is large.

    `get_input_bytes(rank_count, tensors)` is the size of all ranks' inputs, where `tensors` is the
    call's first argument. It must be the same on every rank.
    """

    def decorate(method: _Method) -> _Method:
        name = method.__name__

        @functools.wraps(method)
        def run_collective(self: "ProcessGroup", *args: Any, **kwargs: Any) -> dist.Work:
            tensors = _flatten([*args, *kwargs.values()])
            if self.native_reason:
                return self.native.run(self.native_reason, name, tensors, *args, **kwargs)
            if get_input_bytes and args:
                input_bytes = get_input_bytes(self.size(), _flatten(args[:1]))
                if self.is_large(input_bytes) and _has_native_operation([*args, *kwargs.values()]):
                    reason = f"{name} of {input_bytes} bytes"
                    return self.native.run(reason, name, tensors, *args, **kwargs)
            return method(self, *args, **kwargs)

        return run_collective

    return decorate


def _has_native_operation(arguments: Sequence[Any]) -> bool:
    options = [a for a in arguments if hasattr(a, "reduceOp") or isinstance(a, _OPERATION_TYPES)]
    return not options or _operation_of(options[0]) in _NATIVE_OPERATIONS


def _count_once(_rank_count: int, tensors: Sequence[Tensor]) -> int:
    """The number of elements of a sparse tensor differs between ranks, so it is not counted."""
    return sum(tensor.nbytes for tensor in tensors if tensor.layout == torch.strided)


def _count_for_each_rank(rank_count: int, tensors: Sequence[Tensor]) -> int:
    return rank_count * _count_once(rank_count, tensors)


def _count_for_each_pair(rank_count: int, tensors: Sequence[Tensor]) -> int:
    return rank_count * _count_for_each_rank(rank_count, tensors)


class ProcessGroup(PythonProcessGroup):
    """All the workers, or else the subgroup of `ranks`, whose rank and size never change."""

    def __init__(self, everybody: Group, native: NativeBackend, ranks: Sequence[int] = ()) -> None:
        self._everybody, self.native = everybody, native
        self._some = [everybody.workers[rank] for rank in ranks]
        self._own_place = ranks.index(everybody.rank) if ranks else 0
        # Why every collective of this group runs on PyTorch's own backend, or empty.
        self.native_reason = "collectives among only some ranks" if ranks else ""
        super().__init__(self.rank(), self.size())
        everybody.followers.append(self._renumber)

    @property
    def is_everybody(self) -> bool:
        return not self._some

    @property
    def members(self) -> Group:
        assert self.is_everybody
        return self._everybody

    def is_large(self, input_bytes: int) -> bool:
        return input_bytes > LARGE_COLLECTIVE_BYTES and self.native.is_available

    def use_native_backend(self, reason: str) -> None:
        """Runs all later collectives on PyTorch's own backend. Every rank must call it."""
        self.native.require(reason)
        self.native_reason = reason

    def _renumber(self) -> None:
        """PyTorch keeps a table from the ranks of the world to those of each group."""
        everybody = self._everybody
        if not everybody.has_fixed_ranks:
            places = {worker: place for place, worker in enumerate(self._some or everybody.workers)}
            table = {rank: places[w] for rank, w in enumerate(everybody.workers) if w in places}
            update_group_ranks(self, table | {everybody.rank: self.rank()})

    def rank(self) -> int:
        return self._own_place if self._some else self._everybody.rank

    def size(self) -> int:
        return len(self._some) or self._everybody.size

    def name(self) -> str:
        return NAME

    getRank, getSize, getBackendName = rank, size, name

    def shutdown(self) -> None:
        self.native.shut_down()
        # As under torchrun, what a rank does after destroy_process_group may take any time.
        if self is dist.group.WORLD and self._everybody.has_fixed_ranks:
            self._everybody.me.allow(float("inf"))

    # ---- One answer

    def _reduce(self, purpose: str, tensors: Sequence[Tensor], options: Any) -> list[Tensor]:
        operation = _operation_of(options)
        gathered = self.members.gather(f"{purpose} with {operation}", tensors)
        return [combine(column, operation) for column in zip(*gathered, strict=True)]

    def _add_sparse(self, tensor: Tensor, options: Any) -> None:
        if _operation_of(options) != "SUM":
            raise Error("all_reduce of a sparse tensor takes only ReduceOp.SUM")
        purpose = f"all_reduce with SUM (sparse {tensor.dtype}{list(tensor.shape)})"
        minutes = self.members.meet(purpose, _dump([tensor]))
        tensor.copy_(combine([pickle.loads(data)[0] for data in minutes.data]).coalesce())

    @_route(_count_for_each_rank)
    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if len(tensors) == 1 and tensors[0].is_sparse:
            self._add_sparse(tensors[0], opts)
        else:
            overwrite(tensors, self._reduce("all_reduce", tensors, opts))
        return Finished(tensors)

    @_route(_count_for_each_rank)
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        overwrite(tensors, self._reduce("all_reduce", tensors, opts))
        return Finished(tensors)

    @_route(_count_once)
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        self.members.broadcast("broadcast", tensors, opts.rootRank if opts else 0)
        return Finished(tensors)

    @_route(_count_once)
    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        gathered = self.members.gather("all_gather", inputs)
        for places, column in zip(outputs, zip(*gathered, strict=True), strict=True):
            _fill(places, column)
        return Finished(outputs)

    @_route(_count_once)
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        self.allgather([list(places) for places in zip(*outputs, strict=True)], inputs)
        return Finished(outputs)

    @_route(_count_once)
    def all_gather_single(self, output: Tensor, given: Tensor, opts: Any = None) -> dist.Work:
        """The output gets as many rows as the live ranks fill."""
        values = [tensors[0] for tensors in self.members.gather("all_gather", [given])]
        if given.numel():
            room, rest = divmod(output.numel(), given.numel())
            is_resized = room != len(values)
            if rest or not room or (is_resized and len(output) % room):
                raise Error(f"all_gather cannot put {list(given.shape)} into {list(output.shape)}")
            if is_resized:
                output.resize_(len(output) // room * len(values), *output.shape[1:])
            _fill([output], [torch.stack(values)])
        return Finished([output])

    @_route()
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        for output, given in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, given)
        return Finished(outputs)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        """Small calls do not reach this method: see `_takeover`."""
        reason = self.native_reason or "a large gather"
        return self.native.run(reason, "gather", inputs, outputs, inputs, opts)

    @_route()
    def barrier(self, opts: Any = None) -> dist.Work:
        self.members.barrier()
        return Finished([])

    @_route(_count_for_each_rank)
    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        results = self._reduce(f"reduce to rank {opts.rootRank}", tensors, opts)
        if self.members.is_rank(opts.rootRank):
            overwrite(tensors, results)
        return Finished(tensors)

    # ---- A part for each, by the ranks as they were at the call

    def _check_parts(self, purpose: str, parts: Sequence[Tensor]) -> None:
        if len(parts) != self.size():
            raise Error(f"{purpose} has {len(parts)} parts, and there are {self.size()} ranks now")

    @_route(_count_for_each_rank)
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> dist.Work:
        rank, purpose = self.rank(), name_call(f"scatter from rank {opts.rootRank}", outputs)
        minutes = self.members.meet(purpose, _dump(inputs[0]) if inputs else b"")
        data = next(filter(None, minutes.data), None)
        if data is None:
            raise Error(f"{purpose}: that rank has gone, and its data with it")
        parts = pickle.loads(data)
        if rank >= len(parts):
            raise Error(f"{purpose} has {len(parts)} parts, and none for rank {rank}")
        _fill(outputs, [parts[rank]])
        return Finished(outputs)

    @_route(_count_for_each_pair)
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> dist.Work:
        rank = self.rank()
        self._check_parts("reduce_scatter", inputs[0])
        _fill(outputs, [self._reduce("reduce_scatter", inputs[0], opts)[rank]])
        return Finished(outputs)

    @_route(_count_for_each_pair)
    def reduce_scatter_single(self, output: Tensor, given: Tensor, opts: Any = None) -> dist.Work:
        parts = given.numel() // output.numel() if output.numel() else self.size()
        return self.reduce_scatter([output], [_cut(given.flatten(), max(parts, 1))], opts)

    @_route()
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        for output, given in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, given, opts)
        return Finished(outputs)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        """What would have come from a rank that dies first is zeros."""
        self._check_parts("all_to_all", inputs)
        self._check_parts("all_to_all", outputs)
        if self.native_reason:
            self.native.exchange_parts(self.native_reason, outputs, inputs)
            return Finished(outputs)
        rank, senders = self.rank(), self.members.workers
        # Sizes may differ between ranks, so one whose input is large reports that with no data.
        is_large = self.is_large(_count_for_each_rank(self.size(), inputs))
        data = b"" if is_large else _dump(inputs)
        minutes = self.members.meet(f"all_to_all of {inputs[0].dtype}", data)
        if not all(minutes.data):
            self.native.exchange_parts("a large all_to_all", outputs, inputs)
            return Finished(outputs)
        sent = dict(zip(minutes.workers, minutes.data, strict=True))
        for place, sender in zip(outputs, senders, strict=True):
            _fill([place], [pickle.loads(sent[sender])[rank]] if sender in sent else [])
        return Finished(outputs)

    @_route()
    def all_to_all_single(
        self,
        output: Tensor,
        given: Tensor,
        output_sizes: list[int],
        given_sizes: list[int],
        opts: Any = None,
    ) -> dist.Work:
        size = self.size()
        self.alltoall(_cut(output, size, output_sizes), _cut(given, size, given_sizes))
        return Finished([output])

    # ---- Between two ranks

    def send(self, tensors: list[Tensor], *args: Any) -> dist.Work:
        return self.native.run("send and recv", "send", tensors, tensors, *args)

    def recv(self, tensors: list[Tensor], *args: Any) -> dist.Work:
        return self.native.run("send and recv", "recv", tensors, tensors, *args)

    def recv_anysource(self, tensors: list[Tensor], *args: Any) -> dist.Work:
        return self.native.run("send and recv", "recv_anysource", tensors, tensors, *args)
