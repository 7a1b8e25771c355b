"""The modules' parameters and buffers: declared once, and from then on kept where they were."""

import ctypes
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, is_
from typing import Any, TypeVar

import torch
from torch import nn

from . import _bits, _compute, _tensors
from . import _native as native
from ._native import lib
from ._quantization import resize_weight_observers
from ._torch_internals import (
    TENSOR_DICT_ATTRIBUTES,
    get_buffer_dict,
    get_parameter_dict,
    get_submodule_dict,
    get_version,
    strip_compile_prefix,
)
from ._worker import Error, Worker

_IGNORED = "_reknit_ignored"
# What runs for every tensor in every share stays out of the interpreter.
_TRAINING, _REQUIRES_GRAD, _SHAPE = map(attrgetter, ("training", "requires_grad", "shape"))
_T = TypeVar("_T", torch.Tensor, nn.Module)


def ignore(target: _T) -> _T:
    """Leaves a parameter, a buffer or all of a module's to each worker, and returns it.

    What is ignored is not reduced, copied, compared or saved, so it is outside the promise.
    """
    if isinstance(target, torch.Tensor) and target.grad_fn is not None:
        raise Error("reknit.ignore was given a computed tensor; give it the parameter behind that")
    for part in target.modules() if isinstance(target, nn.Module) else [target]:
        setattr(part, _IGNORED, True)
    return target


def is_ignored_object(target: torch.Tensor | nn.Module) -> bool:
    return _IGNORED in vars(target)


@dataclass
class Place:
    """A module's entry for a parameter or a buffer."""

    name: str
    home: dict[str, Any]
    key: str
    is_buffer: bool
    is_ignored: bool

    def get(self) -> Any:
        return self.home.get(self.key)


