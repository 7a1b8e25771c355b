"""Imports PyTorch in the fork server, and gives the modules to a forked worker's script.

The script finds them absent from sys.modules. At its own import statement they are put back, if the
conditions are those under which the server imported them. Otherwise the worker starts again cold.
"""

import copy
import importlib.util
import os
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from . import _MODULE_BY_NAME, _process
from ._import_plan import (
    COMPILER,
    NUMPY,
    TORCH,
    EnvironmentChanges,
    ImportConditions,
    ImportPlan,
    apply_environment_changes,
    get_compiler_variables,
    get_environment_changes,
)

# PyTorch imports these at their first use, which comes before the first step of most scripts.
_LAZY_MODULES = ("numpy.random", "torch.profiler._cupti_monitor")


def _reset_environment(environment: dict[str, str]) -> None:
    apply_environment_changes({name: environment.get(name) for name in {*os.environ, *environment}})


class PreloadedModules(Loader):
    """Is built in the server. In a worker, it is the finder and the loader of those modules."""

    def __init__(self, plan: ImportPlan) -> None:
        """sys.path must be as at the start of the script."""
        initial_environment = dict(os.environ)
        initial_conditions = ImportConditions.capture(initial_environment)
        self._conditions = plan.conditions or dict.fromkeys((NUMPY, TORCH), initial_conditions)
        self._side_effects: dict[str, EnvironmentChanges] = {}
        self._hidden: dict[str, dict[str, ModuleType]] = {}

        for name in (NUMPY, TORCH):
            conditions = self._conditions[name]
            _reset_environment(initial_environment)
            apply_environment_changes(conditions.environment_changes)
            sys.path[:] = conditions.search_path
            if conditions != ImportConditions.capture(initial_environment):
                sys.exit(f"the script sets its CPU affinity before it imports {name}")
            self._compiler_variables = get_compiler_variables()
            if name == TORCH or importlib.util.find_spec(name):
                self._import_module(name)
        for module in _MODULE_BY_NAME.values():
            importlib.import_module(f".{module}", __package__)
        if plan.preloads_compiler:
            self._import_module(COMPILER)
        for name in _LAZY_MODULES:
            if name.partition(".")[0] in sys.modules and importlib.util.find_spec(name):
                importlib.import_module(name)
        _reset_environment(initial_environment)

    def _import_module(self, name: str) -> None:
        environment = dict(os.environ)
        importlib.import_module(name)
        self._side_effects[name] = get_environment_changes(environment)

    def hide(self) -> None:
        """Call it in the server, last."""
        if COMPILER in self._side_effects:
            delattr(sys.modules[TORCH], COMPILER.rpartition(".")[2])
        for package in reversed(self._side_effects):
            names = [name for name in sys.modules if f"{name}.".startswith(f"{package}.")]
            self._hidden[package] = {name: sys.modules.pop(name) for name in names}
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def prepare_worker(self) -> None:
        """Call it in a worker, before the script runs."""
        self._origin = os.getcwd(), dict(os.environ)
        self._worker_pid = os.getpid()
        # A new process seeds these from the kernel. `random` does so at a fork too.
        self._hidden[TORCH][TORCH].default_generator.seed()
        if NUMPY in self._hidden:
            self._hidden[NUMPY]["numpy.random"].seed()

    def find_spec(self, name: str, _path: Any, _target: Any = None) -> ModuleSpec | None:
        if name not in self._hidden:
            return None
        spec = copy.copy(self._hidden[name][name].__spec__)
        assert spec
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """The import statement returns what this leaves in sys.modules, and not `module`."""
        self._restore_package(module.__name__)

    def _has_same_conditions(self, package: str) -> bool:
        if package == COMPILER:
            return get_compiler_variables() == self._compiler_variables
        return ImportConditions.capture(self._origin[1]) == self._conditions[package]

    def _restore_package(self, package: str) -> None:
        # PyTorch imports NumPy, whose side effects come after both have been checked.
        packages = [NUMPY, TORCH] if package == TORCH and NUMPY in self._hidden else [package]
        if os.getpid() == self._worker_pid and not all(map(self._has_same_conditions, packages)):
            _process.start_over(*self._origin)
        for name in packages:
            sys.modules.update(self._hidden.pop(name))
            for variable, value in self._side_effects[name].items():
                if value is not None:
                    os.environ.setdefault(variable, value)
