"""reknit drill: the shipped drills pass, and every check fails when it should."""

import json
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from harness import BUILD, REKNIT, ROOT, process_stat, reknit, wait_until

FLAWED = BUILD / "tests" / "flawed-trainer"
DRILLS = ROOT / "config" / "drills"
LIBRARY = sorted(path.stem for path in DRILLS.glob("*.yaml"))
JOB = {"steps": 40, "workers": {"count": 3}, "batch": {"size": 100, "shares": 4}}
KILL = {"at": {"step": 10}, "do": "kill", "target": "worker"}


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


class Drill:
    def __init__(self, file, directory, command=()):
        self.file, self.directory = file, directory
        self.result = reknit("drill", file, "--dir", directory, "--", *command)
        self.output = self.result.stdout + self.result.stderr
        assert self.result.returncode in (0, 1), self.output
        self.report = json.loads((directory / "report.json").read_text())
        self.checks = {check["name"]: check for check in self.report["checks"]}
        self.failures = {
            name: check["detail"]
            for name, check in self.checks.items()
            if check["status"] == "failed"
        }
        assert self.report["passed"] == (self.result.returncode == 0) == (not self.failures)
        for log in directory.glob("**/*.log"):
            assert "runtime error:" not in log.read_text(errors="replace"), log

    @property
    def history(self):
        return (self.directory / "run" / "history.jsonl").read_text()


@pytest.fixture
def drill(tmp_path):
    def run(command=(FLAWED,), **keys):
        file = tmp_path / "drill.yaml"
        file.write_text(json.dumps({"job": JOB, "faults": []} | keys))
        return Drill(file, tmp_path / "out", command)

    return run


def tampering(script):
    """A sound trainer, whose second worker runs the script in the run directory when it is done."""
    second = 'cd "$REKNIT_RUN_DRILL"; [ "$REKNIT_RUN_ORDINAL ${PWD##*/}" = "1 run" ] || exit 0'
    return ["sh", "-c", f'"$0" || exit; {second}; {script}', FLAWED]


# ---- The library

# What the job itself must have made of the fault.
TRACES = {
    "kill-worker": "has died",
    "crash-loop": "has died",
    "error-in-backward": "abandoned",
    "freeze": '"lost"',
    "hang": '"lost"',
    "preemption": '"left"',
    "join-and-leave": '"left"',
    "reload": '"reload"',
    "partition": '"lost"',
    "one-way-partition": "cannot hear",
    "connection-reset": '"recovered"',
    "flipped-bit": '"diverged"',
    "everything-dies": '"resume"',
    "torn-checkpoint": '"checkpoint_damaged"',
}
SANITIZED_TOO = ("interrupted-transfer", "one-way-partition", "connection-reset", "join-and-leave")
SANITIZED_TOO += ("torn-checkpoint", "error-in-backward", "flipped-bit", "straggler")


@pytest.mark.parametrize(
    "name",
    [n if n in SANITIZED_TOO else pytest.param(n, marks=pytest.mark.plain_only) for n in LIBRARY],
)
def test_the_library(name, tmp_path):
    done = Drill(DRILLS / f"{name}.yaml", tmp_path / "out")
    # expect.recovery is a duration, so its result depends on the machine's speed.
    assert set(done.failures) <= {"recovery"}, done.output
    assert TRACES.get(name, "") in done.history
    assert all(fault["time"] for fault in done.report["faults"])
    assert done.result.stdout.endswith(f"{tmp_path}/out/report.html\n")


def test_triggers(drill):
    faults = [
        {"at": {"every": 10, "phase": "commit"}, "do": "kill", "target": "reducer", "times": 2},
        {"at": {"time": "1ms"}, "do": "freeze", "target": "buffers", "for": "1ms"},
        {"at": {"every": "5ms"}, "do": "hang", "target": "worker", "for": "1ms", "times": 1},
        {"at": {"step": 7, "phase": "update"}, "do": "kill", "target": "worker-0-2"},
    ]
    done = drill(faults=faults)
    assert not done.failures, done.output
    fired = [(f["do"], f["target"], f["step"]) for f in done.report["faults"]]
    assert sorted(f for f in fired if f[0] == "kill") == [
        ("kill", "host-0", 10),
        ("kill", "host-0", 20),
        ("kill", "worker-0-2", 7),
    ]
    assert len(fired) == 5


