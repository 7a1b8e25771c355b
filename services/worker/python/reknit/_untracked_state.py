"""Finds state that changes in a Loop with fixed ranks, and that a replacement would not have."""

import gc
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from . import _bits, _steerers
from ._extras import Extras
from ._loader import is_own_iterator
from ._replica import Replica, is_ignored_object
from ._torch_internals import DataLoaderIterator, count_yielded_batches, is_partly_consumed
from ._watch import Outsiders
from ._worker import Error, warn

_STEPS_TO_FIND_COUNTERS = 4


class UntrackedState:
    """`objects` are those that were given to the Loop, and `script_objects` all that it holds."""

    def __init__(
        self,
        replica: Replica,
        extras: Extras,
        objects: Iterable[object],
        script_objects: Mapping[str, Any],
    ) -> None:
        gc.collect()  # a module that is garbage would be in one process's checksum only
        self._outsiders, self._objects = Outsiders(replica, extras), list(objects)
        self.generators = self._outsiders.take_generators()
        self._copies = _bits.Contents(self._find_parameter_copies(replica, script_objects))
        self._batch_counts = {
            id(value): count_yielded_batches(value)
            for value in script_objects.values()
            if issubclass(type(value), DataLoaderIterator)
        }
        self._check_count, self._write_count = 0, self._count_writes()

    def _find_parameter_copies(
        self, replica: Replica, script_objects: Mapping[str, Any]
    ) -> list[tuple[str, Tensor]]:
        """Tensors with the shape of a weight matrix, such as a moving average in a dict."""
        shapes = {binding.memory.shape for binding in replica.trained if binding.memory.dim() > 1}
        optimizers = [v for v in script_objects.values() if issubclass(type(v), Optimizer)]
        tracked = self._outsiders.tracked_addresses | {
            tensor.data_ptr()
            for optimizer in optimizers
            for state in optimizer.state.values()
            for tensor in (state.values() if isinstance(state, dict) else ())
            if isinstance(tensor, Tensor) and _bits.has_bits(tensor)
        }
        return [
            (path, value)
            for path, value in script_objects.items()
            if type(value) is Tensor
            and _bits.has_bits(value)
            and value.shape in shapes
            and value.data_ptr() not in tracked
            and not is_ignored_object(value)
        ]

    def _count_writes(self) -> int:
        return self._outsiders.tensors.count_writes() + self._copies.count_writes()

    def get_module_checksum(self) -> str:
        return str(self._outsiders.tensors.combine_checksums())

    def _describe_open_loader(self) -> str | None:
        held = {id(m) for value in self._objects for m in getattr(value, "__dict__", {}).values()}
        for iterator in _steerers.instances_of(DataLoaderIterator):
            if (
                id(iterator) not in held
                and not is_own_iterator(iterator)
                and is_partly_consumed(iterator)
                and count_yielded_batches(iterator) != self._batch_counts.get(id(iterator))
            ):
                return (
                    "the script iterates over a DataLoader inside the loop, and its position is "
                    "not saved. Take every training batch from loop.batches"
                )
        return None

    def describe_change(self, compares_contents: bool) -> str | None:
        """Call it at each capture. A write through `.data` shows only when contents are compared,
        which is also done at the first, second and fourth call, and so on."""
        self._check_count += 1
        old_write_count, self._write_count = self._write_count, self._count_writes()
        is_written = old_write_count != self._write_count
        if not (compares_contents or is_written or self._check_count.bit_count() == 1):
            return None
        if self._check_count == _STEPS_TO_FIND_COUNTERS:
            for name in self._outsiders.counters(_STEPS_TO_FIND_COUNTERS):
                warn(
                    f"{name} seems to count iterations, and would start again on a rank that is "
                    "replaced or resumes. If it steers training, use loop.iteration or loop.state"
                )
        reason = self._outsiders.complaint("reknit.Loop")
        if reason and self._check_count == 1:
            raise Error(reason)
        if not reason and (path := self._copies.first_changed()):
            reason = (
                f"the tensor {path} changes in the loop, and is not saved. Keep it in loop.state, "
                "or call reknit.ignore on it"
            )
        return reason or (self._describe_open_loader() if self._check_count == 1 else None)
