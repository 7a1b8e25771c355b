"""The conditions under which a script first imports NumPy and PyTorch.

Both read environment variables while they are imported. A worker that starts cold therefore records
the conditions in a file of the supervisor's, and the fork server imports under the same ones.
"""

import contextlib
import fcntl
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import TextIO

from ._import_hooks import call_before_import

NUMPY, TORCH, COMPILER = "numpy", "torch", "torch._dynamo"

# These differ between workers or attempts, or are read only when a feature is first used.
_IGNORED_VARIABLE = re.compile(
    r"(REKNIT_RUN|TORCHELASTIC|MASTER|NCCL|TORCH_NCCL|GLOO|WANDB|HF|TOKENIZERS|ROLE|GROUP)_.*"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)|CUDA_VISIBLE_DEVICES|CUBLAS_WORKSPACE_CONFIG"
    r"|(TRITON|TORCHINDUCTOR)_CACHE_DIR"
)
# The compiler is pure Python, and reads only variables like these.
_COMPILER_VARIABLE = re.compile(
    r"TORCH|AOT|INDUCTOR|TRITON|SYMPY|MPMATH|CUTLASS|CUTEDSL|PARTITIONER|ENABLE_|UNSAFE_|PT2_|CXX"
)

# By name, the new value, or None for a variable that has been removed.
EnvironmentChanges = dict[str, str | None]


def get_environment_changes(initial: Mapping[str, str]) -> EnvironmentChanges:
    names = {*initial, *os.environ}
    return {
        name: os.environ.get(name) for name in names if os.environ.get(name) != initial.get(name)
    }


def apply_environment_changes(changes: EnvironmentChanges) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@dataclass
class ImportConditions:
    environment_changes: EnvironmentChanges
    search_path: list[str]
    cpus: list[int]

    @classmethod
    def capture(cls, initial_environment: Mapping[str, str]) -> "ImportConditions":
        changes = get_environment_changes(initial_environment)
        return cls(
            {
                name: value
                for name, value in changes.items()
                if not _IGNORED_VARIABLE.fullmatch(name)
            },
            list(map(str, sys.path)),
            sorted(os.sched_getaffinity(0)),
        )


def get_compiler_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if _COMPILER_VARIABLE.match(name) and not _IGNORED_VARIABLE.fullmatch(name)
    }


@dataclass
class ImportPlan:
    """Without conditions, no worker has recorded any, and those of a process's start apply."""

    conditions: dict[str, ImportConditions] = field(default_factory=dict)  # for NUMPY and TORCH
    preloads_compiler: bool = True
    has_conflict: bool = False  # workers import under different conditions


@contextlib.contextmanager
def _lock_plan_file() -> Iterator[TextIO]:
    with open(os.environ["REKNIT_RUN_IMPORT_PLAN"], "r+") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        yield file


def _parse_plan(text: str) -> ImportPlan:
    """Each version of the plan is appended as a line, so the supervisor sees the file grow."""
    if not text:
        return ImportPlan()
    fields = json.loads(text.splitlines()[-1])
    conditions = {name: ImportConditions(**values) for name, values in fields["conditions"].items()}
    return ImportPlan(**fields | {"conditions": conditions})


def read_plan() -> ImportPlan:
    with _lock_plan_file() as file:
        return _parse_plan(file.read())


def _record(conditions: dict[str, ImportConditions], preloads_compiler: bool) -> None:
    # A script may have changed its user or cleared its environment. It then starts cold each time.
    with contextlib.suppress(OSError, KeyError), _lock_plan_file() as file:
        old = _parse_plan(file.read())
        new = ImportPlan(
            old.conditions or conditions,
            old.preloads_compiler and preloads_compiler,
            old.has_conflict or old.conditions not in ({}, conditions),
        )
        if new != old:
            file.write(json.dumps(asdict(new)) + "\n")


def record_imports() -> None:
    """Call it in a worker that has started cold, before the script runs."""
    if "REKNIT_RUN_IMPORT_PLAN" not in os.environ or TORCH in sys.modules:
        return
    initial_environment, worker_pid = dict(os.environ), os.getpid()
    conditions: dict[str, ImportConditions] = {}
    compiler_variables: dict[str, str] = {}

    def before_numpy() -> None:
        conditions.setdefault(NUMPY, ImportConditions.capture(initial_environment))

    def before_torch() -> None:
        before_numpy()
        conditions[TORCH] = ImportConditions.capture(initial_environment)
        compiler_variables.update(get_compiler_variables())
        if os.getpid() == worker_pid:
            _record(conditions, preloads_compiler=True)

    def before_compiler() -> None:
        if os.getpid() == worker_pid and get_compiler_variables() != compiler_variables:
            _record(conditions, preloads_compiler=False)

    call_before_import(NUMPY, before_numpy)
    call_before_import(TORCH, before_torch)
    call_before_import(COMPILER, before_compiler)
