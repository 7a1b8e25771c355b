"""Gradients on their way into the library's slots."""

import ctypes
import functools
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch

from . import _native as native
from ._native import lib
from ._replica import Binding, Replica
from ._results import Results, view_of
from ._torch_internals import copy_tensors, disabled_torch_function, get_version
from ._worker import Worker

_give = lib.reknit_gradient
_grad_of, _is_sparse = attrgetter("grad"), attrgetter("is_sparse")
# With this many tensors in this few bytes, a call for each costs more than overlap could save.
_MANY_TENSORS, _FEW_BYTES, _FEW_BYTES_EACH = 64, 8 << 20, 8 << 10


class _Slot(torch.Tensor):
    """A gradient in its slot. A write that left no trace would race with the reducer."""

    __torch_function__ = disabled_torch_function

    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # which shares the count of writes

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.copy_(value)

    def numpy(self, *, force: bool = False) -> Any:
        torch.autograd.graph.increment_version(self)
        return super().numpy(force=force)


def _form_of(tensor: torch.Tensor) -> object:
    return tensor.stride(), tensor.dtype, tensor.is_neg()


def _are_many_and_small(parameters: Sequence[torch.Tensor]) -> bool:
    count, size = len(parameters), sum(parameter.nbytes for parameter in parameters)
    return count >= _MANY_TENSORS and size <= max(_FEW_BYTES, count * _FEW_BYTES_EACH)


class _Slots:
    """Where one share's gradients go."""

    def __init__(self, me: Worker, bindings: Sequence[Binding], addresses: list[int]) -> None:
        self._me, self._places = me, list(zip(bindings, addresses, strict=True))
        self.addresses, self.generation = addresses, 0
        self.views = [view_of(me, binding, address, _Slot) for binding, address in self._places]
        # Of a gradient whose bytes are its slot's. A complex one may be lazily conjugated.
        self.forms = [None if view.is_complex() else _form_of(view) for view in self.views]

    @functools.cached_property
    def plain_views(self) -> list[torch.Tensor]:
        return [view.detach() for view in self.views]

    @functools.cached_property
    def batch(self) -> tuple[int, Any, Any]:
        """For reknit_gradients: last to first, which is the order of the buckets."""
        places = [(binding.id, address) for binding, address in reversed(self._places)]
        views = (lib.reknit_view(self._me.handle, *place) for place in places)
        ids, count = (number for number, _ in places), len(places)
        return count, (ctypes.c_int * count)(*ids), (native.Tensor * count)(*views)


class Gradients:
    """Parameters are known by their index in the replica's `trained`."""

    def __init__(self, me: Worker, replica: Replica) -> None:
        self._me, self._device, self._bindings = me, replica.device, replica.trained
        self.parameters = [binding.tensor for binding in replica.trained]
        self.ids = [binding.id for binding in replica.trained]
        self.everything = range(len(self.ids))
        self.results = Results(me, replica)
        self.gives_at_once = _are_many_and_small(self.parameters)
        me.before_close = self.clear  # an exit handler may still look at `.grad`
        self._slots_by_first_address: dict[int, _Slots] = {}
        self._slots = _Slots(me, [], [])
        # The slot's count of writes when it was last given, or -1.
        self._given: list[int] = []
        self._stream: torch.cuda.Stream | None = None

    def _find_slots(self) -> _Slots:
        """They move only when the generation changes, or from one share of a hand to the next."""
        me = self._me
        first = lib.reknit_slot(me.handle, self.ids[0])
        slots = self._slots_by_first_address.get(first)
        if not slots or slots.generation != me.work.generation:
            addresses = [lib.reknit_slot(me.handle, number) for number in self.ids]
            if not slots or slots.addresses != addresses:
                slots = self._slots_by_first_address[first] = _Slots(me, self._bindings, addresses)
            slots.generation = me.work.generation
        return slots

    def begin_share(self) -> None:
        self._slots, self._given = self._find_slots(), [-1] * len(self.ids)
        if self._device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._device)

    def _move_in(self, index: int) -> None:
        """The original is freed at once, and later passes add to the slot."""
        parameter, slot = self.parameters[index], self._slots.views[index]
        gradient: Any = parameter.grad
        if gradient.requires_grad or gradient.is_sparse:
            gradient = gradient.detach().to_dense()
        slot.copy_(gradient)
        parameter.grad = slot

    def give(self, index: int) -> None:
        """Runs for every parameter in every share, so it asks PyTorch as little as it can."""
        parameter, slots = self.parameters[index], self._slots
        gradient = parameter.grad
        if gradient is None:
            return
        slot, address = slots.views[index], slots.addresses[index]
        if gradient is slot:
            pass
        elif self._stream or gradient.is_sparse or _form_of(gradient) != slots.forms[index]:
            self._move_in(index)
        else:
            address, parameter.grad = gradient.data_ptr(), slot  # and the library copies it
        if self._stream and (current := torch.cuda.current_stream(self._device)) != self._stream:
            self._stream.wait_stream(current)
        self._given[index] = get_version(slot)
        if status := _give(self._me.handle, self.ids[index], address):
            self._me.check(status)

    def _give_all(self) -> bool:
        """False, having done nothing, unless every gradient is there and is an ordinary one."""
        gradients = list(map(_grad_of, self.parameters))
        if set(map(type, gradients)) != {torch.Tensor} or any(map(_is_sparse, gradients)):
            return False
        with torch.no_grad():
            copy_tensors(self._slots.plain_views, gradients)
        self._me.check(lib.reknit_gradients(self._me.handle, *self._slots.batch))
        return True

    def sweep(self, indices: Sequence[int]) -> None:
        """Gives whatever no hook has reported, or the script has changed since."""
        if self.gives_at_once and len(indices) == len(self.ids) and self._give_all():
            return
        parameters, slots, given = self.parameters, self._slots.views, self._given
        for index in indices:
            gradient = parameters[index].grad
            if gradient is None:
                if given[index] >= 0:
                    self._me.check(_give(self._me.handle, self.ids[index], None))
            elif gradient is not slots[index] or get_version(gradient) != given[index]:
                self.give(index)

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    # ---- For a script that keeps gradients from one step to the next

    def rescue_results(self) -> None:
        for index in self.results.rescue():
            self._move_in(index)

    def rescue_slots(self, indices: Iterable[int]) -> None:
        """Takes gradients out of slots that are, or may be, another's now."""
        for index in indices:
            gradient = self.parameters[index].grad
            if isinstance(gradient, _Slot):
                self.parameters[index].grad = gradient.clone()

    def begin_share_again(self) -> None:
        before = self._slots
        self.begin_share()
        if self._slots is not before:
            self.rescue_slots(self.everything)
