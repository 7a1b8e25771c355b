"""State that modules and data sets keep outside their parameters and buffers."""

import enum
import itertools
import numbers
from collections.abc import Iterable, Iterator
from operator import is_not
from typing import Any

from torch import Tensor, nn

from ._torch_internals import EXTRA_STATE_KEY

# Where PyTorch's data sets, and most others, keep those that they wrap.
_INNER = ("dataset", "datasets", "transform", "transforms")


def _is_plain(value: object) -> bool:
    return isinstance(value, numbers.Real | str | None) and not isinstance(value, enum.Enum)


def data_holders(data: object, path: str = "data.", depth: int = 4) -> Iterator[tuple[str, object]]:
    """A data set and what it wraps, each with the prefix of its attributes' names."""
    data = getattr(data, "__self__", data)  # a method's object
    parts = getattr(data, "__dict__", None)
    if not depth or not isinstance(parts, dict):
        return
    yield path, data
    for key in _INNER:
        inner = parts.get(key)
        for index, part in enumerate(inner if isinstance(inner, list | tuple) else [inner]):
            yield from data_holders(part, f"{path}{key}.{index}.", depth - 1)


def held_by(*sources: object) -> Iterator[object]:
    """The attributes of data sets or collators, and of what they wrap."""
    for source in sources:
        for _, holder in data_holders(source):
            yield from vars(holder).values()


class Attributes:
    """Numbers and text, such as a temperature or a dropout rate.

    One becomes state when the script changes it between shares, as every worker does.
    """

    def __init__(self, holders: Iterable[tuple[str, object]]) -> None:
        self._places = {
            prefix + key: (vars(holder), key)
            for prefix, holder in holders
            for key, value in vars(holder).items()
            if (_is_plain(value) or isinstance(value, Tensor)) and key != "training"
        }
        self._homes = [home for home, _ in self._places.values()]
        self._keys = [key for _, key in self._places.values()]
        self._seen = self._read()
        self._initial = dict(zip(self._places, self._seen, strict=True))
        self._changed: dict[str, Any] = {}

    def _read(self) -> list[Any]:
        return list(map(dict.get, self._homes, self._keys))

    def _look(self) -> tuple[dict[str, Any], list[str]]:
        """The values that have changed since the last look, and those that are keys of caches.

        Such a key, like the length of a table, changes along with an object beside it.
        """
        before, self._seen = self._seen, self._read()
        if not any(map(is_not, before, self._seen)):
            return {}, []
        rows = zip(self._places, self._homes, before, self._seen, strict=True)
        changed, refilled = {}, set()
        for name, home, old, new in itertools.compress(rows, map(is_not, before, self._seen)):
            if not _is_plain(new):
                refilled.add(id(home))
            elif not _is_plain(old) or repr(new) != repr(old):
                changed[name] = new
        beside = (name for name in changed if id(self._places[name][0]) in refilled)
        return changed, [name for name in beside if not isinstance(changed[name], float)]

    def drop_changes(self) -> list[str]:
        return list(self._look()[0])

    def keep_changes(self) -> list[str]:
        """Returns those that it drops: with a cache's key, a joiner would trust an empty cache."""
        changed, keys = self._look()
        for name in keys:
            del changed[name]
        for name, value in changed.items():
            self._changed[name] = value
            if repr(value) == repr(self._initial[name]):
                del self._changed[name]
        return keys

    def state_dict(self) -> dict[str, Any]:
        return dict(self._changed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in (self._changed.keys() | state.keys()) & self._places.keys():
            home, key = self._places[name]
            home[key] = state.get(name, self._initial[name])
        self._changed, self._seen = dict(state), self._read()


class DataAttributes:
    """The attributes of a Loop's data set, which is not known until after its state is loaded."""

    def __init__(self) -> None:
        self._data: object = None
        self._attributes: Attributes | None = None
        self._values: dict[str, Any] = {}
        self._set_at_epoch_start: list[str] = []

    def attach(self, data: object) -> None:
        """Call it after the epoch's first lines, and `keep_changes` before them."""
        if self._attributes and data is self._data:
            before = self._values
            self.keep_changes()
            self._set_at_epoch_start = [n for n, v in self._values.items() if before.get(n) != v]
            return
        is_first = not self._attributes
        self._data, self._attributes = data, Attributes(data_holders(data))
        loaded = self._values.items() if is_first else ()
        self._values = {n: value for n, value in loaded if n not in self._set_at_epoch_start}
        self._attributes.load_state_dict(self._values)

    def keep_changes(self) -> None:
        if self._attributes:
            self._attributes.keep_changes()
            self._values = self._attributes.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"values": self._values, "set_at_epoch_start": self._set_at_epoch_start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._values, self._set_at_epoch_start = state["values"], state["set_at_epoch_start"]
        if self._attributes:
            self._attributes.load_state_dict(self._values)


class ExtraStates:
    """Of the modules that have `get_extra_state`."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self._modules = {
            prefix + EXTRA_STATE_KEY: module
            for prefix, module in modules
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: module.get_extra_state() for name, module in self._modules.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, module in self._modules.items():
            module.set_extra_state(state[name])


class TrainingModes:
    """The `training` flags of modules that are not part of a wrapped model."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)

    def state_dict(self) -> dict[str, Any]:
        return {"flags": "".join(["01"[module.training] for module in self._modules])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for module, flag in zip(self._modules, state["flags"], strict=False):
            module.training = flag == "1"