def test_drills_run_in_parallel_and_share_a_reference(tmp_path):
    file = tmp_path / "drill.yaml"
    file.write_text(json.dumps({"job": JOB | {"seed": 1, "network.port": 7400}, "faults": [KILL]}))
    with ThreadPoolExecutor() as pool:
        drills = list(pool.map(lambda n: Drill(file, tmp_path / str(n), [FLAWED]), range(3)))
    again = Drill(file, tmp_path / "0", [FLAWED])
    assert not any(done.failures for done in [*drills, again])
    assert "(cached)" in again.output


def test_the_reference_is_one_worker_whatever_the_environment_says(drill, monkeypatch):
    monkeypatch.setenv("REKNIT_WORKERS_COUNT", "2")
    done = drill(job=JOB | {"seed": 2})
    assert "worker-0-1" in done.history and "worker-0-2" not in done.history
    assert "worker-0-1" not in (done.directory / "reference" / "history.jsonl").read_text()


def test_a_stale_reference_is_replaced_and_not_blamed(drill, tmp_path):
    seed = tmp_path / "seed"
    command = ["sh", "-c", f'exec "$0" "$(cat {seed})"', FLAWED]
    seed.write_text("undeclared")
    first = drill(command)
    seed.write_text("none")
    second = drill(command)
    assert "(cached)" in second.output
    assert not first.failures and not second.failures
    assert first.report["reference_digest"] != second.report["reference_digest"]


# ---- Every check can fail


def test_other_bits_name_the_step_the_tensor_and_the_replay(drill):
    error = {"at": {"step": 12}, "do": "error", "target": "worker"}
    done = drill([FLAWED, "remembers"], job=JOB | {"workers": {"count": 1}}, faults=[error])
    assert list(done.failures) == ["digest"]
    assert "in line after step 12," in done.failures["digest"]
    assert done.checks["deterministic"]["status"] == "passed"
    replay = shlex.split(done.report["replay"])
    assert replay == ["reknit", "drill", str(done.file), "--", str(FLAWED), "remembers"]


def test_a_trainer_that_is_not_deterministic_is_told_so(drill):
    done = drill([FLAWED, "unseeded"], faults=[KILL])
    assert list(done.failures) == ["deterministic"]
    assert "after step 5," in done.failures["deterministic"]
    assert done.checks["digest"]["status"] == "skipped"


def test_replicas_that_differ(drill):
    done = drill([FLAWED, "drifts"])
    assert "after step 5, line differs" in done.failures["replicas"]
    assert "diverged" in done.failures["outcome"]


SHARE = '"step":7,"generation":[0-9]*,"share":1,'
SAMPLE = f'/{SHARE}/s/"samples":\\[[0-9]*,'


@pytest.mark.parametrize(
    ("script", "check", "detail"),
    [
        (f"sed -i '/{SHARE}/d' ledger.jsonl", "samples", "nobody computed its share 1"),
        (f"sed -i '/{SHARE}/p' ledger.jsonl", "samples", "twice in one generation"),
        (f"sed -i '{SAMPLE}/\"samples\":[/' ledger.jsonl", "samples", "wrong number"),
        (f"sed -i '{SAMPLE}[0-9]*/\"samples\":[3,3/' ledger.jsonl", "samples", "second time"),
        ("sed -i '/\"step\":7,/p' history.jsonl", "commits", "7 was committed after step 7"),
        ("sed -i '/\"step\":7,/d' history.jsonl", "commits", "8 was committed after step 6"),
        ('sed -i \'s/"digest": *"/&0/\' summary.json', "digest", "do not all agree"),
    ],
)
def test_a_broken_record(drill, script, check, detail):
    done = drill(tampering(script))
    assert list(done.failures) == [check]
    assert detail in done.failures[check]


