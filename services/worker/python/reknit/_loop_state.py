"""What a Loop does at each point of the script, so that its state can be saved and loaded."""

from typing import Any

import torch

from . import _native as native
from . import _steerers
from ._attributes import Attributes, DataAttributes, ExtraStates, TrainingModes, data_holders
from ._ddp import DistributedDataParallel
from ._engine import engine
from ._extras import Extras
from ._native import lib
from ._persistent_loaders import PersistentLoaders
from ._position import Position
from ._random import is_generator
from ._replica import Replica, kept_modules
from ._script_variables import find_script_objects
from ._snapshots import Snapshots
from ._state_aliases import StateAliases
from ._untracked_state import UntrackedState
from ._worker import Error, warn

_EPOCH_START, _BATCHES_START = "epoch", "batches"


class LoopState:
    """What both values of workers.on_failure have in common."""

    def __init__(self, objects: dict[str, Any], values: dict[str, Any]) -> None:
        self._engine, self._objects, self._values = engine(), objects, values
        self._members, self._me = self._engine.members, self._engine.members.me
        self._known = list(_steerers.reachable(objects.values()))
        self.position = Position(self._engine.enrolled)
        self.is_in_iteration = self.is_epoch_exhausted = self._has_checked_objects = False

    def get_optimized_parameters(self) -> list[torch.Tensor]:
        return _steerers.optimised_by(self._known)

    def _create_extras(self, replica: Replica, internal_objects: dict[str, Any]) -> Extras:
        wrapped = {id(module) for module in replica.modules}
        objects = {
            name: value
            for name, value in self._objects.items()
            if id(value.module if isinstance(value, DistributedDataParallel) else value)
            not in wrapped
        }
        objects |= {"reknit/loop": self.position} | internal_objects
        return Extras(self._me, replica, objects, self._values)

    # ---- The engine's calls

    def start(self, replica: Replica) -> None:
        raise NotImplementedError

    def before_step(self) -> None:
        """The library is about to turn to the next step, and may ask for the state."""
        raise NotImplementedError

    def begin_step(self, has_loaded: bool) -> None:
        raise NotImplementedError

    def before_finish(self) -> None:
        raise NotImplementedError

    def begin_backward(self, is_synchronised: bool) -> None:
        if is_synchronised and not self.is_in_iteration:
            raise Error(
                "this backward is outside loop.batches and loop.iterations, so a joiner could not "
                "find its place. With a reknit.Loop, take every training batch from one of those"
            )

    def before_commit(self) -> None:
        if not self._has_checked_objects:
            self._has_checked_objects = True
            trained = set(self._engine.indices)
            _steerers.refuse_strays(set(map(id, self._known)), "reknit.Loop", trained)

    # ---- The Loop's calls

    def begin_epoch(self) -> None:
        pass

    def begin_batches(self, sources: dict[str, object]) -> None:
        """`sources` are the data set, the samplers and the collator."""

    def end_catch_up(self) -> None:
        """Undoes the epoch's first lines, which the loaded state has been through already."""
        raise NotImplementedError

    def begin_iteration(self, call_name: str, is_last: bool) -> None:
        raise NotImplementedError

    def end_loop(self) -> None:
        pass


class ShrinkingLoopState(LoopState):
    """For workers.on_failure: shrink. Every rank has the same state, and a joiner takes it."""

    def start(self, replica: Replica) -> None:
        self._me.keeper = self._extras = self._create_extras(replica, {})
        self._is_first_iteration, self._commits_before_iteration = False, 0

    def before_step(self) -> None:
        self._extras.mark()

    def begin_step(self, has_loaded: bool) -> None:
        self._extras.release()
        if has_loaded:
            self._engine.shadows.load({})

    def before_finish(self) -> None:
        if self._me.work.what == native.UPDATE:
            self._extras.mark()

    def before_commit(self) -> None:
        super().before_commit()
        # An iteration may take several steps, as a GAN's does, and is joined only at its start.
        position = self.position
        step_count = self._engine.commits + 1 - self._commits_before_iteration
        position.most_steps = max(position.most_steps, step_count)
        is_midway = self._is_first_iteration or step_count < position.most_steps
        lib.reknit_defer_joiners(self._me.handle, is_midway)

    def end_catch_up(self) -> None:
        self._extras.rewind()

    def begin_iteration(self, call_name: str, is_last: bool) -> None:
        """Joiners come in here, and all ranks learn of them."""
        self._engine.turn_to_next_step()
        self._members.meet(call_name)
        self._is_first_iteration = not self.position.most_steps  # whose length is not known
        self._commits_before_iteration = self._engine.commits


