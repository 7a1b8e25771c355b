"""example.py NAME [ARGUMENT]...: one of examples/pytorch/ as it is, with cues in its loop."""

import runpy
import sys
from pathlib import Path

import cues
import reknit

EXAMPLES = Path(__file__).resolve().parents[3] / "examples" / "pytorch"
plain_steps, plain_shares = reknit.Job.steps, reknit.Step.__iter__


def steps(*arguments, **options):
    loop = plain_steps(*arguments, **options)
    cues.announce()
    for step in loop:
        yield step
        cues.in_update(step)


def shares(step):
    for batch in plain_shares(step):
        yield batch
        cues.in_share(step)


reknit.Job.steps, reknit.Step.__iter__ = steps, shares
runpy.run_path(f"{EXAMPLES / sys.argv.pop(1)}.py", run_name="__main__")
