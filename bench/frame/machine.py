"""Records what a suite ran on."""

import datetime
import importlib.metadata
import json
import os
import platform
import subprocess

import psutil

from frame.running import ROOT, run

GIB = 1 << 30
CORES = len(os.sched_getaffinity(0))


def hardware():
    fields = json.loads(run(["lscpu", "--json"], {"LC_ALL": "C"}))["lscpu"]
    facts = {field["field"].rstrip(":"): field["data"] for field in fields}
    virtual = ", virtual" if "Hypervisor vendor" in facts else ""
    cache = f", {facts['L3'].partition(' (')[0]} of L3 cache" if "L3" in facts else ""
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    return (
        f"{CORES} cores of {facts['Model name']} ({platform.machine()}{virtual}){cache}, "
        f"{psutil.virtual_memory().total / GIB:.0f} GiB of memory, {system}"
    )


def peers():
    mpi = run(["mpirun", "--version"]).splitlines()[0].split()[-1]
    torch, torchft = map(importlib.metadata.version, ("torch", "torchft"))
    return f"Open MPI {mpi}, PyTorch {torch}, torchft {torchft}, Python {platform.python_version()}"


def commit():
    """The benchmark's own results do not count as a change. A source archive has no commit."""
    script = "git rev-parse --short HEAD && { git diff --quiet HEAD -- :!docs || echo changed; }"
    done = subprocess.run(script, shell=True, cwd=ROOT, capture_output=True, text=True, check=False)
    return ", ".join(done.stdout.split()) or "unknown"


def circumstances():
    date = datetime.date.today().isoformat()
    return {"date": date, "commit": commit(), "hardware": hardware(), "peers": peers()}
