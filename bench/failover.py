"""Killed PyTorch workers.

Four workers train one small network. Three times, ten seconds apart, one of them kills itself
between forward and backward, and is replaced. An outage lasts until any worker has applied that
step's update. Goodput is the batches trained each second from the first kill on, and its percentage
is of that same run's rate before. It includes what starting a replacement takes from the survivors'
cores.

Each contender runs once, in turn. torchrun polls every 10 ms, and finds a checkpoint from just
before the kill. `reknit launch` runs that same script, and restarts all ranks. A script with a
`Loop` runs with `workers.on_failure` at `replace`, where the others wait for the dead rank's
replacement, and at `shrink`. Otherwise reknit has its defaults. Where it has a fork server,
measuring begins once that has imported PyTorch. torchft reduces one flat gradient over Gloo, and
tuned it has timeouts of 50 ms. With its default timeouts an outage can last a minute, so that is
tried only once. The ranks of both have SCHED_BATCH and stay on one core, which Gloo is faster with.
"""

import contextlib
import os
import statistics
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from frame.running import REKNIT, Program, scratch
from frame.tables import Row, Table, at_least, at_most, ratio
from pytorch_ranks import ONE_THREAD, OUR_WAYS, under_reknit

WORKER = [sys.executable, Path(__file__).with_name("failover_worker.py")]
WORKERS = 4
WARM_UP_STEPS, CALM_STEPS = 30, 200
KILLS, PERIOD_S, PATIENCE_S, POLL_S = 3, 10, 90, 0.02
TORCHRUN, TUNED, UNTUNED = "torchrun", "torchft, tuned", "torchft, default"
JOB, LAUNCH = OUR_WAYS["job"], "reknit launch"
SHRINK, REPLACE = (f"{OUR_WAYS['loop']}, {policy}" for policy in ("shrink", "replace"))
OUR_ROWS, WARM_START_ROWS = (JOB, SHRINK, REPLACE, LAUNCH), (REPLACE, LAUNCH)
LEADS = {TORCHRUN: 50, TUNED: 2}
MIN_RESTART_SPEEDUP, MAX_REPLACEMENT_MS = 10, 500


class Event(NamedTuple):
    step: int
    batches: int
    seconds: float


class Trial(contextlib.ExitStack):
    """A job under way. A launch that has no launcher to replace its worker is started again."""

    def begin(self, launcher):
        self.folder = self.enter_context(scratch())
        (self.folder / "events").touch()
        self.log = self.enter_context((self.folder / "events").open())
        self.updates, self.kills = {}, []
        self.launches = [(c, ONE_THREAD | own) for c, own in launcher(self)]
        self.programs = [self.enter_context(Program(*launch)) for launch in self.launches]

    def _attend(self):
        for event, step, batches, seconds in map(str.split, self.log.readlines()):
            noted = Event(int(step), int(batches), float(seconds))
            if event == "kill":
                self.kills.append(noted)
            else:
                self.updates.setdefault(noted.step, noted)
        for index, program in enumerate(self.programs):
            if status := program.process.poll():
                if status > 0:
                    raise program.failure(f"ended with status {status}")
                self.programs[index] = self.enter_context(Program(*self.launches[index]))

    def run_until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if time.monotonic() > deadline:
                raise self.programs[0].failure("has stopped training")
            time.sleep(POLL_S)
            self._attend()

    def wait_for_fork_server(self):
        log = self.folder / "run/logs/fork-server.log"
        self.run_until(lambda: log.exists() and "is ready" in log.read_text())
        self.updates.clear()

    def kill_one(self, period_s):
        count = len(self.kills)
        (self.folder / "doom").touch()
        self.run_until(lambda: len(self.kills) > count and self.kills[-1].step in self.updates)
        self.run_until(lambda: time.monotonic() > self.kills[-1].seconds + period_s)

    def figures(self):
        updates = list(self.updates.values())
        calm = updates[WARM_UP_STEPS : WARM_UP_STEPS + CALM_STEPS]
        troubled = [update for update in updates if update.step >= self.kills[0].step - 1]
        return {
            "step": 1e3 * statistics.median(b.seconds - a.seconds for a, b in pairwise(calm)),
            "outage": [1e3 * (self.updates[k.step].seconds - k.seconds) for k in self.kills],
            "rate": batch_rate(troubled),
            "percent": 100 * batch_rate(troubled) / batch_rate(calm),
        }


