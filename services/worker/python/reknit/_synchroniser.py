"""What a wrapped model does around forward and in backward."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join

from . import _replica, _uneven
from ._agreement import agree
from ._engine import after_backward, engine
from ._hooks import SharedHook
from ._torch_internals import (
    get_join_config,
    is_in_backward,
    is_in_compiled_autograd,
    strip_compile_prefix,
)
from ._worker import Error, warn

if TYPE_CHECKING:
    from ._ddp import DistributedDataParallel


def _refuse_compiled_autograd() -> None:
    if is_in_compiled_autograd():
        raise Error(
            "reknit.DistributedDataParallel does not honour compiled autograd, which never tells "
            "it that backward has ended. Compile the model instead"
        )


class Synchroniser:
    """One wrapper's part in forward and backward."""

    def __init__(self, wrapper: "DistributedDataParallel") -> None:
        self._wrapper, self._engine = wrapper, engine()
        self.members, self.module = self._engine.members, wrapper.module
        self._bindings = self._find_bindings(wrapper.module, wrapper.parameters_to_ignore)
        self.parameters = [
            b.tensor for b in self._bindings if b.tensor.requires_grad and not b.places[0].is_buffer
        ]
        self._buffers = [b.places[0] for b in self._bindings if b.places[0].is_buffer]
        if not self.parameters:
            raise Error("DistributedDataParallel is not needed for a module with nothing to train")
        self.device = self.parameters[0].device

        # Known once the engine runs: what it has, by index, and what must go through meetings.
        self._has_found_own_part = self._has_warned = False
        self._indices: dict[int, int] = {}
        self._undeclared = self._all_parameters()
        self._declared_buffers: list[_replica.Binding] | None = None

        self.comm_hook, self.compresses = "", False
        self.buffer_hook: Callable[[dict[str, Tensor]], Any] | None = None
        self.hook_comes_first = self.is_armed = False
        self._counts_idle_ranks = True
        self.iteration = self._steps_alone = self._missed_backward_count = 0
        self._futures: list[Any] = []
        self._is_in_backward = self._is_everybody = self._gives_each = False
        self._hook = SharedHook(self._on_gradient)
        self._has_run_forward = False
        self._add_hooks(self.parameters)

    @staticmethod
    def _find_bindings(module: nn.Module, ignored: set[str]) -> list[_replica.Binding]:
        bindings = _replica.find_bindings({"": module})
        by_name = {place.name: binding for binding in bindings for place in binding.places}
        for name in ignored:
            binding = by_name.get(strip_compile_prefix(name).removeprefix("."))
            if not binding:
                raise Error(f"{name} is to be ignored, but is no parameter or buffer of the model")
            _replica.ignore(binding.tensor)
            binding.places[0].is_ignored = True
        bindings = [binding for binding in bindings if not _replica.is_ignored(binding)]
        for binding in bindings:
            _replica.check_plain(binding)
        return bindings

    def _add_hooks(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            self._hook.add_to(parameter)

    def _live_buffers(self) -> list[Tensor]:
        return [tensor for place in self._buffers if (tensor := place.get()) is not None]

    def _all_parameters(self) -> list[Tensor]:
        return [binding.tensor for binding in self._bindings if not binding.places[0].is_buffer]

    def _state(self, with_buffers: bool) -> list[Tensor]:
        return self._all_parameters() + (self._live_buffers() if with_buffers else [])

    def agree(self, init_sync: bool, with_buffers: bool) -> None:
        agree(self.members, self._bindings, self._state(with_buffers), init_sync)

    def enrol(self) -> None:
        if not self._engine.is_started:
            self._engine.add(self._wrapper.module, self)

    def detach(self) -> None:
        """Stops reducing this model's gradients, so that PyTorch's reducer can take over."""
        self.reset()
        self._hook.remove()
        self._engine.remove(self.module, self)

    @property
    def forward_is_due(self) -> bool:
        """Whether the next forward syncs buffers."""
        wrapper = self._wrapper
        return bool(
            wrapper.require_forward_param_sync and wrapper.broadcast_buffers and self._buffers
        )

    @forward_is_due.setter
    def forward_is_due(self, is_due: bool) -> None:
        self._wrapper.require_forward_param_sync = is_due

    # ---- Forward

    def _refuse_strangers(self, known: set[int]) -> None:
        """No hook would report their gradients, so each rank would train its own."""
        for binding in _replica.find_bindings({"": self._wrapper.module}):
            is_trained = binding.tensor.requires_grad and not binding.places[0].is_buffer
            if is_trained and id(binding.tensor) not in known and not _replica.is_ignored(binding):
                raise Error(
                    f"{binding.name} was added or replaced after the model was wrapped, so its "
                    "gradient would never be averaged. Wrap the model once it is whole"
                )

    def _find_own_part(self) -> None:
        """A model that is wrapped again finds what its first wrapper declared."""
        indices, own = self._engine.indices, self._all_parameters()
        self._refuse_strangers(set(map(id, own)) | self._engine.replica.ignored)
        self._indices = {id(p): indices[id(p)] for p in own if id(p) in indices}
        known = indices.keys() | self._engine.replica.ignored
        self._undeclared = [p for p in own if id(p) not in known and p.numel()]
        self._add_hooks([p for p in own if id(p) in indices])
        homes = {(id(place.home), place.key) for place in self._buffers}
        buffers = self._engine.replica.buffers
        declared = [b for b in buffers if (id(b.places[0].home), b.places[0].key) in homes]
        if self in self._engine.enrolled or len(declared) == len(homes):
            self._declared_buffers = declared
        self._has_found_own_part = True

    def _count_missed_backward(self) -> None:
        """If all parameters have been replaced, no hook runs, and the wrapper stays armed."""
        self._missed_backward_count += 1
        if self._missed_backward_count.bit_count() == 1:
            self._refuse_strangers(
                set(map(id, self._all_parameters())) | self._engine.replica.ignored
            )

    def _start_engine(self) -> None:
        """A Loop starts it where the loop begins, which is where a joiner comes in."""
        if not (self._engine.is_started or self._engine.loop) and self in self._engine.enrolled:
            self._engine.start()

    def before_forward(self) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(self.before_forward)()  # type: ignore[no-untyped-call]
            return
        if is_in_backward():
            return  # activation checkpointing runs it again
        self.reset()
        if self.is_armed and self._has_found_own_part:
            self._count_missed_backward()
        if not self._has_found_own_part:
            if torch.is_grad_enabled():
                self._start_engine()
            if self._engine.is_started:
                self._find_own_part()
        if self.forward_is_due:
            self._sync_buffers()

    def _sync_buffers(self) -> None:
        is_joined = get_join_config(self._wrapper).enable
        if self.buffer_hook:
            if is_joined:
                raise Error(
                    "a buffer hook cannot be used under join(): idle ranks would not run it"
                )
            if self.hook_comes_first:
                self._run_buffer_hook()
        elif is_joined:
            self._notify_join()
            _uneven.copy_from_last(self.members, self._live_buffers())
        elif self._declared_buffers is not None:
            self._engine.shadows.restore(self._declared_buffers)
        elif self not in self._engine.enrolled:
            self.members.broadcast("the buffers", self._live_buffers(), 0)

    def apply_merged_buffers(self) -> None:
        if self.forward_is_due and self._declared_buffers and not self.buffer_hook:
            self._engine.shadows.restore(self._declared_buffers)

    def after_forward(self) -> None:
        wrapper = self._wrapper
        if torch.compiler.is_compiling():
            torch.compiler.disable(self.after_forward)()  # type: ignore[no-untyped-call]
            return
        if is_in_backward():
            self.is_armed |= wrapper.require_backward_grad_sync
            return
        if self.buffer_hook and not self.hook_comes_first and self.forward_is_due:
            self._run_buffer_hook()
        arms = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        wrapper.require_forward_param_sync = arms
        self._has_run_forward |= torch.is_grad_enabled()
        if wrapper.broadcast_buffers and self._declared_buffers:
            self._engine.shadows.will_restore = True
        self.is_armed |= arms
        self.iteration += arms
        if arms and self._undeclared:
            self._add_hooks([p for p in self._undeclared if p.requires_grad])  # which may thaw

    @torch.no_grad()
    def _run_buffer_hook(self) -> None:
        assert self.buffer_hook
        self._futures += self.buffer_hook({p.name: p.get() for p in self._buffers}) or []

    def _await_futures(self) -> None:
        while self._futures:
            self._futures.pop(0).wait()

    def reset(self) -> None:
        """After a backward that raised an exception, or never came."""
        self._await_futures()
        for sync in _in_backward:
            sync._leave_backward()
        _in_backward.clear()
        if self._engine.is_reducing:
            self._engine.abandon()

    # ---- Backward

    def _notify_join(self) -> bool:
        """Returns whether every rank still has inputs. Idle ranks then shadow the others."""
        if not get_join_config(self._wrapper).is_first_joinable:
            raise Error(
                "under Join, reknit.DistributedDataParallel must be the only or first model"
            )
        work = Join.notify_join_context(self._wrapper)
        work.wait()
        return bool(work.result()[0].item() >= self.members.size)

    def _on_gradient(self, parameter: Tensor) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._on_gradient)(parameter)  # type: ignore[no-untyped-call]
            return
        if not self.is_armed:
            self._note_bypass()
            if self._engine.loop and self._engine.is_started:
                self._engine.loop.begin_backward(is_synchronised=False)
            return
        if not self._is_in_backward:
            self._begin_backward()
        if self._gives_each and (index := self._indices.get(id(parameter))) is not None:
            self._engine.gradients.give(index)

    def _note_bypass(self) -> None:
        if not (self._has_run_forward or self._engine.commits) and self in self._engine.enrolled:
            warn(
                "backward has reached a wrapped model, and its wrapper has never been called. "
                "Through `.module` no gradient is averaged, and the job takes no step"
            )

    def _begin_backward(self) -> None:
        _refuse_compiled_autograd()
        if self._engine.loop:
            self._engine.loop.begin_backward(is_synchronised=True)
        self._is_everybody = not get_join_config(self._wrapper).enable or self._notify_join()
        self._gives_each = bool(
            self._is_everybody and self._indices and not self._engine.gradients.gives_at_once
        )
        self._steps_alone += not self._is_everybody
        self._is_in_backward, self._missed_backward_count = True, 0
        if not self._gives_each:
            self._hook.mute()
        if not _in_backward:
            after_backward(_end_backward)
        _in_backward.append(self)
        if self.declared_indices() and not self._engine.is_reducing:
            self._engine.begin()

    def declared_indices(self) -> Iterable[int]:
        """What this backward gives the engine."""
        return self._indices.values() if self._is_everybody else ()

    def _leave_backward(self) -> None:
        self._is_in_backward = self.is_armed = False
        self._hook.unmute()

    def end_backward(self) -> None:
        self._leave_backward()
        rest = self._undeclared if self._is_everybody else self._all_parameters()
        if rest := [parameter for parameter in rest if parameter.requires_grad]:
            if self._is_everybody:
                self._note_slow_path(rest)
            is_joined = not self._is_everybody
            _uneven.average_gradients(self.members, rest, is_joined, self._counts_idle_ranks)
        self._await_futures()

    def _note_slow_path(self, parameters: Sequence[Tensor]) -> None:
        if self._has_warned:
            return
        if self._engine.loop and any(id(p) not in self._engine.replica.names for p in parameters):
            raise Error("with a reknit.Loop, wrap every model that trains before the loop begins")
        self._has_warned = True
        name = next(b.name for b in self._bindings if b.tensor is parameters[0])
        warnings.warn(
            f"{name} and {len(parameters) - 1} more were wrapped or thawed after the first "
            "forward, so their gradients take a slow path that does not overlap backward",
            stacklevel=1,
        )

    # ---- Uneven inputs

    def begin_join(self, counts_idle_ranks: bool) -> None:
        self._counts_idle_ranks, self._steps_alone = counts_idle_ranks, 0
        self._start_engine()  # a rank may have no input at all

    def end_join(self) -> None:
        with_buffers = bool(self._wrapper.broadcast_buffers and self._buffers)
        has_copied = _uneven.even_out(self.members, self._state(with_buffers), self._steps_alone)
        if with_buffers and not has_copied:
            _uneven.copy_from_last(self.members, self._live_buffers())
        if self._engine.is_started:
            self._engine.shadows.forget()

    def bucket_sizes(self) -> list[int]:
        if self._indices:
            return self._engine.bucket_sizes(self._indices.values())
        return [sum(parameter.nbytes for parameter in self.parameters)]


# The wrappers that the backward in progress has reached.
_in_backward: list[Synchroniser] = []


def _end_backward() -> None:
    reached, _in_backward[:] = _in_backward[:], []
    indices = {index for sync in reached for index in sync.declared_indices()}
    if engine().is_reducing:
        engine().finish(sorted(indices))
    for sync in reached:
        sync.end_backward()
