"""Where this package's programs and library are.

They lie in bin/ and lib/ of the nearest folder above the package that has both: a virtual
environment, ~/.local, /usr/local, or a checkout's build/. An editable install leaves the package in
the checkout, and has them in the environment.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

_COMMAND = "bin/reknit"
_LIBRARY = "lib/libreknit.so.0"
_DEBIAN_PACKAGES = (
    "libzmq5 libyaml-0-2 libprotobuf-c1 libjansson4 libxxhash0 libsodium23 libmicrohttpd12 "
    "libssl3 libopenblas0"
)


def _find_prefix() -> Path:
    # Links are not followed, because build/python/reknit is one.
    package = Path(__file__).absolute().parent
    for prefix in (*package.parents, Path(sys.prefix)):
        if (prefix / _COMMAND).is_file() and (prefix / _LIBRARY).is_file():
            return prefix
    raise ImportError(
        f"no folder above {package} holds {_COMMAND} and {_LIBRARY}: use `pip install` without "
        "--target, or in a checkout run `make` and set PYTHONPATH=build/python"
    )


_PREFIX = _find_prefix()
COMMAND = _PREFIX / _COMMAND
LIBRARY = _PREFIX / _LIBRARY


def _require_system_libraries() -> None:
    """Names the cure for a missing library, which the dynamic loader's own message does not."""
    listing = ""
    for ending in "", "-membership", "-reducer", "-buffers":
        listing += subprocess.run(
            [f"{COMMAND}{ending}", "--version"],
            env=os.environ | {"LD_TRACE_LOADED_OBJECTS": "1"},
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
        ).stdout
    if missing := sorted(set(re.findall(r"(\S+) => not found", listing))):
        raise ImportError(
            f"this machine lacks {', '.join(missing)}: install a wheel from `make wheel-bundled`, "
            f"or on Debian or Ubuntu run `apt-get install {_DEBIAN_PACKAGES}`"
        )


def load_library() -> ctypes.CDLL:
    _require_system_libraries()
    return ctypes.CDLL(str(LIBRARY))
