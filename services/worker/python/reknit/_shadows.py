"""A wrapped model's buffers. The library merges copies, so one rank may evaluate alone."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor

from ._bits import flatten_to_bytes
from ._replica import Binding
from ._torch_internals import copy_tensors

# CUDA's batched copy has no kernel for some of the others, such as uint32.
_BATCHED_DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.int64}


class _Live:
    """Views of a module's buffer, which cost more to make than to use. Autograd sees no write."""

    def __init__(self, binding: Binding, tensor: Tensor) -> None:
        self.binding, self.tensor, self.address = binding, tensor, tensor.data_ptr()
        self.values = tensor.data
        self._bytes = flatten_to_bytes(self.values) if tensor.is_contiguous() else None

    def as_bytes(self) -> Tensor:
        return flatten_to_bytes(self.values) if self._bytes is None else self._bytes


@torch.inference_mode()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One call for each dtype: on a GPU, a list of mixed dtypes costs one launch per tensor."""
    dtypes = [target.dtype for target in targets]
    for dtype in set(dtypes):
        mask = [other is dtype for other in dtypes]
        if dtype in _BATCHED_DTYPES:
            copy_tensors(list(compress(targets, mask)), list(compress(sources, mask)))
        else:
            for target, source in compress(zip(targets, sources, strict=True), mask):
                target.copy_(source)


class Shadows:
    def __init__(self, bindings: Sequence[Binding]) -> None:
        self._bindings = bindings
        self._views: dict[Binding, _Live] = {}
        # What each buffer held when it was captured. A count of writes would miss batch norm's.
        self._captured: dict[Binding, Tensor] = {}
        self.will_restore = True
        self._restored: set[Binding] = set()  # since `clear_restored`

    def _find(self, bindings: Iterable[Binding]) -> list[_Live]:
        """A model may assign to its buffers. One that no longer fits stays local."""
        found = []
        for binding in bindings:
            tensor, live = binding.places[0].get(), self._views.get(binding)
            if not (live and live.tensor is tensor and live.address == tensor.data_ptr()):
                if not binding.fits(tensor):
                    continue
                live = self._views[binding] = _Live(binding, tensor)
            found.append(live)
        return found

    def capture(self) -> None:
        self.forget()
        found = self._find(self._bindings)
        _copy([live.binding.memory for live in found], [live.values for live in found])
        if found and self.will_restore:
            parts = [live.as_bytes() for live in found]
            copies = torch.split(torch.cat(parts), [part.numel() for part in parts])
            self._captured = {live.binding: copy for live, copy in zip(found, copies, strict=True)}

    def forget(self) -> None:
        """The modules' own are newer than the last step's."""
        self._captured = {}

    def copy_out(self, bindings: Iterable[Binding]) -> None:
        found = self._find(bindings)
        _copy([live.values for live in found], [live.binding.memory for live in found])

    def restore(self, bindings: Iterable[Binding]) -> None:
        """Gives the modules the last step's merged buffers, but for those changed since."""
        found = self._find(binding for binding in bindings if binding in self._captured)
        before = [self._captured.pop(live.binding) for live in found]
        now = [live.as_bytes() for live in found]
        # All at once first, since each comparison waits for a GPU.
        if found and not torch.equal(torch.cat(before), torch.cat(now)):
            found = list(compress(found, map(torch.equal, before, now)))
        self.copy_out(live.binding for live in found)
        self._restored = self._restored.union(live.binding for live in found)

    def clear_restored(self) -> None:
        self._restored = set()

    def find_local(self) -> dict[str, Tensor]:
        """Returns the buffers that differ from the merged ones, apart from those just restored."""
        bindings = [binding for binding in self._bindings if binding not in self._restored]
        found = self._find(bindings)
        fitting = {live.binding for live in found}
        local = {b.name: b.places[0].get() for b in bindings if b not in fitting}
        if found:
            sizes = [live.tensor.nbytes for live in found]
            own = torch.split(torch.cat([live.as_bytes() for live in found]).cpu(), sizes)
            merged = [flatten_to_bytes(live.binding.memory) for live in found]
            for live, a, b in zip(
                found, own, torch.split(torch.cat(merged).cpu(), sizes), strict=True
            ):
                if not torch.equal(a, b):
                    local[live.binding.name] = (
                        a.clone().view(live.tensor.dtype).view(live.tensor.shape)
                    )
        return {name: tensor for name, tensor in local.items() if tensor is not None}

    def load(self, local: Mapping[str, Tensor]) -> None:
        """Gives the modules the merged buffers, or else those in `local`."""
        self.forget()
        self.copy_out(self._bindings)
        for binding in self._bindings:
            if (tensor := local.get(binding.name)) is not None:
                place, live = binding.places[0], binding.places[0].get()
                if live is not None and (live.shape, live.dtype) == (tensor.shape, tensor.dtype):
                    _copy([live.data], [tensor.to(live.device)])
                else:
                    place.home[place.key] = tensor.to(binding.memory.device)
