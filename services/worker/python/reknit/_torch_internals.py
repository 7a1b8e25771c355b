"""Every private PyTorch name that reknit uses, and the PyTorch versions that it is tested with.

Accessors that run for each tensor in each step are C callables, so that they add no Python frame.
"""

import contextlib
import functools
import importlib
import multiprocessing.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import HashStore, PrefixStore, Reducer, Store, TCPStore

# torch.distributed exports these, but its type annotations do not say so.
__all__ = ["HashStore", "PrefixStore", "Reducer", "Store", "TCPStore"]

OLDEST_VERSION, NEWEST_VERSION = (2, 11), (2, 16)


def check_version(version: str) -> None:
    """Raises ImportError unless `version` is in the tested range. The patch number is ignored."""
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not OLDEST_VERSION <= numbers <= NEWEST_VERSION:
        oldest, newest = ("{}.{}".format(*bound) for bound in (OLDEST_VERSION, NEWEST_VERSION))
        raise ImportError(
            f"reknit supports PyTorch {oldest} to {newest}, and PyTorch {version} is installed. "
            f"Install a supported version: pip install 'torch=={newest}.*'"
        )


check_version(torch.__version__)

# ---- Tensors and storages

get_version: Callable[[Tensor], int] = attrgetter("_version")
get_use_count: Callable[[Tensor], int] = Tensor._use_count  # type: ignore[attr-defined]
make_subclass: Callable[[type[Tensor], Tensor], Tensor] = Tensor._make_subclass
copy_tensors = torch._foreach_copy_
disabled_torch_function: Any = torch._C._disabled_torch_function_impl

get_storage_handle: Callable[[Any], int] = attrgetter("_cdata")
get_storage_use_count: Callable[[int], int] = torch._C._storage_Use_Count
CAN_SWAP_STORAGE_DATA = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # not in PyTorch 2.11


def swap_storage_data(first: Any, second: Any) -> None:
    first._swap_data_ptr_(second)


# ---- Modules and optimisers

get_parameter_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
get_buffer_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
get_submodule_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
TENSOR_DICT_ATTRIBUTES = ("_parameters", "_buffers")
EXTRA_STATE_KEY = "_extra_state"
INNER_SCHEDULERS_KEY = "_schedulers"


def strip_compile_prefix(name: str) -> str:
    """Returns the name that a module's tensor had before torch.compile wrapped the module."""
    return name.replace("_orig_mod.", "")


def has_scaled_loss(scaler: Any) -> bool:
    """Whether `scale` has been called on this GradScaler."""
    return getattr(scaler, "_scale", None) is not None


def has_optimizer_in_backward(parameter: Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


# ---- Autograd and the compiler

get_current_autograd_node: Callable[[], Any] = torch._C._current_autograd_node
queue_backward_callback: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)


def intercept_autograd_engine(
    intercept: Callable[[Callable[[], Any], bool, bool], Any],
) -> Callable[[], None]:
    """Routes backward and grad through `intercept(run_engine, create_graph, accumulates)`.

    Returns the function that undoes this.
    """
    namespace = vars(torch.autograd)
    original = namespace["_engine_run_backward"]

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        run_engine = functools.partial(original, *args, **kwargs)
        return intercept(run_engine, bool(args[3]), kwargs["accumulate_grad"])

    namespace["_engine_run_backward"] = run_backward
    return functools.partial(namespace.__setitem__, "_engine_run_backward", original)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_compiled_autograd() -> bool:
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(compiler and compiler.in_compiled_autograd_region)


def get_dynamo_config() -> Any:
    """None if the compiler has not been imported."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo and dynamo.config


# ---- DataLoader

DataLoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
count_yielded_batches: Callable[[Any], int] = attrgetter("_num_yielded")
get_iterated_dataset: Callable[[Any], object] = attrgetter("_dataset")


def has_started_workers(persistent_loader: Any) -> bool:
    return getattr(persistent_loader, "_iterator", None) is not None


def is_partly_consumed(iterator: Any) -> bool:
    try:
        return bool(0 < iterator._num_yielded < len(iterator))
    except TypeError:  # a stream has no length
        return True


def add_loader_process_initializer(initialize: Callable[[], None]) -> None:
    """Calls `initialize` in every forked DataLoader process, before its first sample."""
    worker_loop = torch.utils.data._utils.worker._worker_loop

    def initialize_if_loader(_key: object) -> None:
        if getattr(multiprocessing.current_process(), "_target", None) is worker_loop:
            initialize()

    multiprocessing.util.register_after_fork(worker_loop, initialize_if_loader)


# ---- Process groups

_c10d: Any = dist.distributed_c10d
_native_c10d: Any = torch._C._distributed_c10d
# The attribute `dist.rendezvous` is the function, not the module.
rendezvous_handlers: dict[str, Callable[..., Any]] = importlib.import_module(
    "torch.distributed.rendezvous"
)._rendezvous_handlers


def get_backend_being_initialized() -> str | None:
    """Returns the `backend` of the init_process_group call on this thread's stack, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "init_process_group" and frame.f_globals is vars(_c10d):
            return str(frame.f_locals["backend"])
    return None