def test_expectations_that_are_not_met(drill):
    job = JOB | {"membership": {"lease": "100ms"}, "checkpoint": {"every": 0}}
    faults = [{"at": {"step": 5, "phase": "commit"}, "do": "kill_all"}]
    expect = {"recovery": "1ms", "steps_lost": 4, "goodput": 1, "at_least": {"slope": 9, "x": 0}}
    done = drill(job=job, faults=[*faults, KILL | {"do": "hang", "for": "1s"}], expect=expect)
    assert set(done.failures) == {"recovery", "steps lost", "goodput", "slope", "x"}


def test_a_job_that_was_to_stop(drill):
    assert list(drill(expect={"stop": "diverged"}).failures) == ["outcome"]


def test_a_fault_that_never_fires(drill):
    done = drill(faults=[KILL | {"at": {"step": 40, "phase": "reduce", "bucket": 9}}])
    assert list(done.failures) == ["faults fired"]
    assert done.report["faults"][0]["time"] is None


def test_a_trainer_that_cannot_run_alone(drill):
    done = drill(["sh", "-c", "echo no luck; exit 1"])
    assert "no luck" in done.failures["reference"]


def test_a_process_that_is_left(drill):
    escape = "setsid sh -c 'echo $$ >left; exec sleep 600' & until [ -s left ]; do sleep 0.01; done"
    done = drill(tampering(f"{escape}; kill -KILL $PPID"))
    assert "processes" in done.failures
    assert not process_stat(int((done.directory / "run" / "left").read_text()))


@pytest.mark.plain_only
def test_the_deadline(drill):
    done = drill(["sleep", "600"], deadline="200ms")
    assert "the deadline passed" in done.failures["reference"]


def test_nothing_outlives_a_drill_that_is_killed(tmp_path):
    file = tmp_path / "drill.yaml"
    file.write_text(json.dumps({"job": JOB, "faults": [KILL | {"do": "freeze", "for": "1h"}]}))
    command = [REKNIT, "drill", file, "--dir", tmp_path / "out", "--", FLAWED]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("freeze" in line for line in process.stdout)
            pids = [p["pid"] for p in json.loads((tmp_path / "out/run/processes.json").read_text())]
            busy = reknit("drill", file, "--dir", tmp_path / "out")
        finally:
            process.kill()
    assert busy.returncode == 2 and "in use" in busy.stderr
    assert len(pids) == 6
    wait_until(lambda: all(process_stat(pid)[:1] in ([], ["Z"]) for pid in pids), "their end")


# ---- Campaigns


@pytest.mark.plain_only
def test_a_campaign_that_finds_nothing(drill):
    job = JOB | {"membership": {"lease": "100ms"}, "checkpoint": {"every": 5}}
    done = drill(job=job, random={"seed": 5, "budget": "1m", "rounds": 2})
    assert "2 rounds" in done.checks["campaign"]["detail"]


def test_a_campaign_shrinks_a_planted_bug(drill, tmp_path):
    command = [FLAWED, "undeclared"]
    # Its first round has three faults, of which two bring a joiner.
    done = drill(command, random={"seed": 10, "budget": "1m"})
    assert "It still fails with 1\n" in done.output
    minimal = done.directory / "minimal.yaml"
    assert str(minimal) in done.report["replay"]
    assert minimal.read_text().count("- {at:") == 1
    assert "digest" in Drill(minimal, tmp_path / "replay", command).failures


# ---- Files


def test_names_stay_text(drill):
    name = "</script><b a=\"'&\x1b"
    done = drill(name=name)
    assert done.report["name"] == name
    assert "\x1b" not in done.output
    assert "<b a=" not in (done.directory / "report.html").read_text()
    assert ElementTree.parse(done.directory / "junit.xml").findall(".//testcase")


@pytest.mark.parametrize("file", sorted(DRILLS.rglob("*.yaml")), ids=lambda file: file.stem)
def test_check_prints_a_drill_that_means_the_same(file, tmp_path):
    first = reknit("check", file)
    assert first.returncode == 0, first.stderr
    (tmp_path / "printed.yaml").write_text(first.stdout)
    assert reknit("check", tmp_path / "printed.yaml").stdout == first.stdout


