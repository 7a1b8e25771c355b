"""Plain values and tensors as JSON and a list of named tensors. Nothing is ever unpickled."""

import collections
import json
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _tensors
from ._worker import Error

_SCALARS = frozenset((type(None), bool, int, float, str))
_SEQUENCES: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "size": torch.Size,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, set, dict)}
_MAX_DEPTH = 64


class Encoder:
    """Makes a tree that JSON can hold and later changes cannot reach. Tensors are only listed."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        # Code is not state, so each worker keeps its own.
        self.functions: dict[str, object] = {}
        self._paths_by_id: dict[int, str] | None = None

    def deduplicate_tensors(self) -> None:
        """From now on, a tensor that is already listed is referred to by its existing path."""
        self._paths_by_id = {id(tensor): path for path, tensor in self.tensors.items()}

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if depth > _MAX_DEPTH:
            raise Error(f"{path[:200]} contains itself, or is nested more than {_MAX_DEPTH} deep")
        if kind is list:
            return self._encode_items(value, path, depth)
        tag = _TAGS.get(kind)
        if tag in _MAPPINGS:
            return {tag: self._encode_pairs(value, path, depth)}
        if tag:
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return {tag: self._encode_items(items, path, depth)}
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, path)
        return self._encode_other(value, path, depth)

    def _encode_pairs(self, mapping: Any, path: str, depth: int) -> list[Any]:
        return [
            [key, item]
            if type(key) is str and type(item) in _SCALARS
            else [self.encode(key, path, depth + 1), self.encode(item, f"{path}/{key}", depth + 1)]
            for key, item in mapping.items()
        ]

    def _encode_items(self, items: Any, path: str, depth: int) -> list[Any]:
        return [
            item if type(item) in _SCALARS else self.encode(item, f"{path}/{index}", depth + 1)
            for index, item in enumerate(items)
        ]

    def _encode_tensor(self, tensor: torch.Tensor, path: str) -> dict[str, Any]:
        if tensor.is_sparse:
            whole = tensor.coalesce()
            parts = [whole.indices(), whole.values(), whole.shape]
            return {"sparse": self._encode_items(parts, path, 0)}
        if not _tensors.is_plain(tensor):
            raise Error(f"{path} is not a plain tensor, and cannot be saved")
        while path in self.tensors:
            path += "'"
        if self._paths_by_id is not None:
            path = self._paths_by_id.setdefault(id(tensor), path)
        self.tensors[path] = tensor
        # Fused optimisers are silently wrong with other strides than their parameter's.
        strides = (
            None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        )
        return {"tensor": [path, str(tensor.dtype), tensor.device.type, strides]}

    def _encode_other(self, value: Any, path: str, depth: int) -> dict[str, Any]:
        numpy = sys.modules.get("numpy")
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, collections.defaultdict):
            parts = [value.default_factory, dict(value)]
            return {"defaultdict": [self.encode(part, path, depth + 1) for part in parts]}
        if isinstance(value, type) and value in _FACTORIES.values():
            return {"type": value.__name__}
        if isinstance(value, collections.deque):
            return {"deque": [self._encode_items(value, path, depth), value.maxlen]}
        if (
            numpy
            and isinstance(value, numpy.ndarray | numpy.generic)
            and value.dtype.kind in "biufc"
        ):
            tag = "array" if isinstance(value, numpy.ndarray) else "number"
            return {tag: self._encode_tensor(torch.from_numpy(numpy.array(value, order="C")), path)}
        if callable(value) and not isinstance(value, torch.nn.Module):
            self.functions[path] = value
            return {"function": path}
        raise Error(
            f"{path} is a {type(value).__name__}, which only pickle could save. "
            "Keep numbers, text, tensors, arrays, and lists, tuples, sets and dicts of them"
        )


class Decoder:
    """The inverse. Tensors are copied, since what it is given is borrowed."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        functions: Mapping[str, object],
        device: torch.device,
    ) -> None:
        self._tensors, self._functions, self._device = tensors, functions, device
        self._copies: dict[str, torch.Tensor] = {}  # by path, so that aliases stay aliases

    def decode(self, tree: Any) -> Any:
        if type(tree) is list:
            return [self.decode(item) for item in tree]
        if type(tree) is not dict:
            return tree
        ((tag, content),) = tree.items()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self.decode(content)))
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.decode(content))
        if tag == "tensor":
            if content[0] not in self._copies:
                self._copies[content[0]] = self._decode_tensor(*content)
            return self._copies[content[0]]
        if tag == "function":
            if content not in self._functions:
                raise Error(f"{content} is a function, which cannot pass from worker to worker")
            return self._functions[content]
        makers: dict[str, Callable[[Any], Any]] = {
            "sparse": lambda parts: torch.sparse_coo_tensor(
                *parts, check_invariants=True
            ).coalesce(),
            "bytes": bytes.fromhex,
            "dtype": _dtype_named,
            "type": _FACTORIES.__getitem__,
            "defaultdict": lambda parts: collections.defaultdict(*parts),
            "deque": lambda parts: collections.deque(*parts),
            "array": lambda tensor: tensor.numpy(),
            "number": lambda tensor: tensor.numpy()[()],
        }
        return makers[tag](self.decode(content))

    def _decode_tensor(self, name: str, dtype: str, device: str, strides: Any) -> torch.Tensor:
        stored = _tensors.as_dtype(self._tensors[name], _dtype_named(dtype))
        where = self._device if device == self._device.type else torch.device(device)
        layout = strides or stored.stride()
        copy = torch.empty_strided(stored.shape, layout, dtype=stored.dtype, device=where)
        return copy.copy_(stored)


def refill(old: Any, new: Any, taken: set[int]) -> Any:
    """Returns `new`, in the containers of `old` where it can: the script may hold on to those."""
    # Two keys may begin with one object, and part later.
    if type(old) is not type(new) or id(old) in taken:
        return new
    taken.add(id(old))
    if isinstance(old, dict):
        items = {key: refill(old.get(key), value, taken) for key, value in new.items()}
        old.clear()
        for key, value in items.items():
            old[key] = value
    elif isinstance(old, list | collections.deque):
        old.clear()
        old.extend(new)
    elif isinstance(old, set):
        old.clear()
        old.update(new)
    else:
        return new
    return old


def _dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."))
    assert isinstance(dtype, torch.dtype)
    return dtype


def to_json(tree: Any) -> bytes:
    return json.dumps(tree, separators=(",", ":")).encode()


def dumps(value: Any, what: str) -> bytearray:
    """One block of bytes, for a meeting."""
    encoder = Encoder()
    tree = encoder.encode(value, what)
    stored = [_tensors.storable(tensor.detach()) for tensor in encoder.tensors.values()]
    table = [[n, str(t.dtype), t.shape] for n, t in zip(encoder.tensors, stored, strict=True)]
    header = to_json([tree, table])
    return _tensors.pack(stored) + header + struct.pack("<Q", len(header))


def loads(data: bytearray, device: torch.device) -> Any:
    (size,) = struct.unpack("<Q", data[-8:])
    tree, table = json.loads(data[-8 - size : -8])
    like = [
        torch.empty(shape, dtype=_dtype_named(dtype), device="meta") for _, dtype, shape in table
    ]
    tensors = dict(zip((row[0] for row in table), _tensors.unpack(data, like), strict=True))
    return Decoder(tensors, {}, device).decode(tree)
