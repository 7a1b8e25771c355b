"""Checks that #include lines point one way. Run it in the repository's root."""

import re
import sys
from fnmatch import fnmatch
from pathlib import Path

# A folder of common/ may include only itself and those of earlier layers.
LAYERS = [
    ["base"],
    ["settings", "wire", "fold"],
    ["io"],
    ["device", "command", "report"],
    ["model"],
]
LAYER_OF = {f"common/{name}": number for number, names in enumerate(LAYERS) for name in names}

# A service may include itself, common/, and these.
PUBLIC_HEADERS = {"services/worker/reknit.h", "services/drill/drill.h"}

# The protocol's decisions, which the simulator runs: all of a service but its shell.
SHELLS = {
    "services/buffers": ["main.c", "plugin*"],
    "services/membership": [
        "main.c",
        "checkpoints.*",
        "documents.*",
        "history.*",
        "journal.*",
        "summary.*",
        "*/*",
    ],
    "services/reducer": ["main.c", "archive.*", "desk.c", "gpu.c", "peers.c", "shell.h"],
}
WORKER_CORE = ["attendance.*", "core*", "minute_book.*", "reknit.h", "tasks.c"]
PURE_FOLDERS = {f"common/{name}" for name in ["base", "settings", "wire", "fold", "model"]}
# The table of a device is pure, and a core is handed one that is open.
DEVICE_TABLE = "common/device/device.h"
SYSTEM_IO = re.compile(r"(dirent|fcntl|netdb|poll|time|unistd|zmq|net.*/.*|sys/(?!param).*)\.h")

SHORT_NAMES = {"reknit.h": "services/worker/reknit.h", "wire.pb-c.h": "common/wire/wire.proto"}
INCLUDE = re.compile(r'\s*#\s*include\s*(?:"(.*?)"|<(.*?)>)')


def folder_of(path):
    return "/".join(path.split("/")[:2])


def is_pure(path):
    folder = folder_of(path)

    def is_among(patterns):
        return any(fnmatch(path, f"{folder}/{pattern}") for pattern in patterns)

    if folder in SHELLS:
        return not is_among(SHELLS[folder])
    if folder == "services/worker":
        return is_among(WORKER_CORE)
    return folder in PURE_FOLDERS or path == DEVICE_TABLE


def objection(path, header):
    """Why the file may not include this header of the project's, or None."""
    own, other = folder_of(path), folder_of(header)
    if is_pure(path) and not is_pure(header):
        return "code that has no I/O includes only its like"
    if own == other:
        return None
    if own.startswith("common/"):
        is_below = LAYER_OF.get(other, len(LAYERS)) < LAYER_OF.get(own, 0)
        return None if is_below else f"{other} is not in a layer below {own}"
    is_shared = other in LAYER_OF or header in PUBLIC_HEADERS
    return None if is_shared else "a service includes only itself, common/ and public headers"


def findings(file):
    path = file.as_posix()
    for number, line in enumerate(file.read_text().splitlines(), 1):
        ours, system = found.groups() if (found := INCLUDE.match(line)) else (None, None)
        if ours and (why := objection(path, SHORT_NAMES.get(ours, ours))):
            yield f"{path}:{number}: {ours}: {why}"
        if system and is_pure(path) and SYSTEM_IO.fullmatch(system):
            yield f"{path}:{number}: {system}: this code has no clock, socket or file"


def main():
    files = [file for top in ["common", "services"] for file in sorted(Path(top).rglob("*"))]
    sources = [file for file in files if file.suffix in {".c", ".h", ".cu"}]
    return "\n".join(finding for file in sources for finding in findings(file)) or 0


if __name__ == "__main__":
    sys.exit(main())
