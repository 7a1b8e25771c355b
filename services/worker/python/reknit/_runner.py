"""The program of a worker under `reknit launch`. It runs a script as `python -u SCRIPT` does.

Its arguments are `SCRIPT [ARGUMENT...]` or `-m MODULE [ARGUMENT...]`. It does not import PyTorch,
because the script may set environment variables first. The fork server is this program too, and
its forks continue here.
"""

import builtins
import importlib
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from ._import_hooks import call_after_import
from ._import_plan import record_imports
from ._worker import worker


def _schedule_launch_patches() -> None:
    def install() -> None:
        importlib.import_module("._launch_patches", __package__).install()

    if os.environ.get("REKNIT_RUN_LAUNCH"):
        call_after_import("torch", install)


def _is_archive(path: str) -> bool:
    return os.path.isdir(path) or path.endswith((".zip", ".pyz"))


def _get_search_path(base_path: list[str]) -> list[str]:
    """Returns the sys.path that the interpreter would give the script in sys.argv[1]."""
    script = sys.argv[1]
    if script != "-m" and _is_archive(script):
        return [os.path.join(os.getcwd(), script), *base_path]
    if getattr(sys.flags, "safe_path", False):
        return base_path
    directory = os.getcwd() if script == "-m" else os.path.dirname(os.path.realpath(script))
    return [directory, *base_path]


def _run_script() -> None:
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    # This is the function that the interpreter calls for -m, a directory and a zip file.
    run_module = vars(runpy)["_run_module_as_main"]
    del sys.argv[0]
    path = os.path.join(os.getcwd(), sys.argv[0])
    if sys.argv[0] == "-m":
        run_module(sys.argv.pop(1))
    elif _is_archive(path):
        run_module("__main__", False)
    else:
        loader = SourceFileLoader("__main__", path)
        vars(module).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def _omit_runner_from_traceback(first_script_frame: TracebackType | None) -> None:
    """The interpreter still handles the exception, so that the exit status is the usual one."""
    show_exception = sys.excepthook

    def show_script_exception(
        kind: type[BaseException], error: BaseException, _trace: TracebackType | None
    ) -> None:
        sys.excepthook = show_exception
        show_exception(kind, error.with_traceback(first_script_frame), first_script_frame)

    sys.excepthook = show_script_exception


def main() -> None:
    base_path = sys.path.copy()
    if server_descriptor := os.environ.pop("REKNIT_RUN_FORK_SERVER", None):
        from ._fork_server import serve_until_forked

        sys.path[:] = _get_search_path(base_path)
        _schedule_launch_patches()
        serve_until_forked(int(server_descriptor))
    else:
        record_imports()
    try:
        if os.environ.get("REKNIT_RUN_DYNAMIC_RANKS"):
            importlib.import_module("._ranks", __package__).assign_ranks()
            # As on one node, the script may take any time to reach init_process_group.
            worker().allow(float("inf"))
        _schedule_launch_patches()
        sys.path[:] = _get_search_path(base_path)
        _run_script()
    except SystemExit:
        raise
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        _omit_runner_from_traceback(trace)
        raise
