"""The states of a rank's random number generators, as named parts of its per-rank state."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch

from . import _bits, _codec, _random

PART_PREFIX = "generators/"
_CURRENT = "current"


def _get_comparable(state: Any) -> bytes:
    return _bits.get_bytes(state) if isinstance(state, torch.Tensor) else pickle.dumps(state)


class GeneratorStates:
    """Records states under a label, such as the start of the epoch.

    Other than PyTorch's own, a generator is left out until it is first used: an unseeded one would
    give each run another digest.
    """

    def __init__(self, device: torch.device) -> None:
        self.parts: dict[str, bytes] = {}
        self._generators: dict[str, Any] = {}
        self._initial_states: dict[str, Any] = {}
        self._last_states: dict[str, bytes] = {}
        self._encoded: dict[str, bytes] = {}
        for name, generator in _random.get_global_generators(device).items():
            self._add_generator(name, generator)
            if isinstance(generator, torch.Generator):
                del self._last_states[name]

    def _add_generator(self, name: str, generator: Any) -> None:
        self._generators[name] = generator
        self._initial_states[name] = _random.state_of(generator)
        self._last_states[name] = _get_comparable(self._initial_states[name])
        self._encoded.pop(name, None)

    def add(self, values: Mapping[str, object]) -> None:
        """Adds the generators among `values`. One that is known keeps its first name."""
        kinds = _random.get_generator_types()
        for name, value in values.items():
            if (
                issubclass(type(value), kinds)
                and _random.is_generator(value)
                and not any(value is known for known in self._generators.values())
            ):
                self._add_generator(name, value)

    def record(self, label: str = _CURRENT) -> None:
        for name, generator in self._generators.items():
            state = _random.state_of(generator)
            comparable = _get_comparable(state)
            if comparable != self._last_states.get(name):
                self._last_states[name] = comparable
                self._encoded[name] = bytes(_codec.dumps(state, name))
            if name in self._encoded:
                self.parts[f"{PART_PREFIX}{label}/{name}"] = self._encoded[name]
            else:
                self.parts.pop(f"{PART_PREFIX}{label}/{name}", None)

    def restore(self, label: str = _CURRENT) -> None:
        for name, generator in self._generators.items():
            if encoded := self.parts.get(f"{PART_PREFIX}{label}/{name}"):
                _random.restore_state(
                    generator, _codec.loads(bytearray(encoded), torch.device("cpu"))
                )
                self._last_states.pop(name, None)
            else:  # it had not been used by then
                _random.restore_state(generator, self._initial_states[name])

    def load(self, row: Mapping[str, bytes]) -> None:
        self.parts = {name: data for name, data in row.items() if name.startswith(PART_PREFIX)}
