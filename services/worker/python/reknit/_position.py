"""Where a Loop is. The attribute names are keys in checkpoints."""

from collections.abc import Sequence
from typing import Any

from ._synchroniser import Synchroniser


class Position:
    def __init__(self, models: Sequence[Synchroniser]) -> None:
        self._models = models
        self.epoch = self.sample = self.index = self.iteration = self.most_steps = 0
        self.is_past_top = False  # loop.batches has been called in this epoch
        self.first_size, self.has_resized = 0, False

    def advance_epoch(self) -> None:
        self.epoch += 1
        self.sample = self.index = 0
        self.is_past_top = False

    def _get_hooked_models(self) -> list[Synchroniser]:
        """A buffer hook is a collective, so a joiner must know whether one is due."""
        return [model for model in self._models if model.buffer_hook]

    def state_dict(self) -> dict[str, Any]:
        numbers = {name: value for name, value in vars(self).items() if name != "_models"}
        return numbers | {"hooks_due": [m.forward_is_due for m in self._get_hooked_models()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for model, is_due in zip(self._get_hooked_models(), state.pop("hooks_due"), strict=False):
            model.forward_is_due = is_due
        vars(self).update(state)