def faulty(fault):
    return f"job: {{steps: 9}}\nfaults:\n  - {{{fault}}}\n"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("job: {}\nfalts: []", ":2: falts: unknown key; the keys here are name, job, faults"),
        ("job:\n  steps: 5\n  wrokers: 2", ":3: wrokers: unknown key"),
        ("job: nowhere.yaml", ":1: job: "),
        ("job: {}\nfaults: 3", ":2: faults: expected a list"),
        ("job: {}\nfaults: [kill]", ":2: faults: expected a mapping"),
        ("job: {}\nexpect: {recovery: 5}", ":2: expect: recovery: "),
        ("job: {}\nexpect: {goodput: 90}", ":2: expect: goodput: expected a fraction"),
        ("job: {}\nrandom: {seed: 1}", ":2: random: a campaign needs a budget"),
        (faulty("at: {step: 1}"), ":3: faults: do: it is missing"),
        (faulty("at: {step: 1}, do: maim"), "kill_all, tear_checkpoint"),
        (faulty("at: {phase: lunch}, do: join"), 'phase: "lunch" is not one of forward, backward'),
        (faulty("do: join"), "at: say when"),
        (faulty("at: {step: 10}, do: join"), "after the job's last"),
        (faulty("at: {during: 1}, do: join"), "an earlier fault"),
        (faulty("at: {step: 1}, do: kill, target: boss"), "membership, donor, joiner, worker-0-0"),
        (faulty("at: {step: 1}, do: kill, target: worker-0-2"), "to worker-0-1"),
        (faulty("at: {step: 1}, do: hang, target: buffers, for: 1s"), "which takes worker"),
        (faulty("at: {step: 1}, do: freeze, target: worker"), "for: freeze needs it"),
        (faulty("at: {step: 1}, do: kill, target: worker, for: 1s"), "kill has no use for it"),
        (faulty("at: {phase: commit}, do: error, target: worker"), "one of: backward"),
        (faulty("at: {step: 1}, do: reset, target: host, peer: host-1"), "peer: "),
        (faulty("at: {step: 1}, do: reload, set: seed=1"), "leaves the bits"),
        (faulty("at: {step: 1}, do: reload, set: workers.count=many"), "workers.count: "),
    ],
)
def test_a_bad_file(text, complaint, tmp_path):
    file = tmp_path / "bad.yaml"
    file.write_text(text)
    for command in ("check", "drill"):
        result = reknit(command, file, cwd=tmp_path)
        assert result.returncode == 2
        assert result.stderr.startswith(f"reknit: {file}:") and result.stderr.count("\n") == 1
        assert complaint in result.stderr
    assert list(tmp_path.iterdir()) == [file]


def test_a_directory_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "run").mkdir()
    result = reknit("drill", DRILLS / "kill-worker.yaml", "--dir", tmp_path)
    assert result.returncode == 2 and "neither empty" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


# ---- Verdicts that must not be green


def test_a_stall_that_needs_no_swap_counts_as_a_recovery(drill):
    hang = {"at": {"step": 10}, "do": "hang", "target": "worker", "for": "400ms"}
    done = drill(faults=[hang], expect={"recovery": "100ms"})
    assert list(done.failures) == ["recovery"]


@pytest.mark.parametrize("text", ["", "job:\nfaults:\n", "job: {steps: 5}\n"])
def test_a_file_that_was_cut_short_is_refused_and_withdraws_the_last_verdict(drill, text):
    done = drill()
    done.file.write_text(text)
    assert reknit("drill", done.file, "--dir", done.directory).returncode == 2
    assert not (done.directory / "report.json").exists()
    assert (done.directory / "run" / "history.jsonl").exists()


@pytest.mark.parametrize("command", ["drill", "run"])
def test_children_that_a_shell_leaves_to_it_are_left_alone(tmp_path, command):
    file = tmp_path / "file.yaml"
    file.write_text(json.dumps({"job": JOB, "faults": [KILL]} if command == "drill" else JOB))
    # The reader speaks last, and only if it has lived to see the end of the output.
    script = 'exec "$@" > >(cat >/dev/null; echo survived)'
    arguments = ["bash", "-c", script, "bash", REKNIT, command, file, "--dir", tmp_path / "out"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "survived\n"), done.stderr
