"""Replaces PyTorch's functions and classes, also where a module has already imported them."""

import contextlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch.nn.parallel import DistributedDataParallel

# PyTorch's own class, also after `reknit launch` has replaced it.
TorchDistributedDataParallel = DistributedDataParallel


def replace_everywhere(replacements: Mapping[Any, object]) -> None:
    """Rebinds every module-level name outside reknit that refers to a key of `replacements`."""
    by_id = {id(original): replacement for original, replacement in replacements.items()}
    for module_name, module in list(sys.modules.items()):
        if type(module) is ModuleType and module_name.partition(".")[0] != __package__:
            variables = vars(module)
            if not by_id.keys().isdisjoint(map(id, variables.values())):
                variables.update({n: by_id[id(v)] for n, v in variables.items() if id(v) in by_id})


def bypass_rank_prefix() -> None:
    """Keeps tracebacks free of the "[rank0]:" prefix that init_process_group is about to add.

    PyTorch's exception hook captures what the previous hook writes to sys.stderr. The supervisor
    recognises tracebacks by the start of their lines, and under `shrink` the rank may be stale.
    """
    hook, stream = sys.excepthook, sys.stderr

    def show_exception(*args: Any) -> None:
        with contextlib.redirect_stderr(stream):
            hook(*args)

    sys.excepthook = show_exception