def update_group_ranks(process_group: dist.ProcessGroup, group_ranks: dict[int, int]) -> None:
    """Replaces PyTorch's map from global ranks to group ranks, unless the group is destroyed."""
    if process_group in _c10d._world.pg_group_ranks:
        _c10d._world.pg_group_ranks[process_group] = group_ranks


def create_lazy_gloo_backend(
    store: Store, rank: int, size: int, timeout: Any, hostname: str
) -> Any:
    """Returns without waiting for other ranks: each pair connects at its first operation."""
    gloo = _native_c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=hostname, lazy_init=True)]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def create_nccl_backend(store: Store, rank: int, size: int, timeout: Any) -> Any:
    options = _native_c10d.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return _native_c10d.ProcessGroupNCCL(store, rank, size, options)


def wrap_backend(store: Store, backend: Any, device_type: str) -> dist.ProcessGroup:
    """Returns a process group, unknown to torch.distributed, that runs every call on `backend`."""
    process_group = dist.ProcessGroup(store, backend.rank(), backend.size())
    backend_type = getattr(dist.ProcessGroup.BackendType, backend.name().upper())
    process_group._register_backend(torch.device(device_type), backend_type, backend)
    process_group._set_default_backend(backend_type)
    return process_group


class PythonProcessGroup(dist.ProcessGroup):
    """What torch.distributed expects of a process group that has no C++ backend."""

    supports_splitting = False

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name = self._description = ""
        # PyTorch's health check, where it has one, requires a backend behind each group.
        if hasattr(_native_c10d, "HealthCheckHook"):
            backend = _native_c10d.Backend(rank, size)
            self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, backend)
            self._set_default_backend(self.BackendType.CUSTOM)

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return []  # which disables PyTorch's flight recorder for this group

    def __init_subclass__(cls) -> None:
        for name, old_name in _OLD_COLLECTIVE_NAMES.items():
            setattr(cls, old_name, getattr(cls, name))


# Earlier releases of PyTorch call these methods of a process group by other names.
_OLD_COLLECTIVE_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


def get_collective(process_group: dist.ProcessGroup, name: str) -> Callable[..., dist.Work]:
    """Returns the method `name` of `process_group`, under whichever name this release has."""
    if not hasattr(process_group, name):
        name = _OLD_COLLECTIVE_NAMES[name]
    return getattr(process_group, name)  # type: ignore[no-any-return]


# ---- DistributedDataParallel

_ddp: Any = nn.parallel.distributed
_IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"
BUFFER_HOOK_AFTER_FORWARD = _ddp._BufferCommHookLocation.POST_FORWARD
get_join_config: Callable[[Any], Any] = attrgetter("_join_config")
uses_python_reducer: Callable[[Any], bool] = attrgetter("_use_python_reducer")
move_inputs: Callable[..., Any] = _ddp._to_kwargs

# The private methods that reknit implements while it reduces a model's gradients, each with the
# name of that implementation.
DDP_METHODS = {
    "_ddp_init_helper": "skip_reducer_creation",
    "_get_ddp_logging_data": "get_logging_data",
    "_register_accum_grad_hook": "skip_reducer_creation",
    "_register_buffer_comm_hook": "register_buffer_hook",
    "_register_builtin_comm_hook": "register_builtin_comm_hook",
    "_set_static_graph": "set_static_graph",
    "_update_process_group": "update_process_group",
}
# The private methods that need PyTorch's reducer, each with the reason.
DDP_UNSUPPORTED_METHODS = {
    "_pre_forward": "_pre_forward",
    "_register_fused_optim": "_register_fused_optim: it would update before the step is committed",
    "_set_ddp_runtime_logging_sample_rate": "_set_ddp_runtime_logging_sample_rate: it keeps no "
    "timers",
}


class ReducerMethods:
    """Private methods of PyTorch's reducer that frameworks call, and that reknit does not need."""

    def _rebuild_buckets(self) -> bool:
        return False

    def _delay_all_reduce(self) -> None:
        """Under static_graph PyTorch defers the first reduction to this call. reknit does not."""


@contextlib.contextmanager
def extend_ignore_list(module: nn.Module, names: list[str]) -> Iterator[None]:
    """Adds `names` to the ignore list that DistributedDataParallel's constructor reads."""
    attributes = vars(module)
    previous = {_IGNORE_LIST: attributes[_IGNORE_LIST]} if _IGNORE_LIST in attributes else {}
    if names:
        # The reducer spells a parameter of the root module with a leading dot.
        root_names = [f".{name}" for name in names if "." not in name]
        attributes[_IGNORE_LIST] = [*getattr(module, _IGNORE_LIST, ()), *names, *root_names]
    try:
        yield
    finally:
        attributes.pop(_IGNORE_LIST, None)
        attributes.update(previous)


def mark_static_graph(wrapper: Any) -> None:
    """Sets the attributes that `_set_static_graph` sets, without calling the reducer."""
    wrapper.static_graph, wrapper._static_graph_delay_allreduce_enqueued = True, False


def create_reducer(wrapper: Any) -> None:
    """Does what DistributedDataParallel's constructor left out. It calls no collective."""
    is_static, wrapper.static_graph = wrapper.static_graph, False
    parameters, expects_sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, expects_sparse, names, is_static)
    if is_static:
        wrapper._set_static_graph()


def register_buffer_hook(wrapper: Any, *arguments: Any) -> None:
    wrapper._register_buffer_comm_hook(*arguments)
