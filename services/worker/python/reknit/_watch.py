"""Checks that the script changes state only where every worker does, and only state the job has."""

from typing import Any

import torch
from torch import nn

from . import _bits, _random, _steerers
from ._attributes import Attributes
from ._extras import Extras
from ._replica import Replica, find_tensors
from ._script_variables import get_script_frames, get_variables
from ._worker import Error, warn

# Steps after which a counter is no coincidence.
_TO_TELL = 4


def changed_by_some(name: str, where: str) -> Error:
    return Error(
        f"{name} was changed {where}, which not every worker does alike. Change it after "
        "`for batch in step`, where all of them do"
    )


class Outsiders:
    """What the job was not given. It may be used, but a joiner would miss any change to it."""

    def __init__(self, replica: Replica, extras: Extras) -> None:
        tracked = [*replica.tensors_by_name.values(), *extras.find_live_tensors()]
        self.tracked_addresses = {t.data_ptr() for t in tracked if _bits.has_bits(t)}
        self.tensors = _bits.Contents(
            (f"{type(module).__name__}.{key}", tensor)
            for module in _steerers.instances_of(nn.Module)
            for key, tensor in find_tensors(module)
            if _bits.has_bits(tensor) and tensor.data_ptr() not in self.tracked_addresses
        )
        self._frames = get_script_frames()
        variables = get_variables(self._frames)
        self._integers = {name: value for name, value in variables.items() if type(value) is int}
        for module in replica.modules:
            variables |= {f"{type(module).__name__}.{k}": v for k, v in vars(module).items()}
        self._generators = {
            name: (value, _random.state_of(value))
            for name, value in variables.items()
            if _random.is_generator(value) and not _random.is_seeded(value)
        }

    def counters(self, steps: int) -> list[str]:
        """The script's variables that have gone up by one in each of that many steps."""
        now = {n: v for n, v in get_variables(self._frames).items() if type(v) is int}
        return [name for name, first in self._integers.items() if now.get(name) == first + steps]

    def take_generators(self) -> dict[str, Any]:
        """Returns the generators by name, and no longer reports them."""
        generators, self._generators = self._generators, {}
        return {name: generator for name, (generator, _) in generators.items()}

    def complaint(self, api_name: str = "reknit.Job") -> str | None:
        if name := self.tensors.first_changed():
            return (
                f"{name} changes in the loop, and its module was not given to {api_name}, so a "
                "worker that joins would start it afresh. Add it, or call reknit.ignore on it"
            )
        for name, (generator, state) in self._generators.items():
            if _was_drawn_from(generator, state):
                return (
                    f"the generator {name} is drawn from in the loop, so its numbers depend on "
                    "the workers. Give it to reknit.Job, which seeds it for each share"
                )
        return None


def _was_drawn_from(generator: Any, state: Any) -> bool:
    if isinstance(generator, torch.Generator):
        seed = torch.Generator(generator.device).set_state(state).initial_seed()
        if seed != generator.initial_seed():
            return False  # the script seeds it itself
    return not _bits.are_alike(_random.state_of(generator), state)


class Watch:
    """Counts of writes are compared at every step, but `.data` hides a write from them.

    So this worker's first, second, fourth, eighth step and so on compare contents as well.
    """

    def __init__(self, replica: Replica, extras: Extras, attributes: list[Attributes]) -> None:
        self._replica, self._extras, self._attributes = replica, extras, attributes
        self._outsiders = Outsiders(replica, extras)
        self._steps = 0
        self._named: set[str] = set()

    def begin_step(self) -> None:
        replica = self._replica
        self._steps += 1
        self._is_thorough = self._steps.bit_count() == 1
        self._versions, self._buffer_versions = replica.versions(), replica.versions(True)
        self._parameters = _bits.Contents(replica.named() if self._is_thorough else ())
        self._buffers = _bits.Contents(replica.named(True) if self._is_thorough else ())

    def _changed_parameter(self) -> str | None:
        replica = self._replica
        return (
            replica.settle()
            or replica.first_changed(self._versions)
            or self._parameters.first_changed()
        )

    def end_head(self) -> None:
        """A worker that joins gets the tensors as they are now, and then runs the head again."""
        if changed := (
            self._changed_parameter()
            or self._replica.first_changed(self._buffer_versions, of_buffers=True)
            or self._buffers.first_changed()
            or self._extras.first_changed_since_mark()
        ):
            raise changed_by_some(changed, "before the shares")
        self.keep_attributes()
        self._fingerprint = self._extras.fingerprint()

    def end_share(self) -> None:
        if changed := self._changed_parameter() or self._extras.first_changed(self._fingerprint):
            raise changed_by_some(changed, "in a share")
        self.drop_attributes("in a share")

    def end_update(self) -> None:
        if not self._is_thorough:
            return
        for name in self._outsiders.counters(self._steps) if self._steps == _TO_TELL else ():
            warn(
                f"{name} seems to count steps, and would start again on a worker that joins or "
                "resumes. If it steers training, use step.number or job.state"
            )
        if complaint := self._outsiders.complaint():
            raise Error(complaint)

    def keep_attributes(self) -> None:
        for attributes in self._attributes:
            self._warn_of(attributes.keep_changes(), "along with a cache")

    def drop_attributes(self, where: str) -> None:
        for attributes in self._attributes:
            self._warn_of(attributes.drop_changes(), where)

    def _warn_of(self, names: list[str], how: str) -> None:
        for name in names:
            # Every layer of a model may have one.
            if (key := name.rpartition(".")[2]) not in self._named:
                self._named.add(key)
                warn(
                    f"{name} changes {how}, so each worker has its own. If it steers training, "
                    "make it a buffer, or set it from job.state"
                )
