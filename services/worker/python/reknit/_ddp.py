"""reknit.DistributedDataParallel: PyTorch's wrapper, with the job's reducer in place of its own.

With fixed ranks, a model that needs what the job's reducer lacks gets PyTorch's reducer back.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Joinable, JoinHook

from . import _backend, _compute, _replica, _torch_internals, _uneven
from ._engine import engine
from ._group import group
from ._patching import TorchDistributedDataParallel
from ._registration import NAME
from ._synchroniser import Synchroniser
from ._worker import Error, warn

_MIB = 1 << 20
_SIGNATURE = inspect.signature(TorchDistributedDataParallel.__init__)
# The constructor's parameters that reknit implements or does not need. Any other must have its
# default value, which covers those that a later PyTorch adds.
_SUPPORTED_PARAMETERS = {
    *("self", "module", "device_ids", "output_device", "dim", "process_group", "init_sync"),
    *("broadcast_buffers", "forward_sync_buffers", "bucket_cap_mb", "bucket_cap_mb_list"),
    *("find_unused_parameters", "check_reduction", "gradient_as_bucket_view", "static_graph"),
    *("skip_all_reduce_unused_params", "batched_grad_copy", "lazy_bucket_allocation"),
}


@dataclass
class _LaunchState:
    """Set by `_launch_patches`."""

    is_launched: bool = False
    # The default process group is PyTorch's own, and its ranks are the job's.
    has_job_ranks: bool = False


launch_state = _LaunchState()


class _UnsupportedError(Error):
    """The job's reducer lacks `feature`. The text after a colon in it appears only in the error."""

    def __init__(self, feature: str, message: str = "") -> None:
        super().__init__(message or f"reknit.DistributedDataParallel does not honour {feature}")
        self.feature = feature.partition(": ")[0]


def _check_group(process_group: Any) -> dist.ProcessGroup:
    """Returns `process_group` or the default one, if its ranks are exactly the job's."""
    chosen = process_group or dist.group.WORLD
    if isinstance(chosen, _backend.ProcessGroup):
        if chosen.is_everybody:
            return chosen
    elif (
        launch_state.has_job_ranks
        and isinstance(chosen, dist.ProcessGroup)
        and dist.get_process_group_ranks(chosen) == list(range(group().size))
    ):
        return chosen
    raise _UnsupportedError(
        "a process group whose ranks are not the job's",
        'reknit.DistributedDataParallel needs the group of init_process_group("reknit")',
    )


def _is_native(process_group: object) -> bool:
    """Whether this is a process group of PyTorch's own under `reknit launch`."""
    is_reknit = any(isinstance(g, _backend.ProcessGroup) for g in (process_group, dist.group.WORLD))
    return launch_state.is_launched and not is_reknit


def _can_fall_back(process_group: Any) -> bool:
    chosen = process_group or dist.group.WORLD
    if isinstance(chosen, _backend.ProcessGroup):
        return chosen.native.is_available
    return _is_native(chosen)


def _prepare_fallback(module: nn.Module, process_group: Any, error: _UnsupportedError) -> None:
    """Raises `error` unless `module` may use PyTorch's reducer on `process_group`."""
    if not _can_fall_back(process_group):
        raise error
    chosen = process_group or dist.group.WORLD
    if isinstance(chosen, _backend.ProcessGroup) or launch_state.has_job_ranks:
        engine().add_native_model(error.feature)
    if isinstance(chosen, _backend.ProcessGroup):
        chosen.use_native_backend("PyTorch's reducer")
    if dist.is_initialized() and dist.get_rank() == 0:
        name = type(module).__name__
        warn(f"{name} uses PyTorch's reducer, since reknit's does not support {error.feature}")


