"""What the wrappers of a stock script share: each synchronised backward is one step of the job."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from . import _native as native
from ._gradients import Gradients
from ._group import Group, group
from ._native import lib
from ._replica import Replica
from ._shadows import Shadows
from ._steerers import instances_of
from ._torch_internals import get_current_autograd_node, queue_backward_callback
from ._worker import Error

if TYPE_CHECKING:
    from ._loop_state import LoopState
    from ._synchroniser import Synchroniser


class _Replica(Replica):
    """One rank may evaluate between two steps and leave a model in eval mode for a while."""

    _modes: list[bool] | None = None

    def note_modes(self) -> None:
        self._modes = [module.training for module in self.modules]

    def flags(self) -> list[bool]:
        flags = super().flags()
        if self._modes and not all(root.training for root in self._roots.values()):
            flags[: len(self._modes)] = self._modes
        return flags

    def set_flags(self, flags: list[bool]) -> None:
        self._modes = None
        super().set_flags(flags)


def _refuse_sharded_optimizers() -> None:
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if zero and instances_of(zero.ZeroRedundancyOptimizer):
        raise Error(
            "ZeroRedundancyOptimizer keeps each part of its state on one rank, which a fault "
            "would lose. Use the optimiser that it wraps"
        )


class Engine:
    """It starts at the first forward, so that it covers all models that are wrapped before."""

    def __init__(self, members: Group) -> None:
        self.members, self._me = members, members.me
        self.roots: dict[str, nn.Module] = {}
        self.enrolled: list[Synchroniser] = []
        self.loop: LoopState | None = None
        self.is_started = self.is_reducing = False
        self.commits = self._generation = 0
        self._monitor = members.monitor if members.has_fixed_ranks else None
        self._unsupported_feature = ""
        self._between_steps_seconds: float | None = None

    def add(self, module: nn.Module, synchroniser: "Synchroniser") -> None:
        self.enrolled.append(synchroniser)
        if module not in self.roots.values():
            self.roots[f"model{len(self.roots) + 1}/" if self.roots else ""] = module
        if self._monitor:
            self._monitor.modules = [each.module for each in self.enrolled]

    def remove(self, module: nn.Module, synchroniser: "Synchroniser") -> None:
        """Once training has begun the model's tensors stay declared, and get no more gradients."""
        if synchroniser in self.enrolled:
            self.enrolled.remove(synchroniser)
            if not self.is_started and all(s.module is not module for s in self.enrolled):
                modules = [root for root in self.roots.values() if root is not module]
                self.roots = {f"model{i + 1}/" if i else "": m for i, m in enumerate(modules)}
        if self._monitor:
            self._monitor.modules = [each.module for each in self.enrolled]

    def add_native_model(self, unsupported_feature: str) -> None:
        """Records that a model uses PyTorch's reducer because of `unsupported_feature`."""
        self._unsupported_feature = unsupported_feature
        self.check_loop_covers_models()

    def check_loop_covers_models(self) -> None:
        if self.loop and self._unsupported_feature:
            raise Error(
                f"reknit.Loop cannot be used with {self._unsupported_feature}: that needs "
                "PyTorch's reducer, whose steps are not the job's"
            )

    def _check_job(self) -> None:
        if self._me.has_started:
            raise Error("a script uses reknit.Job or reknit.DistributedDataParallel, not both")
        if self._me.propose("batch.mode", "per_worker") != "per_worker":
            raise Error(
                "batch.mode is fixed, which is for reknit.Job: leave it out of the job file"
            )
        if len({synchroniser.compresses for synchroniser in self.enrolled}) > 1:
            raise Error("register bf16_compress_hook on every model, or on none")
        if self.loop or not self.members.has_fixed_ranks:
            _refuse_sharded_optimizers()

    def start(self) -> None:
        me, loop = self._me, self.loop
        self._check_job()
        if not loop:
            self.members.require_full_restart("no reknit.Loop")
        # A script may have frozen some for a while, as a GAN does to one model in turn.
        optimised = [parameter for each in self.enrolled for parameter in each.parameters]
        optimised += loop.get_optimized_parameters() if loop else []
        self.replica = _Replica(me, self.roots, optimised, shadows_buffers=True)
        if self._monitor and not loop:  # as under torchrun, ranks may differ in their hardware
            me.check(lib.reknit_describe(me.handle, b""))
        me.start(native.EXTRAS if loop else 0, 0)
        self.replica.sort()
        self.gradients = Gradients(me, self.replica)
        self.indices = {id(p): index for index, p in enumerate(self.gradients.parameters)}
        self.shadows = Shadows(self.replica.buffers)
        self.shadows.capture()
        self.shadows.will_restore = False  # until a wrapper that broadcasts buffers says so
        if self._monitor:
            self._monitor.ignored_ids = self.replica.ignored
        if loop:
            loop.start(self.replica)
        me.before_finish, me.after_share_restart = self._before_finish, self._restart_share
        self.is_started = True
        self.turn_to_next_step()

    def _before_finish(self) -> None:
        self.replica.settle(strictly=False)
        if self.loop:
            self.loop.before_finish()
        elif self._monitor:
            self._monitor.compare_final_replicas()

    def apply_merged_buffers(self) -> None:
        """Does now what each model's next forward would do first, and keeps the rest local."""
        self.shadows.clear_restored()
        for synchroniser in self.enrolled:
            synchroniser.apply_merged_buffers()
        self.shadows.forget()

    @property
    def has_no_steps_left(self) -> bool:
        work = self._me.work
        return bool(work.what == native.UPDATE and work.step == work.steps)

    def turn_to_next_step(self) -> None:
        """Lets go of the last step's state. A joiner's own is replaced here."""
        me = self._me
        if me.work.what == native.COMPUTE:
            return
        if self.has_no_steps_left:
            raise SystemExit(0)  # the job file's `steps` ends the script
        is_first, loads = me.work.what == native.WAIT, me.loads
        expected_step = me.work.step + 1
        self.replica.settle()
        if self.loop:
            self.loop.before_step()
        elif self._monitor and not is_first and lib.reknit_get_state_task(me.handle):
            lib.reknit_set_consistent(me.handle, self._monitor.is_at_update())
        work = me.next()
        if self.loop:
            self.loop.begin_step(is_first and work.step > 1)
        if not is_first and (me.loads != loads or work.step != expected_step):
            me.start_over()

    # ---- One backward

    def begin(self) -> None:
        self.turn_to_next_step()
        self.is_reducing = True
        self._between_steps_seconds = self._me.patience_seconds
        self._me.allow(None)
        self.gradients.begin_share()
        self.gradients.rescue_results()
        self.shadows.capture()

    def abandon(self) -> None:
        """Backward raised an exception, and the script has gone on."""
        self._end()
        self.gradients.rescue_slots(self.gradients.everything)
        self._me.check(lib.reknit_abandon(self._me.handle))
        step = self._me.work.step
        if self._me.next().step != step:
            self._me.start_over()

    def _restart_share(self) -> None:
        if self.is_reducing:
            self.gradients.begin_share_again()
            self.shadows.capture()

    def _end(self) -> None:
        self.is_reducing = False
        self._me.allow(self._between_steps_seconds)

    def finish(self, indices: Sequence[int]) -> None:
        """Returns when these parameters' gradients are the average over the survivors."""
        me, gradients = self._me, self.gradients
        step, loads = me.work.step, me.loads
        if self.loop:
            self.replica.note_modes()
            self.loop.before_commit()
        while True:
            gradients.sweep(indices)
            work = me.next(self.members.timeout_seconds)
            if work.step != step or me.loads != loads:
                me.start_over()
            if work.what == native.UPDATE:
                break
            # The group has changed, and this worker's share is another now.
            self._restart_share()
        self._end()
        gradients.results.attach(indices)
        if len(indices) < len(gradients.everything):
            gradients.rescue_slots(gradients.everything)
        self.commits += 1
        if self._monitor:
            self._monitor.commit_count = self.commits
        elif work.generation != self._generation:
            self._generation = work.generation
            self.members.follow_commit(set(lib.reknit_members(me.handle)[: work.workers]))

    def bucket_sizes(self, indices: Iterable[int]) -> list[int]:
        sizes: dict[int, int] = {}
        for index in indices:
            bucket = lib.reknit_bucket(self._me.handle, self.gradients.ids[index])
            sizes[bucket] = sizes.get(bucket, 0) + self.gradients.parameters[index].nbytes
        return [size for _, size in sorted(sizes.items())]


@functools.cache
def engine() -> Engine:
    return Engine(group())


def after_backward(callback: Callable[[], None]) -> None:
    """At the end of the outermost backward: reentrant checkpointing runs others inside it."""
    handles: list[Any] = []

    def queue(_gradients: object = None) -> None:
        while handles:
            handles.pop().remove()
        queue_backward_callback(ended)

    def ended() -> None:
        outer = get_current_autograd_node()
        later = [node for node, _ in outer.next_functions if node] if outer else []
        handles.extend(node.register_prehook(queue) for node in later)
        if not later:
            callback()

    queue()
