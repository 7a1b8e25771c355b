"""Measures reknit beside its peers, and writes benchmarks.md, .svg and .json in docs/.

A suite is a module in this folder. Its docstring is its title and method, in Markdown, and its
`measure(quick)` yields tables. A run replaces the stored results of only the suites that it ran.
"""

import argparse
import ctypes
import dataclasses
import importlib
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil

from frame.machine import circumstances
from frame.page import page, summary, table_text
from frame.plot import plot
from frame.running import BUILD, ROOT, Failure, end, scratch

# In the order of the page.
SUITES = [
    "allreduce",
    "loopback",
    "gigabit",
    "interfaces",
    "buckets",
    "pytorch",
    "pytorch_memory",
    "failover",
    "recovery",
    "footprint",
    "scaling",
]
FORMAT_VERSION = 1
PR_SET_CHILD_SUBREAPER = 36
ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def load(folder):
    path = folder / "benchmarks.json"
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_text())
    except ValueError as error:
        sys.exit(f"{path} is not JSON: {error}")
    if not isinstance(stored, dict) or stored.get("version") != FORMAT_VERSION:
        sys.exit(f"{path} does not hold results of version {FORMAT_VERSION}")
    return stored["suites"]


def publish(folder, suites):
    suites = {name: suites[name] for name in SUITES if name in suites}
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / "benchmarks.json.new"
    draft.write_text(json.dumps({"version": FORMAT_VERSION, "suites": suites}, indent=1) + "\n")
    draft.replace(folder / "benchmarks.json")
    (folder / "benchmarks.md").write_text(page(suites))
    plot(suites, folder / "benchmarks.svg")


def shortened(digits):
    return float(f"{float(digits):.5g}")


def measure(name, quick):
    module = importlib.import_module(name)
    record, began = circumstances(), time.monotonic()
    tables = []
    for table in module.measure(quick):
        tables.append(json.loads(json.dumps(dataclasses.asdict(table)), parse_float=shortened))
        print(table_text(tables[-1]), end="\n\n", flush=True)
    seconds = round(time.monotonic() - began)
    return record | {"seconds": seconds, "method": module.__doc__, "tables": tables}


def measure_all(names, quick, folder):
    """Returns the results of the suites that did not fail."""
    stored, measured = load(folder), {}
    for name in names:
        print(f"## {name}\n", flush=True)
        try:
            measured[name] = measure(name, quick)
        except Failure as failure:
            print(failure, file=sys.stderr)
        except Exception:
            traceback.print_exc()
        else:
            publish(folder, stored | measured)
        finally:
            end(psutil.Process().children(recursive=True))
    return measured


def parse_options():
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--quick", action="store_true", help="a few rough rows, not put in docs/")
    parser.add_argument("--render", action="store_true", help="only redraw from stored results")
    parser.add_argument("--into", type=Path, metavar="DIR", help="in place of docs/")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite '{unknown[0]}': choose from {', '.join(SUITES)}")
    docs = ROOT / "docs"
    options.into = options.into or (BUILD / "bench" / "quick" if options.quick else docs)
    if options.quick and options.into.resolve() == docs:
        parser.error("quick results do not go into docs/")
    return options


def interrupt(*_):
    """Only once, so that a second Ctrl-C cannot cut the cleaning up short."""
    for number in ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main():
    options = parse_options()
    if options.render:
        publish(options.into, load(options.into) or sys.exit(f"{options.into} has no results"))
        return
    # A contender's orphans become our children, so that we can end them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    for number in ENDING_SIGNALS:
        signal.signal(number, interrupt)
    names = options.suites or SUITES
    with scratch() as folder:
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
        measured = measure_all(names, options.quick, options.into)
    if measured:
        print(f"{summary(measured)}\n\nThe page is {options.into / 'benchmarks.md'}")
    if failed := [name for name in names if name not in measured]:
        sys.exit(f"These suites failed, and their stored results stay: {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted. The suites that ended are stored.")
