"""reknit's side, through its C interface."""

import itertools
import json
import secrets
import statistics

from frame.running import BUILD, REKNIT, Failure, run, run_together, scratch

TRAINER = BUILD / "bench" / "buckets-trainer"
PORT = 7400
# Left out, as by `reknit bench allreduce`: page faults, a rebuild, and the verifying.
WARM_UP_STEPS, COOL_DOWN_STEPS = 5, 2
PLAIN_JOB = {
    "workers.restart": False,
    "custom.tensors": 1,
    "custom.used_one_in": 1,
    "custom.backward_us": 0,
    "custom.order": "best",
}


def time_bench(case, steps, encrypted=True):
    options = {
        "bytes": case.size,
        "workers": case.workers,
        "hosts": case.hosts,
        "tensors": case.tensors,
        "shares": case.shares,
        "dtype": case.dtype,
    }
    command = [REKNIT, "bench", "allreduce", "--json"]
    command += [f"--{name}={value}" for name, value in options.items()]
    command += [f"--set=steps={WARM_UP_STEPS + steps + COOL_DOWN_STEPS}"]
    command += [f"--set=network.encrypt_tensors={json.dumps(encrypted)}"]
    return json.loads(run(command))["median_ms"]


def between_commits_ms(directory):
    history = (directory / "history.jsonl").read_text().splitlines()
    commits = [event for event in map(json.loads, history) if event["event"] == "commit"]
    timed = commits[WARM_UP_STEPS - 1 : -COOL_DOWN_STEPS]
    if timed[0]["generation"] != timed[-1]["generation"]:
        raise Failure("a swap disturbed a job's timed steps")
    return 1e3 * statistics.median(b["time"] - a["time"] for a, b in itertools.pairwise(timed))


def time_trainer(settings, steps, places=(([], []),)):
    """Runs buckets_trainer.c. Each place is a run: what precedes its command, and its options."""
    with scratch() as folder:
        job, secret = folder / "job.yaml", folder / "secret"
        secret.touch(0o600)
        secret.write_text(secrets.token_urlsafe())
        own = {"steps": WARM_UP_STEPS + steps + COOL_DOWN_STEPS, "network.secret_file": str(secret)}
        job.write_text(json.dumps(PLAIN_JOB | own | settings))
        launches = [
            ([*prefix, REKNIT, "run", job, "--dir", folder / str(i), *options, "--", TRAINER], {})
            for i, (prefix, options) in enumerate(places)
        ]
        said = "".join(run_together(launches))
        if "exited with" in said or "was killed" in said:
            raise Failure(f"a worker of this job failed: {settings}\n{said}")
        return between_commits_ms(folder / "0")


def time_across_namespaces(case, steps, encrypted=True):
    head, other = case.namespaces
    settings = {
        "workers.count": case.workers,
        "workers.min": case.ranks,
        "batch.shares": case.ranks,
        "custom.elements": case.size // 4,
        "network.port": PORT,
        "network.encrypt_tensors": encrypted,
    }
    places = [
        (head.prefix(), [f"--set=network.listen={head.address}"]),
        (other.prefix(), [f"--join={head.address}:{PORT}"]),
    ]
    return time_trainer(settings, steps, places)