@dataclass(eq=False)
class Binding:
    tensor: torch.Tensor
    places: list[Place] = field(default_factory=list)
    id: int = -1
    kind: int = native.STATE
    # What the library reads and writes. It keeps that memory alive whatever the script does.
    memory: torch.Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def name(self) -> str:
        return self.places[0].name

    def fits(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and (tensor.shape, tensor.dtype, tensor.device) == (
            self.memory.shape,
            self.memory.dtype,
            self.memory.device,
        )


def walk(roots: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Every module under every name, which ends in its separator. Compiling changes no name."""
    for prefix, root in roots.items():
        for path, module in root.named_modules(remove_duplicate=False):
            yield prefix + strip_compile_prefix(path and path + "."), module


def kept_modules(roots: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Those that are not ignored, each under its first name."""
    seen = set()
    for prefix, module in walk(roots):
        if id(module) not in seen and _IGNORED not in vars(module):
            seen.add(id(module))
            yield prefix, module


def find_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its own parameters and buffers that are not ignored. It may be only half built."""
    parts = vars(module)
    for home in () if _IGNORED in parts else TENSOR_DICT_ATTRIBUTES:
        for key, tensor in parts.get(home, {}).items():
            if tensor is not None and _IGNORED not in vars(tensor):
                yield key, tensor


def find_bindings(roots: Mapping[str, nn.Module]) -> list[Binding]:
    """Each tensor once, in the order of its first name."""
    found: dict[int, Binding] = {}
    for path, module in walk(roots):
        if isinstance(module, nn.SyncBatchNorm):
            raise Error(
                f"{path.rstrip('./') or 'the model'} is a SyncBatchNorm, whose result depends on "
                "the workers. Use BatchNorm; the buffer policy `batch_norm` pools its statistics"
            )
        buffers = get_buffer_dict(module)
        for home in (get_parameter_dict(module), buffers):
            for key, tensor in home.items():
                if tensor is not None:
                    is_ignored = _IGNORED in vars(module) or _IGNORED in vars(tensor)
                    place = Place(path + key, home, key, home is buffers, is_ignored)
                    found.setdefault(id(tensor), Binding(tensor)).places.append(place)
    return list(found.values())


def is_ignored(binding: Binding) -> bool:
    return any(place.is_ignored for place in binding.places)


def check_plain(binding: Binding) -> None:
    if not _tensors.is_plain(binding.tensor):
        raise Error(
            f"{binding.name} is lazy, sparse, quantised, sharded or on the meta device. Make it "
            "a plain tensor first, or leave it to each worker with reknit.ignore"
        )


def create_alias_error(binding: Binding, other: Binding) -> Error:
    return Error(
        f"{binding.name} and {other.name} are two parameters over the same memory; "
        "tie them by assigning the parameter itself"
    )


def _create_resize_error(binding: Binding) -> Error:
    return Error(
        f"{binding.name} was declared with shape {list(binding.memory.shape)}, and has been "
        "resized since training began. If the first forward sets its shape, run one forward "
        "before training begins. If it is only a cache, call reknit.ignore on its module"
    )


class Replica:
    """With `shadows_buffers`, the library gets copies, and the buffers themselves stay free."""

    def __init__(
        self,
        me: Worker,
        roots: Mapping[str, nn.Module],
        optimised: Iterable[torch.Tensor] = (),
        shadows_buffers: bool = False,
    ) -> None:
        self._me, self._roots, self._shadows_buffers = me, roots, shadows_buffers
        resize_weight_observers(module for _, module in kept_modules(roots))
        self._bindings = find_bindings(roots)
        self.modules = list({id(module): module for _, module in walk(roots)}.values())
        self.names = {id(binding.tensor): binding.name for binding in self._bindings}
        self.tensors_by_name = {binding.name: binding.tensor for binding in self._bindings}
        optimised_ids = set(map(id, optimised))
        for binding in self._bindings:
            if binding.places[0].is_buffer:
                binding.kind = native.BUFFER
            elif binding.tensor.requires_grad or id(binding.tensor) in optimised_ids:
                binding.kind = native.PARAM

        trained = [b for b in self._bindings if b.kind == native.PARAM and not is_ignored(b)]
        if not trained:
            raise Error("the model has no parameter to train")
        self.device = trained[0].tensor.device
        _compute.settle_device(me, self.device)
        # Such as an average that is kept in host memory beside a model on a GPU.
        self.elsewhere: list[Binding] = []
        owners: dict[int, Binding] = {}
        for binding in self._bindings:
            self._declare(binding, id(binding.tensor) in optimised_ids)
            other = owners.setdefault(binding.id, binding)
            if other is not binding and binding.kind == native.PARAM and binding.id >= 0:
                raise create_alias_error(binding, other)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # reknit_start reads on a stream of its own

    def _declare(self, binding: Binding, is_optimised: bool) -> None:
        tensor, handle = binding.tensor, self._me.handle
        if not is_ignored(binding):
            check_plain(binding)
            if 0 in tensor.stride() and tensor.numel() > 1 and not tensor.is_contiguous():
                tensor.data = tensor.detach().clone()  # an expanded one cannot be written to
            binding.memory = tensor.detach()
            if tensor.device != self.device:
                if is_optimised or (self._shadows_buffers and binding.kind == native.PARAM):
                    raise Error(f"{binding.name} is on {tensor.device}, not on {self.device}")
                self.elsewhere.append(binding)
                binding.kind = native.STATE
                return
            if binding.kind == native.BUFFER and self._shadows_buffers:
                binding.memory = binding.memory.clone()
        if not binding.memory.numel():
            binding.kind = native.STATE
        given, number = _tensors.describe(binding.name, binding.memory), ctypes.c_int()
        # The library ties names by address, which an empty tensor does not have.
        for place in binding.places if binding.memory.numel() else binding.places[:1]:
            name = place.name.encode()
            self._me.check(lib.reknit_declare(handle, name, binding.kind, given, number))
        binding.id = number.value
        if is_ignored(binding):
            self._me.check(lib.reknit_ignore(handle, binding.id))

    def sort(self) -> None:
        """After the start, when the job file has had its say in what is ignored."""
        for binding in self._bindings:
            if lib.reknit_ignored(self._me.handle, binding.id):
                binding.places[0].is_ignored = True
        kept = [binding for binding in self._bindings if not is_ignored(binding)]
        self.ignored = {id(binding.tensor) for binding in self._bindings if is_ignored(binding)}
        self.trained = [binding for binding in kept if binding.kind == native.PARAM]
        self.frozen = [binding for binding in kept if binding.kind == native.STATE]
        self.buffers = [binding for binding in kept if binding.kind == native.BUFFER]
        self._pinned = self.trained + self.frozen + ([] if self._shadows_buffers else self.buffers)
        self._tensors = [binding.tensor for binding in self._pinned]
        self._addresses = [binding.memory.data_ptr() for binding in self._pinned]
        # `resize_` may keep a tensor's address, or move the declared memory along with it.
        self._resizable = [b for b in self._pinned if b.places[0].is_buffer]
        self._resizable_tensors = [binding.tensor for binding in self._resizable]
        self._shapes = list(map(_SHAPE, self._resizable_tensors))
        self._parameters = [b.tensor for b in kept if not b.places[0].is_buffer]
        self._buffers = [binding.tensor for binding in self.buffers]
        homes: list[dict[str, Any]] = [
            home
            for module in self.modules
            if _IGNORED not in vars(module)
            for home in (
                get_submodule_dict(module),
                get_parameter_dict(module),
                get_buffer_dict(module),
            )
            if not (self._shadows_buffers and home is get_buffer_dict(module))
        ]
        # Parameters that move and keep their values, as in an RNN's flatten_parameters on a GPU.
        # That counts as a write.
        self._restless: set[str] = set()
        self._views = [home.values() for home in homes]
        self._entries = list(chain.from_iterable(self._views))

    # ---- Staying in place

    def settle(self, strictly: bool = True) -> str | None:
        """Moves whatever the script has reassigned back into the declared memory.

        Returns the name of a parameter that had moved with other values.
        """
        entries = list(chain.from_iterable(self._views))
        if len(entries) != len(self._entries) or not all(map(is_, entries, self._entries)):
            if strictly:
                self._take_back_entries()
            self._entries = list(chain.from_iterable(self._views))
        if strictly and list(map(_SHAPE, self._resizable_tensors)) != self._shapes:
            raise _create_resize_error(next(b for b in self._resizable if not b.fits(b.tensor)))
        if list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses:
            return None
        for binding, address in zip(self._pinned, self._addresses, strict=True):
            if binding.memory.data_ptr() != address:
                raise _create_resize_error(binding)
        moved = [b for b in self._pinned if b.tensor.data_ptr() != b.memory.data_ptr()]
        changed = None
        for binding in moved:
            fits, is_buffer = binding.fits(binding.tensor), binding.places[0].is_buffer
            if fits and not is_buffer and _bits.are_alike(binding.tensor, binding.memory):
                self._restless.add(binding.name)
            elif not is_buffer:
                changed = changed or binding.name
            if strictly or fits:
                self._take_back(binding, binding.tensor)
        return changed

    def _take_back(self, binding: Binding, tensor: object) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.shape != binding.memory.shape:
            raise _create_resize_error(binding)
        if not binding.fits(tensor):
            raise Error(
                f"{binding.name} has been removed, or has changed its type or device, since "
                "training began. If it is only a cache, call reknit.ignore on its module"
            )
        assert isinstance(tensor, torch.Tensor)
        binding.memory.copy_(tensor.detach().clone())  # the two may overlap
        binding.tensor.data = binding.memory

    def _take_back_entries(self) -> None:
        known = {place.name: binding for binding in self._bindings for place in binding.places}
        for found in find_bindings(self._roots):
            for place in found.places:
                binding = known.pop(place.name, None)
                is_free = place.is_buffer and self._shadows_buffers
                if is_free or is_ignored(binding or found):
                    continue
                if not binding or (found.tensor is not binding.tensor and not place.is_buffer):
                    raise Error(
                        f"{place.name} was {'replaced' if binding else 'added'} after training "
                        "began. Build the whole model first, and change values in place"
                    )
                if found.tensor is not binding.tensor:
                    self._take_back(binding, found.tensor)
                    place.home[place.key] = binding.tensor
        for binding in known.values():
            if binding in self._pinned:
                self._take_back(binding, None)

    # ---- What must not change

    def _watched(self, of_buffers: bool) -> list[torch.Tensor]:
        return self._buffers if of_buffers else self._parameters

    def named(self, of_buffers: bool = False) -> list[tuple[str, torch.Tensor]]:
        return [(self.names[id(tensor)], tensor) for tensor in self._watched(of_buffers)]

    def versions(self, of_buffers: bool = False) -> list[int]:
        return list(map(get_version, self._watched(of_buffers)))

    def first_changed(self, versions: list[int], of_buffers: bool = False) -> str | None:
        if self.versions(of_buffers) == versions:
            return None
        pairs = zip(self.named(of_buffers), versions, strict=True)
        written = (name for (name, tensor), version in pairs if get_version(tensor) != version)
        return next((name for name in written if name not in self._restless), None)

    def flags(self) -> list[bool]:
        """Every module's `training`, then every parameter's `requires_grad`."""
        return [*map(_TRAINING, self.modules), *map(_REQUIRES_GRAD, self._parameters)]

    def set_flags(self, flags: list[bool]) -> None:
        if flags == self.flags():
            return
        if len(flags) != len(self.modules) + len(self._parameters):
            raise Error("the job's state is of a model with other modules than this one")
        for module, flag in zip(self.modules, flags, strict=False):
            module.training = flag
        for parameter, flag in zip(self._parameters, flags[len(self.modules) :], strict=True):
            parameter.requires_grad_(flag)
