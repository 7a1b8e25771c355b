"""`python -m reknit` is the `reknit` command, for when that is not on PATH."""

import os
import signal
import sys

from ._paths import COMMAND

# Python ignores these two, and the command would inherit that.
for number in signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(number, signal.SIG_DFL)
if sys.argv[1:2] == ["launch"]:
    os.environ.setdefault("PYTHON_EXEC", sys.executable)
os.execv(COMMAND, [str(COMMAND), *sys.argv[1:]])
