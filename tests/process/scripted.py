"""Jobs of the trainer that tests/trainers/scripted/scripted.h describes."""

import json
from signal import SIGKILL

from harness import BUILD, as_job_file, reknit, wait_until
from lab import COMMON

SCRIPTED = BUILD / "tests" / "scripted-trainer"

# Workers before and after.
SWAPS = {"undisturbed": (2, 2), "shrink": (2, 1), "grow": (1, 2), "same": (2, 2)}


def parameters(count, shape=2):
    return "".join(f"param p{i} F32 {shape}\n" for i in range(count))


def backward(*order, value=1):
    return " ".join(f"p{i}={value}" for i in order)


def step(*order, swap=False):
    """Both shares go in this order, and every gradient that they give comes to 4."""
    half = len(order) // 2
    second = [backward(*order[:half], value=6), "SWAP" * swap, backward(*order[half:], value=6)]
    return f"step {backward(*order, value=2)} | {' '.join(second)}\n"


def numbers(texts):
    """None if absent, and one number for a tensor whose elements are equal."""
    values = texts and [float(text) for text in texts]
    return values[0] if values and len(set(values)) == 1 else values


class Scripts:
    """Runs a script as a job of two shares, and reads what its workers saw."""

    def __init__(self, lab, swap="undisturbed"):
        self.lab, self.swap = lab, swap
        self.job = None

    def write(self, script, name="script"):
        """Returns the settings of a job that follows it."""
        script = script.replace("SWAP", "" if self.swap == "undisturbed" else "{ pause }")
        lines = [line.strip() for line in script.splitlines() if line.strip()]
        (self.lab.folder / name).write_text("\n".join(lines) + "\n")
        return COMMON | {
            "steps": sum(line.startswith("step") for line in lines),
            "batch.shares": 2,
            "workers.count": SWAPS[self.swap][0],
            "workers.restart": False,
            "custom.folder": self.lab.folder,
            "custom.script": name,
        }

    def start(self, script, settings=None, **options):
        self.job = self.lab.start(self.write(script) | (settings or {}), [SCRIPTED], **options)
        return self.job

    def run(self, script, settings=None, *, swap_after=None):
        """Returns each step's gradients. The swap waits for an event named `swap_after`."""
        job = self.start(script, settings)
        guest = self.disturb(swap_after) if self.swap != "undisturbed" else None
        job.wait().assert_no_crash()
        if guest:
            guest.wait().assert_no_crash()
        job.assert_each_step_once(job.settings["steps"])
        assert len(job.last("plan")["workers"]) == SWAPS[self.swap][1]
        return [self.gradients(step) for step in range(1, job.settings["steps"] + 1)]

    def disturb(self, swap_after):
        """The whole swap happens while one worker stands at its place in the script."""
        job, paused, guest = self.job, self.lab.folder / "paused", None
        standing = wait_until(lambda: paused.exists() and paused.read_text().strip(), "the pause")
        if swap_after:
            wait_until(lambda: job.events(swap_after), swap_after)
        if self.swap == "shrink":
            (victim,) = set(job.last("plan")["workers"]) - {standing}
        elif self.swap == "same":
            (victim,) = job.processes("reducer")
        else:
            guest = self.lab.join(job)
            wait_until(lambda: len(self.pids()) == 2, "the guest to start")
            (victim,) = job.processes("buffers")
        job.signal(SIGKILL, victim)
        # A newcomer waits for the step's end, or for a fault that comes after its reducer knows it.
        while len(job.wait_for("plan")["workers"]) != SWAPS[self.swap][1]:
            if self.swap == "grow":
                job.signal(SIGKILL, victim)
        paused.unlink()
        return guest

    def notes(self):
        whole = (self.lab.folder / "notes").read_text().rpartition("\n")[0]
        return [json.loads(line) for line in whole.splitlines()]

    def pids(self):
        return {note["pid"] for note in self.notes()}

    def by_worker(self, step):
        return {note["pid"]: note["tensors"] for note in self.notes() if note.get("step") == step}

    def seen(self, step, field, read=numbers):
        """By tensor. Every worker must have seen the same."""
        first, *others = (
            {name: read(tensor[field]) for name, tensor in tensors.items() if not tensor["ignored"]}
            for tensors in self.by_worker(step).values()
        )
        assert all(other == first for other in others), "the workers disagree"
        return first

    def gradients(self, step):
        return tuple(self.seen(step, "gradient").values())

    def offsets(self, step):
        """Bytes from the first of the step's results to each."""
        tensors = next(iter(self.by_worker(step).values()))
        addresses = {name: seen["address"] for name, seen in tensors.items() if seen["address"]}
        return {name: address - min(addresses.values()) for name, address in addresses.items()}

    def order(self, step):
        """The numbers of the parameters that have a result, as they lie in the buckets."""
        offsets = self.offsets(step)
        return [int(name.removeprefix("p")) for name in sorted(offsets, key=offsets.get)]

    def rebuilds(self):
        return sorted({event["seen_in_step"] for event in self.job.events("rebuild")})

    def plan(self, script, settings=None):
        file = self.lab.folder / "plan.yaml"
        file.write_text(as_job_file(self.write(script) | (settings or {})))
        return reknit("plan", file, "--", SCRIPTED)