def batch_rate(updates):
    return sum(u.batches for u in updates[1:]) / (updates[-1].seconds - updates[0].seconds)


def reknit(way, settings, trial):
    return [(under_reknit(trial.folder, WORKERS, [*WORKER, trial.folder, way], settings), {})]


def launch_with_reknit(trial):
    command = [REKNIT, "launch", "--dir", trial.folder / "run", f"--nproc-per-node={WORKERS}"]
    return [
        ([*command, "--max-restarts=100", "--no-python", *WORKER, trial.folder, "torchrun"], {})
    ]


def torchrun(trial):
    run = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={WORKERS}"]
    run += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run += ["--max-restarts=100", "--monitor-interval=0.01", "--no-python"]
    return [([*run, *WORKER, trial.folder, "torchrun"], {})]


def torchft(heartbeat_ms, timeout_ms, trial, **timeouts):
    os.environ["RUST_LOG"] = "ERROR"  # or it writes ten lines a step
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=WORKERS - 1, **timeouts)
    trial.callback(lighthouse.shutdown)
    address = "http://127.0.0.1:" + lighthouse.address().rpartition(":")[2]
    worker = [*WORKER, trial.folder, "torchft", address, heartbeat_ms, timeout_ms]
    return [(worker, {"RANK": rank, "WORLD_SIZE": WORKERS}) for rank in range(WORKERS)]


LAUNCHERS = {
    JOB: partial(reknit, "job", []),
    TORCHRUN: torchrun,
    LAUNCH: launch_with_reknit,
    REPLACE: partial(reknit, "loop", ["workers.on_failure=replace"]),
    SHRINK: partial(reknit, "loop", ["workers.on_failure=shrink"]),
    TUNED: partial(torchft, 10, 50, join_timeout_ms=50, quorum_tick_ms=5, heartbeat_timeout_ms=50),
}


def run_trial(launcher, kills, period_s, has_fork_server=False):
    with Trial() as trial:
        trial.begin(launcher)
        if has_fork_server:
            trial.wait_for_fork_server()
        trial.run_until(lambda: len(trial.updates) >= WARM_UP_STEPS + CALM_STEPS)
        for _ in range(kills):
            trial.kill_one(period_s)
        return trial.figures()


def outage_row(name, figures):
    own = figures[name]
    cells = {"Step, ms": own["step"], "Outage, ms": own["outage"], "Worst, ms": max(own["outage"])}
    row = Row(name, cells | {"Kills": len(own["outage"])})
    if name in OUR_ROWS:
        peers = [peer for peer in figures if peer not in OUR_ROWS]
        row.leads = {peer: ratio(figures[peer]["outage"], own["outage"]) for peer in peers}
    if name == LAUNCH:
        title = f"A restart of all ranks: {MIN_RESTART_SPEEDUP} times as fast as torchrun's"
        row.targets = [at_least(title, row.leads[TORCHRUN], MIN_RESTART_SPEEDUP)]
    elif name == REPLACE:
        title = f"The worst replacement of a rank: {MAX_REPLACEMENT_MS} ms"
        row.targets = [at_most(title, max(own["outage"]), MAX_REPLACEMENT_MS)]
    elif name in OUR_ROWS:
        beyond_ms = max(own["outage"]) - 2 * own["step"]
        row.targets = [at_most("The worst PyTorch outage: 20 ms beyond two steps", beyond_ms, 20)]
        row.targets += [
            at_least(f"A PyTorch outage: lead of {least} over {peer}", row.leads[peer], least)
            for peer, least in LEADS.items()
            if peer in figures
        ]
    return row


def goodput_row(name, figures):
    own = figures[name]
    row = Row(name, {"Batches a second": own["rate"], "Of its calm rate, %": own["percent"]})
    if name in OUR_ROWS:
        row.leads = {p: own["rate"] / figures[p]["rate"] for p in LEADS if p in figures}
    return row


def measure(quick):
    names = [JOB, TUNED] if quick else list(LAUNCHERS)
    kills, period_s = (1, 1) if quick else (KILLS, PERIOD_S)
    figures = {
        name: run_trial(LAUNCHERS[name], kills, period_s, name in WARM_START_ROWS) for name in names
    }
    if not quick:
        figures[UNTUNED] = run_trial(partial(torchft, 100, 60_000), 1, 0)
    yield Table("From a kill to the next update", [outage_row(name, figures) for name in figures])
    yield Table("Goodput under repeated kills", [goodput_row(name, figures) for name in names])
