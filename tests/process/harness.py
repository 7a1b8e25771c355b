"""Runs real jobs: starts them, follows their history, signals their processes, and judges them.

Nothing here needs pytest. TEST_BUILD names the build folder.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import safetensors

ROOT = Path(__file__).resolve().parents[2]
BUILD = (ROOT / os.environ.get("TEST_BUILD", "build")).resolve()
REKNIT = BUILD / "bin" / "reknit"

# Only a test that is going to fail waits this long.
DEADLINE_S = float(os.environ.get("TEST_DEADLINE_S", "60"))

# A job that never ends by itself, so that no machine is too fast for the faults. See Job.stop.
ENDLESS = {"steps": 10**9}


def reknit(*arguments, **options):
    """Runs a command to its end."""
    command = [REKNIT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, **options)


def wait_until(look, what):
    """Returns the first true value of look()."""
    deadline = time.monotonic() + DEADLINE_S
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {DEADLINE_S:g} s in vain for {what}")
        time.sleep(0.005)
    return found


def process_stat(pid):
    """The fields of /proc/PID/stat from the third, the state, on. Empty if it has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def read_tensors(checkpoint):
    """Each tensor's type, shape and bytes, by name."""
    return dict(safetensors.deserialize(checkpoint.read_bytes()))


def matches(event, **fields):
    """A wanted field may be a value, a function that tests it, or a part of a text."""

    def fits(value, wanted):
        if callable(wanted):
            return wanted(value)
        return wanted in value if isinstance(wanted, str) else wanted == value

    return all(key in event and fits(event[key], wanted) for key, wanted in fields.items())


def as_job_file(settings):
    """From {"workers.count": 2} to JSON, which is YAML too."""
    nested = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return json.dumps(nested, indent=2, default=str) + "\n"