def _check_arguments(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _SUPPORTED_PARAMETERS and value is not _SIGNATURE.parameters[name].default:
            raise _UnsupportedError(name)
    _check_group(arguments.get("process_group"))
    parameters = list(arguments["module"].parameters())
    if any(map(_torch_internals.has_optimizer_in_backward, parameters)):
        raise _UnsupportedError(
            "_apply_optimizer_in_backward: it would update before the step is committed"
        )


def _are_devices_supported(sync: Synchroniser) -> bool:
    """The ranks decide together, since one GPU for all of them is the own GPU of one."""
    devices = {parameter.device for parameter in sync.parameters}
    is_supported = devices in ({torch.device("cpu")}, {_compute.device()})
    return all(map(int, sync.members.meet("the devices of a model", b"%d" % is_supported).data))


def _list_ignored_names(module: nn.Module) -> list[str]:
    """Returns the names of the tensors that were given to reknit.ignore."""
    modules = _replica.kept_modules({"": module})
    kept = {id(tensor) for _, part in modules for _, tensor in _replica.find_tensors(part)}
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return [name for name, tensor in tensors if id(tensor) not in kept]


class DistributedDataParallel(TorchDistributedDataParallel):
    """Takes PyTorch's arguments. Those that only tune its reducer are accepted and never needed."""

    # None when the model uses PyTorch's reducer.
    _sync: Synchroniser | None
    _adapter: "_Adapter | None"

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        arguments = dict(_SIGNATURE.bind(self, module, *args, **kwargs).arguments)
        del arguments["self"]
        try:
            _check_arguments(arguments)
            self._initialize_for_job(arguments)
            return
        except _UnsupportedError as error:
            mesh: Any = arguments.get("device_mesh")
            process_group = mesh.get_group(0) if hasattr(mesh, "get_group") else None
            _prepare_fallback(module, process_group or arguments.get("process_group"), error)
        self._initialize_base(arguments, None)

    def _initialize_base(self, arguments: dict[str, Any], adapter: "_Adapter | None") -> None:
        vars(self).update(_sync=None, _adapter=adapter)
        module = arguments["module"]
        with _torch_internals.extend_ignore_list(module, _list_ignored_names(module)):
            TorchDistributedDataParallel.__init__(self, **arguments)

    def _initialize_for_job(self, arguments: dict[str, Any]) -> None:
        self._initialize_base(arguments | {"init_sync": False}, _Adapter(self))
        can_fall_back = _can_fall_back(self.process_group)
        if can_fall_back and _torch_internals.uses_python_reducer(self):
            raise _UnsupportedError("compiled autograd (optimize_ddp is python_reducer)")
        try:
            sync = Synchroniser(self)
        except Error as error:
            cause = str(error).split(". ")[0].split(", whose")[0]
            raise _UnsupportedError(f"this model ({cause})", str(error)) from None
        if can_fall_back and _is_wrapped_late(sync):
            sync.detach()
            raise _UnsupportedError("a model that is wrapped after training has begun")
        if _is_native(self.process_group) and not _are_devices_supported(sync):
            sync.detach()
            raise _UnsupportedError("a model that is not wholly on the CPU or on its rank's GPU")

        caps = arguments.get("bucket_cap_mb_list") or [arguments.get("bucket_cap_mb")]
        if caps != [None] and not engine().is_started:
            sizes = ", ".join(str(int(cap * _MIB)) for cap in caps)
            engine().members.me.propose("reducer.bucket_size", f"[{sizes}]")
        with_buffers = self.broadcast_buffers or arguments.get("forward_sync_buffers") is not None
        init_sync = arguments.get("init_sync", True)
        try:
            sync.agree(init_sync, with_buffers)
        except Error:
            if init_sync or not can_fall_back:
                raise
            sync.detach()
            raise _UnsupportedError("init_sync=False with models that differ") from None
        sync.enrol()
        self._sync = sync

    def _use_pytorch_reducer(self, error: _UnsupportedError) -> None:
        """Raises `error` if that is not possible. Every rank must call it at the same point."""
        sync, adapter = self._sync, self._adapter
        assert sync
        assert adapter
        _prepare_fallback(self.module, self.process_group, error)
        sync.detach()
        self._sync = self._adapter = None
        # PyTorch's reducer covers the parameters that were trainable at construction.
        flags = {parameter: parameter.requires_grad for parameter in self.module.parameters()}
        trainable = set(sync.parameters)
        for parameter in flags:
            parameter.requires_grad_(parameter in trainable)
        _torch_internals.create_reducer(self)
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)
        for register_hook in adapter.hook_registrations:
            register_hook()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self._sync:
            return super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]
        self._sync.before_forward()
        if self.device_ids:
            moved = _torch_internals.move_inputs(inputs, kwargs, self.device, False)
            inputs, kwargs = (moved[0][0], moved[1][0]) if moved[0] else ((), {})
        output = self.module(*inputs, **kwargs)
        if self._sync:  # unless the module's forward has made it fall back
            self._sync.after_forward()
        return output

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch's class can load the result too."""
        excluded = ("_sync", "_adapter", "process_group", "reducer", "logger")
        state = {name: value for name, value in vars(self).items() if name not in excluded}
        return state | {"broadcast_buffers": self.broadcast_buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy may be one rank's alone, so it is no part of the job's state."""
        vars(self).update(_sync=None, _adapter=None)
        world = dist.group.WORLD
        is_native = _is_native(world) or bool(getattr(world, "native_reason", None))
        if is_native and "is_multi_device_module" in state:
            super().__setstate__(state)  # type: ignore[no-untyped-call]
            return
        nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]
        self.process_group = _check_group(None)
        self._adapter = _Adapter(self)
        self._adapter.skip_reducer_creation()
        self._sync = Synchroniser(self)


def _is_wrapped_late(sync: Synchroniser) -> bool:
    """The job's reducer covers the parameters that were wrapped before training began."""
    job = engine()
    if not job.is_started or job.loop:
        return False
    return any(id(parameter) not in job.indices for parameter in sync.parameters)


class _ReducerProxy(_torch_internals.ReducerMethods):
    """`wrapper.reducer` while the job's reducer is in use. Any other attribute falls back."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper

    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        """Lightning and Accelerate call it to have the next backward reduce gradients."""
        sync = self._wrapper._sync
        if sync and engine().is_started:
            sync.is_armed = True
        else:
            self.__getattr__("prepare_for_backward")(outputs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(_torch_internals.Reducer, name):
            raise AttributeError(name)
        if self._wrapper._sync:
            self._wrapper._use_pytorch_reducer(_UnsupportedError(f"reducer.{name}"))
        return getattr(self._wrapper.reducer, name)


class _Adapter:
    """The wrapper's methods while the job's reducer is in use."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper
        # To be repeated on PyTorch's reducer if the model falls back.
        self.hook_registrations: list[Callable[[], None]] = []

    @property
    def _sync(self) -> Synchroniser:
        assert self._wrapper._sync
        return self._wrapper._sync

    def skip_reducer_creation(self, *_args: Any) -> None:
        vars(self._wrapper)["reducer"] = _ReducerProxy(self._wrapper)

    def set_static_graph(self) -> None:
        _torch_internals.mark_static_graph(self._wrapper)

    def create_join_hook(self, **kwargs: Any) -> JoinHook:
        if _is_native(self._wrapper.process_group) and not engine().loop:
            raise _UnsupportedError("join()")
        self._sync.begin_join(kwargs.get("divide_by_initial_world_size", True))
        return _Shadow(self._wrapper, self._sync)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        sync = self._sync
        if sync.comm_hook:
            raise Error("register_comm_hook can only be called once")
        if hook is default_hooks.bf16_compress_hook:
            self._enable_compression(state)
        elif hook is default_hooks.allreduce_hook:
            _check_group(state)
        else:
            raise _UnsupportedError(
                f"the hook {getattr(hook, '__qualname__', hook)}: buckets never pass through "
                "Python. It takes allreduce_hook and bf16_compress_hook"
            )
        sync.comm_hook = hook.__qualname__
        self.hook_registrations.append(lambda: self._wrapper.register_comm_hook(state, hook))

    def _enable_compression(self, process_group: object) -> None:
        _check_group(process_group)
        if engine().is_started or self._sync not in engine().enrolled:
            raise _UnsupportedError("bf16_compress_hook after the first forward of any model")
        if _is_native(self._wrapper.process_group) and len(engine().enrolled) > 1:
            raise _UnsupportedError("bf16_compress_hook on one of several models")
        if engine().members.me.propose("reducer.compression", "bf16") != "bf16":
            raise _UnsupportedError(
                "bf16_compress_hook: the job file has another reducer.compression"
            )
        self._sync.compresses = True

    def register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        if comm_hook_type.name != "ALLREDUCE":
            raise _UnsupportedError(str(comm_hook_type))
        self.register_comm_hook(None, default_hooks.allreduce_hook)

    def register_buffer_hook(
        self,
        state: object,
        hook: Callable[[Any, dict[str, Tensor]], Any],
        comm_hook_location: Any = _torch_internals.BUFFER_HOOK_AFTER_FORWARD,
    ) -> None:
        if not callable(hook):
            raise TypeError("a buffer hook must be callable")
        sync = self._sync
        sync.buffer_hook = functools.partial(hook, state)
        sync.hook_comes_first = comm_hook_location != _torch_internals.BUFFER_HOOK_AFTER_FORWARD
        arguments = self._wrapper, state, hook, comm_hook_location
        self.hook_registrations.append(lambda: _torch_internals.register_buffer_hook(*arguments))

    def update_process_group(self, new_process_group: Any) -> None:
        """The job's group follows the workers, so this only forgets an unfinished backward."""
        self._sync.reset()
        self._wrapper.process_group = _check_group(new_process_group)
        self._sync.is_armed, self._wrapper.require_forward_param_sync = False, True

    def get_logging_data(self) -> dict[str, Any]:
        wrapper, sync = self._wrapper, self._sync
        sizes = ", ".join(map(str, sync.bucket_sizes()))
        return {
            "backend_name": NAME,
            "rank": sync.members.rank,
            "world_size": sync.members.size,
            "module_name": type(wrapper.module).__name__,
            "device_ids": ", ".join(map(str, wrapper.device_ids or ())),
            "output_device": -1 if wrapper.output_device is None else wrapper.output_device,
            "broadcast_buffers": int(wrapper.broadcast_buffers),
            "bucket_cap_bytes": wrapper.bucket_bytes_cap,
            "find_unused_parameters": int(wrapper.find_unused_parameters),
            "gradient_as_bucket_view": int(wrapper.gradient_as_bucket_view),
            "static_graph": int(wrapper.static_graph),
            "num_parameter_tensors": len(sync.parameters),
            "total_parameter_size_bytes": sum(parameter.nbytes for parameter in sync.parameters),
            "dtypes": ", ".join(
                sorted({str(p.dtype).removeprefix("torch.") for p in sync.parameters})
            ),
            "bucket_sizes": sizes,
            "rebuilt_bucket_sizes": sizes,
            "iteration": sync.iteration,
            **({"comm_hook": sync.comm_hook} if sync.comm_hook else {}),
        }


class _Shadow(JoinHook):
    """What a rank does that has run out of inputs."""

    def __init__(self, wrapper: DistributedDataParallel, sync: Synchroniser) -> None:
        self._wrapper, self._sync = wrapper, sync

    def main_hook(self) -> None:
        _uneven.shadow(self._sync.members)

    def post_hook(self, is_last_joiner: bool) -> None:
        Joinable.__init__(self._wrapper)  # so that later steps give no notice
        self._sync.end_join()


def _override_method(name: str, implementation: Callable[..., Any]) -> None:
    """Routes the wrapper's method `name` to `implementation(adapter, ...)`, or else to PyTorch."""
    original = getattr(TorchDistributedDataParallel, name)

    @functools.wraps(original)
    def method(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        # The constructor of a subclass may not have run this class's.
        if adapter := vars(self).get("_adapter"):
            try:
                return implementation(adapter, *args, **kwargs)
            except _UnsupportedError as error:
                self._use_pytorch_reducer(error)
        return original(self, *args, **kwargs)

    setattr(DistributedDataParallel, name, method)


def _raise_unsupported(feature: str, *_args: Any, **_kwargs: Any) -> None:
    raise _UnsupportedError(feature)


_override_method("join_hook", _Adapter.create_join_hook)
_override_method("register_comm_hook", _Adapter.register_comm_hook)
for _name, _implementation_name in _torch_internals.DDP_METHODS.items():
    _override_method(_name, getattr(_Adapter, _implementation_name))
for _name, _feature in _torch_internals.DDP_UNSUPPORTED_METHODS.items():
    _override_method(_name, functools.partial(_raise_unsupported, _feature))
