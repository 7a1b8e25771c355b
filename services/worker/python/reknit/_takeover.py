"""Replacements for the functions of torch.distributed that would not survive a fault.

They are installed when the backend "reknit" is first created. Each calls PyTorch's function for a
process group of another backend.
"""

import functools
import inspect
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ._backend import Finished, ProcessGroup
from ._group import Group, overwrite
from ._patching import TorchDistributedDataParallel, replace_everywhere
from ._registration import NAME
from ._worker import Error

_Call = dict[str, Any]
_Function = Callable[..., Any]


def _root_of(call: _Call, name: str) -> int:
    return int(call.get(name) or call.get(f"group_{name}") or 0)


def _set_list(
    places: list[torch.Tensor], gathered: list[list[torch.Tensor]], given: torch.Tensor
) -> None:
    """Gives the list one tensor for each live rank. The rest may be parts of one, so are zeroed."""
    unused = [place for place in places[len(gathered) :] if place.data_ptr() != given.data_ptr()]
    overwrite(unused, [torch.zeros_like(place) for place in unused])
    del places[len(gathered) :]
    places += [torch.empty_like(places[0]) for _ in gathered[len(places) :]]
    pairs = zip(places, gathered, strict=True)
    overwrite(places, [value.reshape(place.shape) for place, [value] in pairs])


def _finished(call: _Call, tensors: list[torch.Tensor]) -> dist.Work | None:
    return Finished([tensors]) if call.get("async_op") else None


def _all_gather(ours: Group, call: _Call) -> dist.Work | None:
    places = call["tensor_list"]
    if not isinstance(places, list) or not places:
        raise TypeError("all_gather needs a list of tensors to fill")
    _set_list(places, ours.gather("all_gather", [call["tensor"]]), call["tensor"])
    return _finished(call, places)


def _gather(ours: Group, call: _Call) -> dist.Work | None:
    """A rank that has become the root may not know it, and gives no list."""
    root, places = _root_of(call, "dst"), call.get("gather_list") or []
    if bool(places) != ours.is_rank(root) and not ours.has_changed:
        raise ValueError("gather needs a gather_list on the destination rank, and only there")
    gathered = ours.gather(f"gather to rank {root}", [call["tensor"]])
    if places:
        _set_list(places, gathered, call["tensor"])
    return _finished(call, places)


def _all_gather_object(ours: Group, call: _Call) -> None:
    minutes = ours.meet("all_gather_object", pickle.dumps(call["obj"]))
    call["object_list"][:] = map(pickle.loads, minutes.data)


def _gather_object(ours: Group, call: _Call) -> None:
    root = _root_of(call, "dst")
    minutes = ours.meet(f"gather_object to rank {root}", pickle.dumps(call["obj"]))
    if call.get("object_gather_list"):
        call["object_gather_list"][:] = map(pickle.loads, minutes.data)


def _broadcast_object_list(ours: Group, call: _Call) -> None:
    root, objects = _root_of(call, "src"), call["object_list"]
    purpose = f"broadcast_object_list from rank {root}"
    own = functools.cache(lambda: pickle.dumps(list(objects)))
    data = ours.hear_from(purpose, root, own)
    # The speaker keeps the very objects that it gave.
    if data and not (own.cache_info().currsize and data == own()):
        objects[:] = pickle.loads(data)


def _scatter_object_list(ours: Group, call: _Call) -> None:
    root, rank, places = _root_of(call, "src"), ours.rank, call["scatter_object_output_list"]
    if not isinstance(places, list) or not places:
        raise ValueError(
            "Expected argument scatter_object_output_list to be a list of size at least 1."
        )
    purpose, given = f"scatter_object_list from rank {root}", call.get("scatter_object_input_list")
    data = ours.hear_from(purpose, root, lambda: pickle.dumps(given or []))
    objects = pickle.loads(data) if data else []
    if rank >= len(objects):
        raise Error(f"{purpose}: that rank has gone, or gave nothing for rank {rank}")
    places[0] = objects[rank]


def _monitored_barrier(ours: Group, _call: _Call) -> None:
    ours.barrier()


# ---- Installation


def _get_own_group(call: _Call, name: str = "group") -> ProcessGroup | None:
    process_group = call.get(name) or dist.group.WORLD
    return process_group if isinstance(process_group, ProcessGroup) else None


def _wrap_function(original: _Function, handle_call: _Function) -> _Function:
    """`handle_call(call, original)` gets the arguments by name."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return handle_call(signature.bind(*args, **kwargs).arguments, original)

    return function


def _run_collective(collective: _Function, call: _Call, original: _Function) -> Any:
    process_group = _get_own_group(call)
    if not process_group:
        return original(**call)
    if process_group.native_reason:
        is_barrier = collective is _monitored_barrier  # which PyTorch allows only for "gloo"
        return dist.barrier(process_group) if is_barrier else original(**call)
    tensor = call.get("tensor")
    if tensor is not None and process_group.is_large(
        tensor.numel() * tensor.element_size() * process_group.size()
    ):
        return original(**call)
    return collective(process_group.members, call)


def _create_subgroup(call: _Call, original: _Function) -> Any:
    """Scripts ask for a Gloo group beside NCCL's. It would have no store, and die with a rank."""
    return original(**call | ({"backend": NAME} if _get_own_group({}) else {}))


def _check_pytorch_wrapper(constructor: _Function) -> _Function:
    """Handles the construction of PyTorch's own wrapper on a process group of this backend."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def initialize(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs).arguments
        process_group = _get_own_group(call, "process_group")
        # reknit's wrapper calls this constructor too, and has `_sync` by then.
        if process_group and "_sync" not in vars(call["self"]):
            if not process_group.native.is_available:
                raise Error(
                    "PyTorch's DistributedDataParallel would not survive a fault: "
                    "use reknit.DistributedDataParallel"
                )
            process_group.use_native_backend("PyTorch's DistributedDataParallel")
        constructor(*args, **kwargs)

    return initialize


@functools.cache
def install() -> None:
    handlers: dict[_Function, _Function] = {dist.new_group: _create_subgroup}
    for original, collective in (
        (dist.all_gather, _all_gather),
        (dist.all_gather_object, _all_gather_object),
        (dist.broadcast_object_list, _broadcast_object_list),
        (dist.gather, _gather),
        (dist.gather_object, _gather_object),
        (dist.monitored_barrier, _monitored_barrier),
        (dist.scatter_object_list, _scatter_object_list),
    ):
        handlers[original] = functools.partial(_run_collective, collective)
    replace_everywhere({f: _wrap_function(f, handler) for f, handler in handlers.items()})
    constructor = _check_pytorch_wrapper(TorchDistributedDataParallel.__init__)
    TorchDistributedDataParallel.__init__ = constructor  # type: ignore[method-assign]
