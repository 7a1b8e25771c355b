"""A script's side of ddp_lab.Run: its options, the places where it is held, and its report."""

import json
import os
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
OPTIONS = json.loads(sys.argv[2])
NAME = os.environ["REKNIT_RUN_WORKER"]
# How often this worker has begun the script before.
with open(FOLDER / f"lives {NAME}", "ab") as lives:
    LIFE = lives.tell()
    lives.write(b".")


def place(name):
    """Waits here if the test has asked that of this worker, until it lets go."""
    hold = FOLDER / f"hold {NAME} {name}"
    if hold.exists():
        hold.with_name(f"at {NAME} {name}").touch()
        while hold.exists():
            time.sleep(0.002)


def note(*event):
    with open(FOLDER / "events", "a") as file:
        file.write(json.dumps([NAME, LIFE, *event]) + "\n")
