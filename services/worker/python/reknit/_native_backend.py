"""PyTorch's own Gloo and NCCL behind a process group of the backend "reknit"."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _store, _torch_internals
from ._group import group, overwrite
from ._worker import Error

_RANKS_CAN_CHANGE = "ranks can change, with reknit.Job or with workers.on_failure: shrink"


@dataclass(frozen=True)
class NativeSettings:
    """The same on every rank."""

    unavailable_reason: str = ""
    can_use_nccl: bool = False


@functools.cache
def get_native_settings() -> NativeSettings:
    """The first call is a collective, since later only some of the ranks may need a backend."""
    members = group()
    if not members.has_fixed_ranks:
        return NativeSettings(_RANKS_CAN_CHANGE)
    is_remote = not _store.is_loopback(_store.get_listen_address(members))
    # NCCL does not allow two ranks on one GPU.
    has_own_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    result = members.meet("the backend's settings", json.dumps([is_remote, has_own_gpu]).encode())
    are_remote, have_own_gpus = zip(*map(json.loads, result.data), strict=True)
    if any(are_remote) and members.me.setting("network.encrypt_tensors") == "true":
        return NativeSettings(
            "network.encrypt_tensors is true, and PyTorch's own backends do not encrypt"
        )
    _store.get_shared_store(members)
    return NativeSettings(can_use_nccl=all(have_own_gpus) and dist.is_nccl_available())


def _make_contiguous(value: Any, copies: list[tuple[Tensor, Tensor]]) -> Any:
    """Returns `value` with a copy for each strided tensor, and lists those in `copies`."""
    if isinstance(value, list):
        return [_make_contiguous(item, copies) for item in value]
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_contiguous():
        copies.append((value, value.detach().contiguous()))
        return copies[-1][1]
    return value


class NativeBackend:
    """Creates a backend for each device type at its first use."""

    def __init__(self, group_name: str, rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size, self._timeout = rank, size, timeout
        self._settings = get_native_settings()
        self._groups: dict[str, dist.ProcessGroup] = {}
        self._is_required = False
        if self.is_available:
            self._shared_store = _store.get_shared_store(group())
            self._prefix = self._shared_store.reserve_prefix(group_name)

    def _get_unavailable_reason(self) -> str:
        # Ranks stop being fixed when a reknit.Job starts.
        return self._settings.unavailable_reason if group().has_fixed_ranks else _RANKS_CAN_CHANGE

    @property
    def is_available(self) -> bool:
        return not self._get_unavailable_reason()

    def require(self, reason: str) -> None:
        """Declares that PyTorch's own backend is about to be used for `reason`."""
        if cause := self._get_unavailable_reason():
            raise Error(f"the reknit backend has no {reason}: {cause}")
        if not self._is_required:
            group().require_full_restart(reason)
            self._is_required = True

    def _create_group(self, device_type: str) -> dist.ProcessGroup:
        store = self._shared_store.connect(f"{self._prefix}/{device_type}", self._timeout)
        arguments = store, self._rank, self._size, self._timeout
        if device_type == "cuda" and self._settings.can_use_nccl:
            backend = _torch_internals.create_nccl_backend(*arguments)
        else:
            address = _store.get_advertised_address(group())
            backend = _torch_internals.create_lazy_gloo_backend(*arguments, address)
        return _torch_internals.wrap_backend(store, backend, device_type)

    def run(
        self, reason: str, name: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any
    ) -> dist.Work:
        """Calls the process group's method `name`. The first of `tensors` selects the device."""
        self.require(reason)
        device_type = tensors[0].device.type if tensors else "cpu"
        if device_type not in self._groups:
            self._groups[device_type] = self._create_group(device_type)
        copies: list[tuple[Tensor, Tensor]] = []
        collective = _torch_internals.get_collective(self._groups[device_type], name)
        work = collective(*_make_contiguous(list(args), copies), **kwargs)
        if copies:
            if work:
                work.wait()
            for tensor, copy in copies:
                if not torch.equal(tensor, copy):  # an input may be a read-only, expanded view
                    overwrite([tensor], [copy])
        return work

    def exchange_parts(
        self, reason: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        """An all_to_all of any sizes, which Gloo implements only for one flat tensor."""
        output_sizes, input_sizes = [t.numel() for t in outputs], [t.numel() for t in inputs]
        sent = torch.cat([tensor.detach().flatten() for tensor in inputs])
        received = sent.new_empty(sum(output_sizes))
        arguments = received, sent, output_sizes, input_sizes
        self.run(reason, "all_to_all_single", [sent], *arguments).wait()
        parts = zip(torch.split(received, output_sizes), outputs, strict=True)
        overwrite(outputs, [part.view(output.shape) for part, output in parts])

    def shut_down(self) -> None:
        while self._groups:
            self._groups.popitem()[1].shutdown()
