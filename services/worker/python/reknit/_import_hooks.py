"""Runs callbacks before or after a module is imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_callbacks: dict[str, list[Callable[[], object]]] = {}
_callbacks_before: dict[str, Callable[[], object]] = {}


class _NotifyingLoader(Loader):
    """Delegates to the module's own loader, and then runs the module's callbacks."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec
        spec.loader = module.__loader__ = self._loader
        if callback_before := _callbacks_before.pop(spec.name, None):
            callback_before()
        self._loader.exec_module(module)
        callbacks = _callbacks.pop(spec.name, [])
        if not _callbacks and _finder in sys.meta_path:
            sys.meta_path.remove(_finder)
        for callback in callbacks:
            callback()


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _NotifyingLoader(spec.loader)
                return spec
        return None


_finder = _Finder()


def call_after_import(name: str, callback: Callable[[], object]) -> None:
    """Calls `callback()` once, when the module `name` has been executed: at once if it has been.

    Callbacks run in the order of their registration, before the import statement returns.
    """
    if name in sys.modules and name not in _callbacks:
        callback()
        return
    _callbacks.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def call_before_import(name: str, callback: Callable[[], object]) -> None:
    """Calls `callback()` just before the module `name` is executed, unless it has been already."""
    if name not in sys.modules:
        _callbacks_before[name] = callback
        call_after_import(name, lambda: None)
