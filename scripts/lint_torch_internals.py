"""Checks that only _torch_internals.py uses private names of PyTorch. Run it in the root.

Without types, a private attribute counts as PyTorch's unless the package itself defines it.
"""

import ast
import re
import sys
from pathlib import Path

PACKAGE = Path("services/worker/python/reknit")
INTERNALS = "_torch_internals.py"
STANDARD_LIBRARY_NAMES = {
    *("_asdict", "_exit", "_fields", "_fields_", "_getframe", "_make", "_replace"),
    *("_run_exitfuncs", "_shutdown"),
}
# These name modules to preload before PyTorch is imported, so they cannot import INTERNALS.
PRELOAD_FILES = {"_import_plan.py", "_preload.py"}
REFLECTION_FUNCTIONS = {"attrgetter", "getattr", "hasattr", "setattr"}
PRIVATE_MODULE = re.compile(r"torch(\.\w+)*\._\w+(\.\w+)*")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def list_definitions(tree):
    """Yields the names that a module defines: of functions, classes, variables and attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr


def list_private_uses(node, own_names):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names if PRIVATE_MODULE.fullmatch(alias.name)]
    if isinstance(node, ast.ImportFrom) and not node.level:
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        return list(filter(PRIVATE_MODULE.fullmatch, names))
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return [node.value] if PRIVATE_MODULE.fullmatch(node.value) else []
    names = []
    if isinstance(node, ast.Attribute):
        if is_private(node.attr) and PRIVATE_MODULE.fullmatch(ast.unparse(node)):
            return [ast.unparse(node)]
        names = [node.attr]
    elif isinstance(node, ast.Call) and ast.unparse(node.func) in REFLECTION_FUNCTIONS:
        names = [str(value.value) for value in node.args if isinstance(value, ast.Constant)]
    return [name for name in names if is_private(name) and name not in own_names]


def main():
    paths = sorted(path for path in PACKAGE.rglob("*.py") if path.name != INTERNALS)
    trees = {path: ast.parse(path.read_text()) for path in paths}
    own_names = {name for tree in trees.values() for name in list_definitions(tree)}
    own_names |= STANDARD_LIBRARY_NAMES
    errors = [
        f"{path}:{node.lineno}: {name} is private: use it only in {INTERNALS}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if not (path.name in PRELOAD_FILES and isinstance(node, ast.Constant))
        for name in list_private_uses(node, own_names)
    ]
    sys.exit("\n".join(errors) or 0)


main()
