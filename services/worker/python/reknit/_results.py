"""A step's results on their way into `.grad`. They stay in the library's memory."""

import ctypes
import sys
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import add, gt, ne
from typing import Any

import torch
from torch import Tensor, nn

from . import _tensors
from ._native import lib
from ._replica import Binding, Replica
from ._torch_internals import (
    CAN_SWAP_STORAGE_DATA,
    copy_tensors,
    get_storage_handle,
    get_storage_use_count,
    get_use_count,
    make_subclass,
    swap_storage_data,
)
from ._worker import Worker

# PyTorch 2.11 cannot move memory that a script holds, so there the script is given copies.
_CAN_LEND = CAN_SWAP_STORAGE_DATA


def view_of(me: Worker, binding: Binding, address: int, kind: type[Tensor] = Tensor) -> Tensor:
    """A parameter's slot or result as a tensor."""
    described, parameter = lib.reknit_view(me.handle, binding.id, address), binding.tensor
    with torch.inference_mode(False):
        stored = _tensors.borrow(described, parameter.device)
        return make_subclass(kind, _tensors.as_dtype(stored, parameter.dtype).detach())


def _count_holders(views: Sequence[Tensor], storages: Sequence[int]) -> Iterable[int]:
    """In Python, in PyTorch, and of other views of the same memory."""
    of_views = map(add, map(sys.getrefcount, views), map(get_use_count, views))
    return map(add, of_views, map(get_storage_use_count, storages))


class Results:
    """Parameters are known by their index in the replica's `trained`."""

    def __init__(self, me: Worker, replica: Replica) -> None:
        self._me, self._bindings = me, replica.trained
        self._parameters = [binding.tensor for binding in replica.trained]
        count = len(self._parameters)
        self._everything = range(count)
        self._ids = (ctypes.c_int * count)(*(binding.id for binding in replica.trained))
        self._addresses = (ctypes.c_void_p * count)()
        sparse = {
            id(module.weight)
            for module in replica.modules
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        }
        self._sparse = [i for i in self._everything if id(self._parameters[i]) in sparse]

        self._views = [torch.empty(0) for _ in self._everything]
        # The views' first storages, which a script may hold after it has assigned to `.data`.
        self._storages: list[Any] = [view.untyped_storage() for view in self._views]
        self._handles = list(map(get_storage_handle, self._storages))
        self._starts = [view.data_ptr() for view in self._views]
        self._own_holders = list(_count_holders(self._views, self._handles))

    def _replace_view(self, index: int, address: int | None) -> None:
        binding = self._bindings[index]
        self._views[index] = view_of(self._me, binding, address) if address else torch.empty(0)
        self._storages[index] = self._views[index].untyped_storage()
        self._handles[index] = get_storage_handle(self._storages[index])
        self._starts[index] = self._views[index].data_ptr()

    def _recount(self, indices: Sequence[int]) -> None:
        if indices:
            holders = list(_count_holders(self._views, self._handles))
            for index in indices:
                self._own_holders[index] = holders[index]

    def attach(self, indices: Sequence[int]) -> None:
        """Makes each `.grad` the step's result, or None."""
        lib.reknit_results(self._me.handle, len(self._ids), self._ids, self._addresses)
        addresses = self._addresses[:]
        differ = compress(self._everything, map(ne, map(Tensor.data_ptr, self._views), addresses))
        moved = [index for index in differ if addresses[index]]
        for index in moved:
            self._replace_view(index, addresses[index])
        self._recount(moved)
        parameters, views = self._parameters, self._views
        if not _CAN_LEND:
            views = self._copy_views([index for index in indices if addresses[index]])
        for index in indices:
            parameters[index].grad = views[index] if addresses[index] else None
        for index in self._sparse:
            if parameters[index].grad is views[index]:
                parameters[index].grad = views[index].to_sparse(1)

    def _copy_views(self, indices: Sequence[int]) -> list[Tensor]:
        """Returns the list of views with copies at `indices`.

        A GPU is idle until the optimizer's first kernel, so all are copied in one call.
        """
        views, sources = self._views[:], [self._views[index] for index in indices]
        with torch.inference_mode(False):
            copies = list(map(torch.empty_like, sources))
            if copies:
                copy_tensors(copies, sources)
        for index, copy in zip(indices, copies, strict=True):
            views[index] = copy
        return views

    def rescue(self) -> list[int]:
        """The next result is about to overwrite this one, so what the script holds is copied.

        Returns those that are still their parameter's `.grad`, which are left to the caller.
        """
        # A view whose `.data` was assigned has let go of its storage, and would hide a holder.
        has_let_go = map(ne, map(Tensor.data_ptr, self._views), self._starts)
        holders = map(add, _count_holders(self._views, self._handles), has_let_go)
        attached, copied = [], []
        for index in list(compress(self._everything, map(gt, holders, self._own_holders))):
            gradient, storage = self._parameters[index].grad, self._storages[index]
            address = storage.data_ptr()
            if gradient is not None and not gradient.is_sparse and gradient.data_ptr() == address:
                attached.append(index)
            else:
                swap_storage_data(storage, storage.clone())
                self._replace_view(index, None)
                copied.append(index)
        self._recount(copied)
        return attached
