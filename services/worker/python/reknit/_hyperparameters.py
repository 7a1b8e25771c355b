"""Finds the hyperparameters of a script that a checkpoint overrides.

A scheduler changes values too, so the script's initial values are compared with the initial values
of the script that started the job, which every checkpoint stores.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ._torch_internals import INNER_SCHEDULERS_KEY

_MAX_SEQUENCE_LENGTH = 16
_MAX_REPORTED_COUNT = 8
_SCHEDULED_KEYS = ("lr", "momentum", "betas")


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float | str | None)


def _format_entries(prefix: str, entries: object) -> Iterator[tuple[str, str]]:
    """Yields the public scalars and short sequences of scalars in `entries`, as text."""
    for key, value in entries.items() if isinstance(entries, Mapping) else ():
        if not isinstance(key, str) or key.startswith("_") or key == "params":
            continue
        if key == "milestones" and isinstance(value, Mapping):  # a Counter in MultiStepLR
            value = sorted(value)
        if isinstance(value, list | tuple):
            if len(value) <= _MAX_SEQUENCE_LENGTH and all(map(_is_scalar, value)):
                yield f"{prefix}.{key}", str(list(value))
        elif _is_scalar(value):
            yield f"{prefix}.{key}", str(value)
        elif key in ("lr", "initial_lr") and isinstance(value, Tensor) and value.numel() == 1:
            yield f"{prefix}.{key}", str(value.item())


def _format_object(name: str, value: Any, group_ids: set[int]) -> Iterator[tuple[str, str]]:
    """Skips the groups in `group_ids`, and adds to it: a wrapper shares its inner optimiser's."""
    if isinstance(value, Optimizer):
        for index, group in enumerate(getattr(value, "param_groups", ())):
            if id(group) not in group_ids:
                group_ids.add(id(group))
                yield from _format_entries(f"{name}.param_groups[{index}]", group)
        return
    state = value.state_dict()
    yield from _format_entries(name, state)
    if isinstance(value, LRScheduler):  # SequentialLR and ChainedScheduler nest these
        for index, inner_state in enumerate(state.get(INNER_SCHEDULERS_KEY, ())):
            yield from _format_entries(f"{name}[{index}]", inner_state)


def read_hyperparameters(objects: Mapping[str, Any]) -> dict[str, str]:
    """Returns the current values as text, by a path such as `optimizer.param_groups[0].lr`."""
    group_ids: set[int] = set()
    return {
        path: text
        for name, value in objects.items()
        if not name.startswith("reknit/")
        for path, text in sorted(_format_object(name.removesuffix(".__dict__"), value, group_ids))
    }


def estimate_initial_values(objects: Mapping[str, Any]) -> dict[str, str]:
    """For a checkpoint without initial values: the loaded ones that no scheduler changes."""
    optimizers = {name: value for name, value in objects.items() if isinstance(value, Optimizer)}
    has_scheduler = any(isinstance(value, LRScheduler) for value in objects.values())
    return {
        path: text
        for path, text in read_hyperparameters(optimizers).items()
        if not (has_scheduler and path.rpartition(".")[2] in _SCHEDULED_KEYS)
    }


def describe_overrides(
    script_values: Mapping[str, str], initial_values: Mapping[str, str], objects: Mapping[str, Any]
) -> str:
    """Lists the `script_values` that differ from `initial_values` and from those in `objects`."""
    loaded_values = read_hyperparameters(objects)
    descriptions = []
    for path, script_value in script_values.items():
        initial, loaded = initial_values.get(path, script_value), loaded_values.get(path)
        if loaded is not None and script_value not in (initial, loaded):
            origin = "" if loaded == initial else f" (initially {initial})"
            descriptions.append(f"{path} is {loaded}{origin}, not the script's {script_value}")
    if len(descriptions) > _MAX_REPORTED_COUNT:
        omitted_count = len(descriptions) - _MAX_REPORTED_COUNT
        descriptions[_MAX_REPORTED_COUNT:] = [f"and {omitted_count} more"]
    return "; ".join(descriptions)
