"""Elastic data-parallel training for PyTorch, with the same bits whatever fails."""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ._import_hooks import call_after_import as _call_after_import
from ._native import lib as _lib
from ._worker import Error

__version__: str = _lib.reknit_version().decode()
__all__ = [
    "DistributedDataParallel",
    "Error",
    "Job",
    "Loop",
    "Step",
    "device",
    "ignore",
    "init",
    "on_change",
    "setting",
]

# These need PyTorch, which the commands and the launcher do not import, so they load at first use.
_MODULE_BY_NAME = {
    "DistributedDataParallel": "_ddp",
    "Job": "_job",
    "Loop": "_loop",
    "Step": "_training",
    "device": "_compute",
    "ignore": "_replica",
    "init": "_compute",
    "on_change": "_group",
    "setting": "_compute",
}

if TYPE_CHECKING:
    from ._compute import device, init, setting
    from ._ddp import DistributedDataParallel
    from ._group import on_change
    from ._job import Job
    from ._loop import Loop
    from ._replica import ignore
    from ._training import Step
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'reknit' has no attribute {name!r}")
        if not find_spec("torch"):
            raise ImportError(f"reknit.{name} needs PyTorch: pip install torch")
        module = importlib.import_module(f".{_MODULE_BY_NAME[name]}", __name__)
        globals()[name] = getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# Either import may be the first to import torch. Registration needs both to be complete.
_call_after_import("torch", lambda: importlib.import_module("._torch_internals", __name__))
_call_after_import(
    f"{__name__}._torch_internals",
    lambda: importlib.import_module("._registration", __name__).register_backend(),
)
