"""PyTorch's tensors as the library describes them, and the library's memory as tensors."""

import ctypes
import math
from collections.abc import Iterator, Sequence

import torch

from . import _native as native
from ._worker import Error

# In the order of reknit_dtype.
_DTYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.int32, torch.int64, torch.uint8, torch.bool),
    *(torch.int8, torch.int16, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_GROUP_BYTES = 32 << 20


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is just numbers in memory."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
        and not torch.nn.parameter.is_lazy(tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a type that the library has: pairs of reals, or else bare bits."""
    if tensor.dtype in _CODES:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.view(_BITS[tensor.element_size()])


def as_dtype(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `storable`."""
    return torch.view_as_complex(stored) if dtype.is_complex else stored.view(dtype)


def describe(name: str, tensor: torch.Tensor) -> native.Tensor:
    tensor = storable(tensor.detach())
    if tensor.dim() > native.MAX_DIMENSIONS:
        raise Error(f"{name} has more than {native.MAX_DIMENSIONS} dimensions")
    return native.Tensor(
        tensor.data_ptr(), _CODES[tensor.dtype], tensor.dim(), tuple(tensor.shape), tensor.stride()
    )


class _CudaBytes:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 2,
        }


def borrow(described: native.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor over dense memory that stays the library's."""
    dtype = _DTYPES[described.dtype]
    shape, strides = described.shape[: described.ndim], described.strides[: described.ndim]
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cuda":
        flat = torch.as_tensor(_CudaBytes(described.data, size), device=device)
    else:
        memory = (ctypes.c_char * size).from_address(described.data)
        flat = torch.frombuffer(memory, dtype=torch.uint8)
    # Not a view, on which `detach_` and so `zero_grad` would fail.
    return flat.new_empty(0, dtype=dtype).set_(flat.untyped_storage(), 0, shape, strides)


def pack(tensors: Sequence[torch.Tensor]) -> bytearray:
    """Their elements in row-major order, each tensor from a multiple of 16 bytes."""
    data = bytearray(sum(_padded_size(tensor) for tensor in tensors))
    for tensor, place in zip(tensors, unpack(data, tensors), strict=True):
        place.copy_(tensor.detach())
    return data


def unpack(data: bytearray, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Host tensors over what `pack` made of tensors like these."""
    tensors, offset = [], 0
    for model in like:
        count = model.numel()
        flat = (
            torch.frombuffer(data, dtype=model.dtype, count=count, offset=offset)
            if count
            else torch.empty(0, dtype=model.dtype)
        )
        tensors.append(flat.view(model.shape))
        offset += _padded_size(model)
    return tensors


def in_groups(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The tensors, cut and grouped so that no packed copy is large."""
    group: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        pieces = -(-tensor.nbytes // _GROUP_BYTES)
        for piece in tensor.detach().chunk(pieces) if pieces > 1 else [tensor.detach()]:
            if group and size + piece.nbytes > _GROUP_BYTES:
                yield group
                group, size = [], 0
            group.append(piece)
            size += piece.nbytes
    yield group


def _padded_size(tensor: torch.Tensor) -> int:
    return -(-tensor.numel() * tensor.element_size() // 16) * 16
