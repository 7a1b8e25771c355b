"""Compares tensors, batches and states bit for bit."""

import ctypes
import weakref
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from . import _tensors
from ._torch_internals import get_version

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_bits(tensor: torch.Tensor) -> bool:
    return _tensors.is_plain(tensor) and tensor.numel() > 0


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Among those a NaN equals itself."""
    stored = get_stored(tensor)
    return stored.view(_INTEGERS[stored.element_size()])


def are_alike(a: Any, b: Any) -> bool:
    """Whether two batches or states have the same bits, as far as they can be seen into."""
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return not (has_bits(a) and has_bits(b)) or torch.equal(_as_integers(a), _as_integers(b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(are_alike(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(are_alike, a, b))
    if type(a) is type(b) and hasattr(a, "__array_interface__") and hasattr(a, "dtype"):
        return bool(a.dtype.hasobject or a.tobytes() == b.tobytes())
    return not isinstance(a, int | float | str | bytes) or repr(a) == repr(b)


def get_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the same values in a type that the library stores."""
    return _tensors.storable(tensor.detach().resolve_conj().resolve_neg())


def flatten_to_bytes(tensor: torch.Tensor) -> torch.Tensor:
    stored = get_stored(tensor).contiguous()
    return stored.as_strided([stored.numel()], [1]).view(torch.uint8)


def get_bytes(tensor: torch.Tensor) -> bytes:
    """Returns the elements in row-major order."""
    flat = flatten_to_bytes(tensor).cpu()
    return ctypes.string_at(flat.data_ptr(), flat.numel())


def compute_crc(*tensors: torch.Tensor) -> int:
    """Copies from each device once, however many tensors there are."""
    parts_by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in filter(has_bits, tensors):
        parts_by_device.setdefault(tensor.device, []).append(flatten_to_bytes(tensor))
    crc = 0
    for parts in parts_by_device.values():
        flat = (torch.cat(parts) if len(parts) > 1 else parts[0]).cpu()
        crc = zlib.crc32((ctypes.c_char * flat.numel()).from_address(flat.data_ptr()), crc)
    return crc


def _checksum(tensor: torch.Tensor) -> int:
    integers = _as_integers(tensor)
    return int(integers.sum(dtype=integers.dtype))  # a wider sum would need a wider copy


class Contents:
    """Notes what some tensors hold, without keeping them alive."""

    def __init__(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._notes = [(n, weakref.ref(t), _checksum(t)) for n, t in named if has_bits(t)]

    def first_changed(self) -> str | None:
        for name, reference, checksum in self._notes:
            tensor = reference()
            if tensor is not None and has_bits(tensor) and _checksum(tensor) != checksum:
                return name
        return None

    def count_writes(self) -> int:
        """Much cheaper than `first_changed`, and blind to a write through `.data`."""
        tensors = (reference() for _, reference, _ in self._notes)
        return sum(get_version(t) for t in tensors if t is not None and not t.is_inference())

    def combine_checksums(self) -> int:
        return sum(checksum for _, _, checksum in self._notes)
