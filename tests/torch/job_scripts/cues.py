"""Makes faults happen at a chosen line of a script. CUES holds, as JSON:

folder   where the run directory is, and the marks of what has happened
workers  how many make a full group
kill     the step in which a worker dies
lives    by step: its update waits until that many processes have announced themselves
hold     the step whose update waits for a file named `go`
brake    the step from which each update takes a second, so that a signal finds the job running
"""

import json
import math
import os
import signal
import time
from pathlib import Path

CUES = json.loads(os.environ["CUES"])
FOLDER = Path(CUES["folder"])


def first(name):
    """True once in the whole job."""
    try:
        (FOLDER / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die_once(name="killed"):
    if first(name):
        os.kill(os.getpid(), signal.SIGKILL)


def note(kind, value):
    with open(FOLDER / f"{kind}.notes", "a") as file:
        file.write(json.dumps(value) + "\n")


def wait_until(look):
    """The test has the deadline."""
    while not look():
        time.sleep(0.005)


def events(name):
    lines = (FOLDER / "run" / "history.jsonl").read_text().split("\n")[:-1]
    return [event for event in map(json.loads, lines) if event["event"] == name]


def announce():
    """This process is about to ask to join."""
    note("lives", os.environ["REKNIT_RUN_WORKER"])


def make_room(number):
    """A joiner comes in at the first commit after membership has heard of it."""
    for since, lives in CUES.get("lives", {}).items():
        if number == int(since):
            while (FOLDER / "lives.notes").read_text().count("\n") < lives:
                time.sleep(0.005)
        if number >= int(since) and len(events("plan")[-1]["workers"]) < CUES["workers"]:
            time.sleep(0.04 * 3 ** min(number - int(since), 3))


def in_share(step):
    if step.number == CUES.get("kill") and step.share == 1:
        die_once()


def in_update(step):
    if step.number >= CUES.get("brake", math.inf):
        time.sleep(1)
    if step.number == CUES.get("hold"):
        wait_until((FOLDER / "go").exists)
    make_room(step.number)
