"""State that a wrapper's state_dict may omit, as those of Lookahead and SAM do."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from . import _codec
from ._steerers import find_wrapped

# Precedes a parameter's name, where that is saved in place of a reference to the parameter.
_PARAMETER_PREFIX = "reknit/parameter:"


def has_default_state_dict(value: object) -> bool:
    """Such an optimiser's `state` and `param_groups` are saved and loaded directly.

    Its load_state_dict would cast the state, and requires the same parameter groups.
    """
    return isinstance(value, Optimizer) and type(value).state_dict is Optimizer.state_dict


def _is_data(value: object) -> bool:
    """Whether `value` consists of scalars and tensors, in lists, tuples and dicts."""
    if isinstance(value, dict):
        return all(map(_is_data, value)) and all(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(_is_data, value))
    return isinstance(value, Tensor | int | float | str | None)


class WrapperAttributes:
    """The data attributes of an optimiser that wraps another, such as Lookahead's slow weights."""

    def __init__(self, wrapper: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        self._wrapper, self._parameters = wrapper, parameters
        self._names = {id(tensor): _PARAMETER_PREFIX + name for name, tensor in parameters.items()}

    def _select_attributes(self) -> dict[str, Any]:
        wrapper = self._wrapper
        # These are saved with the optimiser that owns them.
        owners = [wrapper] * has_default_state_dict(wrapper)
        owners += [value for _, value in find_wrapped("", wrapper) if isinstance(value, Optimizer)]
        excluded = {id(getattr(o, key, o)) for o in owners for key in ("state", "param_groups")}
        return {
            key: value
            for key, value in sorted(vars(wrapper).items())
            if id(value) not in excluded
            and key not in ("defaults", "param_groups")
            and not key.endswith("_hooks")
            and _is_data(value)
        }

    def _convert(self, value: Any) -> Any:
        """Copies the containers, and exchanges each parameter with its name."""
        if isinstance(value, dict):
            return {self._convert(key): self._convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self._convert, value))
        if isinstance(value, str) and value.startswith(_PARAMETER_PREFIX):
            return self._parameters[value.removeprefix(_PARAMETER_PREFIX)]
        return self._names.get(id(value), value)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._convert(self._select_attributes()))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        attributes = vars(self._wrapper)
        for key in self._select_attributes().keys() - state.keys():
            del attributes[key]
        for key, value in self._convert(state).items():
            old = attributes.get(key)
            if isinstance(old, dict) and isinstance(value, dict):  # which may be a defaultdict
                old.clear()
                old.update(value)
            else:
                attributes[key] = _codec.refill(old, value, set())


def find_wrapped_state(
    objects: Mapping[str, Any], parameters: Mapping[str, Tensor]
) -> dict[str, Any]:
    """Returns, by name, the objects that must be saved in addition to `objects`."""
    found = {id(value): (name, value) for name, value in objects.items()}
    for name, value in objects.items():
        for path, wrapped in find_wrapped(name, value):
            found.setdefault(id(wrapped), (path, wrapped))
    additional = {}
    for name, value in found.values():
        if name not in objects:
            additional[name] = value
        if isinstance(value, Optimizer) and next(find_wrapped(name, value), None):
            additional[f"{name}.__dict__"] = WrapperAttributes(value, parameters)
    return additional