class FixedLoopState(LoopState):
    """For workers.on_failure: replace. The state is captured only at the start of an iteration,
    and only at the first after a commit: a replacement repeats the iterations since."""

    def __init__(self, objects: dict[str, Any], values: dict[str, Any]) -> None:
        super().__init__({n: v for n, v in objects.items() if not is_generator(v)}, values)
        self._generators = {n: v for n, v in objects.items() if is_generator(v)}

    def _find_other_modules(self, replica: Replica) -> list[tuple[str, torch.nn.Module]]:
        """Those that were given to the Loop, and their submodules, outside the wrapped models."""
        given = {
            f"loop/{n}/": v for n, v in self._objects.items() if isinstance(v, torch.nn.Module)
        }
        wrapped = set(map(id, replica.modules))
        return [
            (prefix, module)
            for prefix, module in kept_modules(given)
            if id(module) not in wrapped and not isinstance(module, DistributedDataParallel)
        ]

    def start(self, replica: Replica) -> None:
        modules, others = list(kept_modules(self._engine.roots)), self._find_other_modules(replica)
        script_objects = find_script_objects()
        self._attributes, self._data_attributes = Attributes(modules + others), DataAttributes()
        self._loop_aliases, self._epoch_aliases = (StateAliases(self._values) for _ in range(2))
        self._loop_aliases.record()
        extras = self._create_extras(
            replica,
            {
                "reknit/attributes": self._attributes,
                "reknit/data": self._data_attributes,
                "reknit/modules": ExtraStates(modules),
                "reknit/modes": TrainingModes(module for _, module in others),
                "reknit/loaders": PersistentLoaders(script_objects),
                "reknit/loop_aliases": self._loop_aliases,
                "reknit/epoch_aliases": self._epoch_aliases,
            },
        )
        self.snapshots = Snapshots(self._members, replica, self._engine.shadows, extras)
        self._me.keeper = self.snapshots
        self._untracked = UntrackedState(replica, extras, self._objects.values(), script_objects)
        self.snapshots.generators.add(self._generators | self._untracked.generators)
        self.snapshots.generators.add(script_objects)
        self.snapshots.notes["other_modules"] = self._untracked.get_module_checksum()
        self._is_at_iteration_start = self._has_ended_loop = False
        self._has_iterated = self._has_begun_epoch = False  # since the last capture

    def _check_loaded_state(self) -> None:
        """Never continues from a state that is known to lack something."""
        loaded, own = self.snapshots.loaded_notes, self.snapshots.notes
        if loaded.get("other_modules", own["other_modules"]) != own["other_modules"]:
            self._members.require_full_restart(
                "a module that is not given to reknit.Loop, and that it has built differently"
            )
        if reason := loaded.get("untracked"):
            self._members.require_full_restart("state that is not given to reknit.Loop")
            self._me.give_up(f"the checkpoint cannot be resumed exactly: {reason}")

    def _check_untracked_state(self, is_checkpoint: bool) -> None:
        notes = self.snapshots.notes
        if "untracked" in notes:
            return
        # The undisturbed run is right, so only a recovery has to fail.
        if reason := self._untracked.describe_change(is_checkpoint or self._has_begun_epoch):
            warn(f"no state after this step can be resumed: {reason}")
            notes["untracked"] = reason

    def _capture(self, is_checkpoint: bool = False) -> None:
        self._engine.apply_merged_buffers()
        self._attributes.keep_changes()
        self._data_attributes.keep_changes()
        state_task = lib.reknit_get_state_task(self._me.handle)
        is_checkpoint |= state_task == native.CHECKPOINT_STATE
        self._check_untracked_state(is_checkpoint)
        self.snapshots.capture(is_checkpoint)
        self._has_iterated = self._has_begun_epoch = False

    def _capture_for_last_checkpoint(self) -> None:
        """No replacement can start from this, since it would expect the step's first all-gather."""
        if self._has_iterated:
            lib.reknit_set_consistent(self._me.handle, False)
            self._capture(is_checkpoint=True)

    def before_step(self) -> None:
        if self._is_at_iteration_start:
            self._capture(self._has_ended_loop)
            lib.reknit_set_consistent(self._me.handle, True)

    def begin_step(self, has_loaded: bool) -> None:
        self.snapshots.leave_start()
        if has_loaded:
            self._check_loaded_state()
            self._loop_aliases.restore()
            if self.position.is_past_top:
                self.snapshots.keep_loaded_copy()

    def begin_backward(self, is_synchronised: bool) -> None:
        super().begin_backward(is_synchronised)
        self.snapshots.gradients.begin_backward()
        self.snapshots.gradients.are_local |= not is_synchronised

    def before_commit(self) -> None:
        super().before_commit()
        self.snapshots.before_commit()

    def before_finish(self) -> None:
        if not self._has_ended_loop:  # the script has left it with `break`
            if self.is_epoch_exhausted:
                self.position.advance_epoch()
            self._capture_for_last_checkpoint()
        self._members.monitor.compare_final_replicas()
        self.snapshots.is_final = True

    def _record_or_restore_generators(self, label: str) -> None:
        """So that a rank that catches up draws the numbers that its predecessor drew here."""
        if self._members.is_catching_up:
            self.snapshots.generators.restore(label)
        else:
            self.snapshots.generators.record(label)

    def begin_epoch(self) -> None:
        self._has_begun_epoch = True
        self._data_attributes.keep_changes()
        self._record_or_restore_generators(_EPOCH_START)

    def begin_batches(self, sources: dict[str, object]) -> None:
        holders = [pair for name, s in sources.items() for pair in data_holders(s, f"{name}.")]
        members = {p + key: value for p, holder in holders for key, value in vars(holder).items()}
        self.snapshots.generators.add(sources | members)
        self.snapshots.generators.add(find_script_objects())
        self._epoch_aliases.record()
        self._data_attributes.attach(sources["data"])
        self._record_or_restore_generators(_BATCHES_START)

    def end_catch_up(self) -> None:
        self.snapshots.restore_loaded_copy()
        self._epoch_aliases.restore()
        self._loop_aliases.restore()

    def _turn_at_iteration_start(self) -> None:
        self._is_at_iteration_start = True
        try:
            self._engine.turn_to_next_step()
        finally:
            self._is_at_iteration_start = False

    def begin_iteration(self, call_name: str, is_last: bool) -> None:
        self._turn_at_iteration_start()
        self._has_iterated = True
        if is_last:  # the code after the loop may change the model
            lib.reknit_request_checkpoint(self._me.handle)

    def end_loop(self) -> None:
        self._has_ended_loop = True
        if self._me.work.what == native.UPDATE and not self._engine.has_no_steps_left:
            self._turn_at_iteration_start()
        else:
            self._capture_for_last_checkpoint()
