"""Finds the objects that the running script holds, each under a path from one of its variables."""

import contextlib
import itertools
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType

from torch import Tensor

_MAX_DEPTH, _MAX_CONTAINER_LENGTH, _MAX_OBJECT_COUNT = 5, 2048, 20_000
_SCALAR_TYPES = frozenset([int, float, bool, str, bytes, type(None)])


def get_script_frames() -> list[FrameType]:
    """The script's functions that are running."""
    return [
        frame
        for frame, _ in traceback.walk_stack(None)
        if frame.f_globals.get("__package__") != __package__
        and frame.f_globals.get("__name__") != "runpy"  # which only a warm start has
    ]


def get_variables(frames: list[FrameType]) -> dict[str, object]:
    return {
        name: value
        for frame in reversed(frames)
        for name, value in (frame.f_globals | dict(frame.f_locals)).items()
    }


def _list_members(value: object) -> Iterator[tuple[object, object]]:
    """Goes by type, since isinstance and getattr would initialize lazy proxies."""
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        if isinstance(value, dict) and dict.__len__(value) <= _MAX_CONTAINER_LENGTH:
            yield from (item for item in dict.items(value) if type(item[0]) in (int, str))
        elif type(value) in (list, tuple) and isinstance(value, list | tuple):
            yield from enumerate(value) if len(value) <= _MAX_CONTAINER_LENGTH else ()
    elif not issubclass(kind, ModuleType | FunctionType | type | Tensor) and not str(
        kind.__module__
    ).startswith(f"{__package__}."):
        with contextlib.suppress(AttributeError):
            yield from _list_members(object.__getattribute__(value, "__dict__"))


def _walk(variables: dict[str, object]) -> Iterator[tuple[str, object]]:
    """Breadth first, so that each object has its shortest path."""
    level = [(name, value) for name, value in variables.items() if not name.startswith("__")]
    visited: set[int] = set()
    for _ in range(_MAX_DEPTH):
        parents, level = level, []
        for path, value in parents:
            if id(value) not in visited:
                visited.add(id(value))
                yield path, value
                level += [
                    (f"{path}.{key}", member)
                    for key, member in _list_members(value)
                    if type(member) not in _SCALAR_TYPES and len(level) < _MAX_OBJECT_COUNT
                ]


def find_script_objects() -> dict[str, object]:
    variables = get_variables(get_script_frames())
    return dict(itertools.islice(_walk(variables), _MAX_OBJECT_COUNT))