class Job:
    """One `reknit run`. Its job file, its output and its run directory are in `folder`, so a second
    Job with the same folder resumes the first. `wrapper` is a command that executes its arguments.
    """

    def __init__(
        self, folder, settings, command=(), *, join=None, flags=(), wrapper=(), environment=None
    ):
        self.folder, self.settings, self.command = Path(folder), dict(settings), list(command)
        self.directory, self.file = self.folder / "run", self.folder / "job.yaml"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.file.write_text(as_job_file(settings))
        self.forget_history()
        self.mark()

        arguments = ["setpriv", "--pdeathsig", "KILL", *wrapper]
        arguments += [REKNIT, "run", self.file, "--dir", self.directory, *flags]
        arguments += ["--join", join] if join else []
        with open(self.folder / "stdout", "w") as out, open(self.folder / "stderr", "w") as err:
            # Everything that the run starts stays in this session, which is how it is found again.
            self.process = subprocess.Popen(
                [*arguments, "--", *command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=os.environ | (environment or {}),
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for pid in self.living():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    # ---- What it has written

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    @property
    def summary(self):
        return json.loads((self.directory / "summary.json").read_text())

    def log(self, name):
        return (self.directory / "logs" / f"{name}.log").read_text()

    def checkpoint(self, step):
        return self.directory / "checkpoints" / f"step-{step}.safetensors"

    def checkpoint_steps(self):
        files = self.directory.glob("checkpoints/step-*.safetensors")
        return sorted(int(file.stem.removeprefix("step-")) for file in files)

    def describe(self):
        """For the reader of a failure."""
        events = [json.dumps(event) for event in self.history() if event["event"] != "commit"]
        logs = sorted(self.directory.glob("logs/*"))
        tails = [f"{log.name}: {log.read_text(errors='replace')[-1000:]}" for log in logs]
        return "\n".join([f"--- {self.folder}", self.stdout, self.stderr, *events[-30:], *tails])

    # ---- Its history

    def forget_history(self):
        """For when the file has been deleted."""
        self._history, self._bytes_read, self._cursor = [], 0, 0

    def history(self):
        with (
            contextlib.suppress(FileNotFoundError),
            open(self.directory / "history.jsonl", "rb") as file,
        ):
            file.seek(self._bytes_read)
            whole, newline, _ = file.read().rpartition(b"\n")
            self._bytes_read += len(whole + newline)
            self._history += map(json.loads, whole.splitlines())
        return self._history

    def events(self, name, /, **fields):
        return [e for e in self.history() if e["event"] == name and matches(e, **fields)]

    def last(self, name):
        return next((e for e in reversed(self.history()) if e["event"] == name), None)

    def mark(self):
        """From now on, wait_for looks only at what has yet to happen."""
        self._cursor = len(self.history())

    def wait_for(self, name, /, **fields):
        """The first such event since the last mark, or since the last event waited for."""

        def look():
            running = self.process.poll() is None
            history = self.history()
            while self._cursor < len(history):
                event = history[self._cursor]
                self._cursor += 1
                if event["event"] == name and matches(event, **fields):
                    return event
            assert running, f"the run ended with no {name} {fields}"
            return None

        return wait_until(look, f"{name} {fields}")

    def wait_for_workers(self, count, **fields):
        """Waits for a new commit by this many workers, and returns the plan that they follow."""

        def look():
            self.mark()
            generation = self.wait_for("commit")["generation"]
            plan = self.last("plan")
            fits = plan["generation"] == generation and len(plan["workers"]) == count
            return plan if fits and matches(plan, **fields) else None

        return wait_until(look, f"a commit by {count} workers")

    # ---- Its processes

    def status(self):
        """Empty until the run has made its directory."""
        return json.loads(reknit("status", self.directory, "--json").stdout or "{}")

    def address(self):
        """Where other hosts join."""
        return wait_until(self.status, "the run to start")["membership"]

    def processes(self, role=None):
        """Process ids by name."""
        listed = self.status().get("processes", [])
        return {p["name"]: p["pid"] for p in listed if role in (None, p["role"])}

    def signal(self, number, *names):
        """Signals these processes all at once, marks the history, and returns their ids."""

        def look():
            pids = self.processes()
            alive = all(name in pids and self._owns(pids[name]) for name in names)
            return [pids[name] for name in names] if alive else None

        pids = wait_until(look, f"{names} to run")
        self.mark()
        self.signalled_at = time.time()
        for pid in pids:
            os.kill(pid, number)
        return pids

    def _owns(self, pid):
        stat = process_stat(pid)
        return bool(stat) and stat[0] != "Z" and int(stat[3]) == self.process.pid

    def living(self):
        return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and self._owns(pid)]

    def reload(self, settings=None):
        overrides = [f"--set={key}={value}" for key, value in (settings or {}).items()]
        return reknit("reload", self.directory, *overrides)

    # ---- Its end

    def wait(self, status=0):
        """Waits for the run to exit, with this status and no process left."""
        wait_until(lambda: self.process.poll() is not None, "the run to end")
        assert self.process.returncode == status, f"exit {self.process.returncode}: {self.stderr}"
        if status == -signal.SIGKILL:
            wait_until(lambda: not self.living(), "the orphans to die")
        assert not self.living(), "processes were left behind"
        return self

    def stop(self):
        """Stops the job with SIGTERM, and returns the step that it has put in a checkpoint."""
        self.process.terminate()
        return self.wait().last("stopped")["step"]

    def assert_no_crash(self):
        """A process that crashes is replaced, and the digest would never tell."""
        fates = r"^.* (?:was killed by (?!SIGKILL|SIGTERM)|exited with status [1-9]).*$"
        crashes = re.findall(fates, self.stdout, re.MULTILINE)
        assert not crashes, crashes

    def assert_undisturbed(self, workers):
        """This many workers did every step, and none was interrupted."""
        assert {len(plan["workers"]) for plan in self.events("plan")} == {workers}
        assert not self.events("recovered")

    def assert_each_step_once(self, last, first=1):
        steps = [commit["step"] for commit in self.events("commit")]
        assert steps == list(range(first, last + 1)), "steps were skipped or repeated"

    def assert_same_state(self, reference):
        """Compares its last checkpoint with that of a job that has finished."""
        step, digest = reference.summary["steps"], reference.summary["digest"]
        assert matches(self.last("checkpoint"), step=step, digest=digest), "another digest"
        assert read_tensors(self.checkpoint(step)) == read_tensors(reference.checkpoint(step))
        assert self.last("stopped") or self.summary["digest"] == digest
