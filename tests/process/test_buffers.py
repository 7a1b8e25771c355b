"""Buffer policies through real jobs. Every state that any worker has seen is worked out again here,
from the formulas of docs/buffers.md, and must have the same bits."""

import fnmatch
import os
import signal
import struct
from pathlib import Path

import pytest

from harness import BUILD, ENDLESS, as_job_file, process_stat, read_tensors, reknit, wait_until
from lab import COMMON

TRAINER = BUILD / "tests" / "buffers-trainer"
FAULTY = BUILD / "tests" / "faulty-plugin.so"
MEDIAN = BUILD / "lib" / "reknit-median.so"

# In the trainer's order.
NAMES = [
    *("first.f", "mean.f", "sum.f", "sum.i", "delta.f", "delta.i", "min.f", "max.i", "every.f"),
    *("late.f", "idle.f", "plugin.f", "plugin.i"),
    *("bn.running_mean", "bn.running_var", "bn.num_batches_tracked"),
]
ELEMENTS = range(3)
# 26 samples in batches of 10 and 4 shares: uneven shares, and a short last batch.
SHARE_SIZES = [(3, 3, 2, 2), (3, 3, 2, 2), (2, 2, 1, 1)]
STEPS = 40  # by which sum.i has wrapped

RULES = [
    *({"match": f"{name}.*", "policy": name} for name in ("mean", "sum", "delta", "min", "max")),
    {"match": "local.*", "policy": "local"},
    {"match": "every.*", "policy": "mean", "every": 3},
    {"match": "late.*", "policy": "mean", "when": "before_forward"},
    {"match": "idle.*", "policy": "sum"},
    {"match": "bn.*", "policy": "batch_norm", "momentum": 0.25},
    {"match": "plugin.*", "policy": "plugin", "plugin": MEDIAN},
]
JOB = COMMON | {"steps": STEPS, "batch.size": 10, "batch.shares": 4, "buffers": RULES}


def with_plugin(path, argument="", **more):
    rule = {"match": "plugin.*", "policy": "plugin", "plugin": str(path), "argument": argument}
    return [*RULES[:-1], rule | more]


def start(lab, settings, **options):
    return lab.start(JOB | {"custom.folder": lab.folder} | settings, [TRAINER], **options)


# ---- What should happen


def is_whole(name):
    return name.endswith((".i", "tracked"))


def wrap(number):
    return (number + 2**63) % 2**64 - 2**63


def add_up(values):
    """In order: the builtin compensates for rounding."""
    total = -0.0
    for value in values:
        total += value
    return total


def tree_sum(values):
    return (values[0] + values[1]) + (values[2] + values[3])


def weighted_mean(values, weights, add=tree_sum):
    terms = [w * v if w else -0.0 for v, w in zip(values, weights, strict=True)]
    return add(terms) / add_up(weights)


def run_share(state, step, share, size, backward_from):
    own = {name: list(values) for name, values in state.items()}
    for index, name in enumerate(NAMES):
        if name == "idle.f" or (step + share + index) % 5 == 0:
            continue
        for j in ELEMENTS:
            draw = (step * 31 + share * 17 + size + index * 7 + j * 3) % 11 - 5
            old = own[name][j]
            own[name][j] = wrap(old + draw) if is_whole(name) else old * 0.75 + draw * 0.1
    if backward_from and step >= backward_from and share % 2:
        own["delta.i"][0] += 1000
    return own


def merge_element(rule, policy, committed, values, means, weights):
    match policy, committed:
        case "first", _:
            return values[0]
        case "mean", _:
            return weighted_mean(values, weights)
        case "sum", int():
            return wrap(sum(values))
        case "sum", _:
            return tree_sum(values)
        case "delta", int():
            return wrap(committed + sum(value - committed for value in values))
        case "delta", _:
            return committed + add_up(value - committed for value in values)
        case "min", _:
            return min(values)
        case "max", _:
            return max(values)
        case "batch_norm", _:
            centre = weighted_mean(means, weights, add_up)
            spread = weighted_mean([(m - centre) * (m - centre) for m in means], weights, add_up)
            return weighted_mean(values, weights, add_up) + spread / rule["momentum"]
    if Path(rule["plugin"]) == FAULTY:
        return values[-1]
    ranked = sorted(value for value, weight in zip(values, weights, strict=True) if weight)
    return ranked[int(float(rule.get("argument") or 0.5) * (len(ranked) - 1))]


def merge(rules, step, name, committed, shares, weights):
    rule = next((r for r in rules if fnmatch.fnmatch(name, r["match"])), {"policy": "first"})
    policy = "first" if step % rule.get("every", 1) else rule["policy"]
    if policy == "batch_norm":
        policy = {"bn.running_mean": "mean", "bn.num_batches_tracked": "first"}.get(name, policy)
    is_weighted = policy in ("mean", "batch_norm")
    counted = [s for s, weight in zip(shares, weights, strict=True) if weight or not is_weighted]
    if all(share[name] == committed for share in counted):
        return committed

    def column(buffer, j):
        return [share[buffer][j] for share in shares]

    return [
        merge_element(
            rule, policy, committed[j], column(name, j), column("bn.running_mean", j), weights
        )
        for j in ELEMENTS
    ]


def expected_states(last_step, rules_at, backward_from):
    """By step: the buffers and the loss."""
    states = [{name: [0 if is_whole(name) else 0.1] * len(ELEMENTS) for name in NAMES}]
    for step in range(1, last_step + 1):
        before, sizes = states[-1], SHARE_SIZES[(step - 1) % len(SHARE_SIZES)]
        weights = [size / sizes[0] if (step + i) % 7 else 0 for i, size in enumerate(sizes)]
        shares = [run_share(before, step, i, size, backward_from) for i, size in enumerate(sizes)]
        state = {n: merge(rules_at(step), step, n, before[n], shares, weights) for n in NAMES}
        states.append(state | {"loss": [weighted_mean(range(len(sizes)), weights)]})
    return states


def seen_states(lab):
    """Each as step, process id, its local buffer, and the state."""
    for line in (lab.folder / "states").read_text().splitlines():
        step, pid, local, loss, *rest = line.split()
        words = iter(rest)
        state = {
            name: [(int if is_whole(name) else float.fromhex)(next(words)) for _ in ELEMENTS]
            for name in NAMES
        }
        yield int(step), int(pid), int(local), state | {"loss": [float.fromhex(loss)]}


def judge(lab, job, last_step=STEPS, rules_at=None):
    rules_at = rules_at or (lambda _: job.settings["buffers"])
    expected = expected_states(last_step, rules_at, job.settings.get("custom.backward"))
    seen = list(seen_states(lab))
    assert {step for step, *_ in seen} == set(range(1, last_step + 1))
    for step, _, _, state in seen:
        assert state == expected[step], f"step {step}"
    saved = read_tensors(job.checkpoint(last_step))
    assert "local.i" not in saved
    for name in NAMES:
        form = "<3q" if is_whole(name) else "<3d"
        assert bytes(saved[name]["data"]) == struct.pack(form, *expected[last_step][name]), name


def shares_computed(lab):
    """By each worker, as its local buffer has counted them."""
    return [local for step, _, local, _ in seen_states(lab) if step == STEPS]


def held_worker(lab):
    held = lab.folder / "held"
    return int(wait_until(lambda: held.exists() and held.read_text(), "a share to stop"))


def let_go(lab):
    (lab.folder / "held").unlink()


# ---- Policies


@pytest.mark.parametrize(("hosts", "workers"), [(1, 1), (1, 3), (2, 2)])
def test_every_policy_gives_the_same_bits_anywhere(lab, hosts, workers):
    job = start(lab, {"hosts": hosts, "workers.count": workers}).wait()
    job.assert_no_crash()
    judge(lab, job)
    own_counts = shares_computed(lab)
    assert len(own_counts) == hosts * workers
    assert sum(own_counts) == 4 * STEPS, "a local buffer was merged, or put back"


def test_a_buffer_may_be_larger_than_a_frame(lab):
    job = start(lab, {"steps": 3, "hosts": 2, "custom.ballast": 3 << 20}).wait()
    ballast = bytes(read_tensors(job.checkpoint(3))["max.ballast"]["data"])
    assert ballast == bytes((3 << 20) - 4) + bytes([3] * 4)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"match": "sum.i", "policy": "mean"}, "sum.i, which is I64"),
        ({"match": "bn.running_var", "policy": "batch_norm"}, "for bn.running_mean"),
    ],
)
def test_an_impossible_pairing_is_refused_at_the_start(lab, rule, cause):
    job = start(lab, {"buffers": [rule]})
    wait_until(lambda: job.process.poll() is not None, "the run to end")
    assert job.process.returncode != 0
    assert cause in job.stderr
    assert not job.events("commit")


# ---- Timing


@pytest.mark.parametrize("when", ["after_forward", "before_forward"])
def test_a_merge_overlaps_backward_unless_told_to_wait(lab, when):
    called = lab.folder / "called"
    rules = with_plugin(FAULTY, f"fail 5 {called}", when=when)
    job = start(lab, {"workers.count": 1, "buffers": rules, "custom.hold": 5})
    held_worker(lab)
    if when == "after_forward":
        wait_until(called.exists, "the plug-in to be called during backward")
    else:
        assert not called.exists()
    let_go(lab)
    judge(lab, job.wait())
    assert called.exists()


@pytest.mark.parametrize("workers", [1, 4])
def test_a_buffer_that_changes_in_backward_is_never_lost(lab, workers):
    job = start(lab, {"workers.count": workers, "custom.backward": 6}).wait()
    judge(lab, job)
    job.assert_each_step_once(STEPS)
    assert 1 <= len(job.events("swap", reason="delta.i changed during backward")) <= workers
    assert sum(shares_computed(lab)) == 4 * STEPS


# ---- Swaps with a merge in flight


@pytest.mark.parametrize("workers_after", [2, 3, 4], ids=["shrink", "same", "grow"])
def test_a_worker_dies_after_its_buffers_have_left(lab, workers_after):
    settings = {"workers.count": 3, "workers.restart": workers_after > 2, "custom.hold": 5}
    job = start(lab, ENDLESS | settings | {"workers.min": min(workers_after, 3)})
    victim = held_worker(lab)
    if workers_after > 3:
        joined = lab.join(job, {"workers.count": 1})
        wait_until(lambda: joined.processes("worker"), "the new host's worker")
    os.kill(victim, signal.SIGKILL)
    job.wait_for_workers(workers_after)
    last_step = job.stop()
    job.assert_each_step_once(last_step)
    judge(lab, job, last_step)


@pytest.mark.parametrize("role", ["buffers", "reducer"])
def test_a_service_dies_with_buffers_in_flight(lab, role):
    job = start(lab, {"workers.count": 3, "custom.hold": 5})
    held_worker(lab)
    job.signal(signal.SIGKILL, *job.processes(role))
    job.wait_for("swap")
    let_go(lab)
    judge(lab, job.wait())
    job.assert_each_step_once(STEPS)


def test_a_reload_changes_the_policies_between_two_steps(lab):
    earlier = with_plugin(FAULTY, "first 0")
    job = start(lab, ENDLESS | {"workers.count": 3, "buffers": earlier})
    job.wait_for_workers(3)

    def reload(rules):
        job.file.write_text(as_job_file(job.settings | {"buffers": rules}))
        return job.reload()

    for rules, cause in [
        ([{"match": "sum.i", "policy": "mean"}, *RULES], "sum.i, which is I64"),
        ([{"match": "*.i", "policy": "max"}, *RULES], "local.i would stop being local"),
        ([{"match": "mean.f", "policy": "local"}, *RULES], "mean.f would become local"),
        (with_plugin(lab.folder / "absent.so"), "absent.so: No such file"),
    ]:
        refusal = reload(rules)
        assert refusal.returncode == 2
        assert cause in refusal.stderr

    assert reload(with_plugin(FAULTY, "second 0")).returncode == 0
    wait_until(lambda: "closed first" in job.log("buffers"), "the plug-in to be closed")

    later = [
        {"match": "mean.f", "policy": "max", "when": "before_forward"},
        {"match": "first.f", "policy": "delta", "every": 2},
        {"match": "late.f", "policy": "first"},
        *with_plugin(MEDIAN, "1"),
    ]
    assert reload(later).returncode == 0
    first_step = job.last("reload")["step"]
    job.wait_for("commit", step=lambda step: step > first_step + 5)
    judge(lab, job, job.stop(), lambda step: later if step >= first_step else earlier)


# ---- Plug-ins


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("fail", "it failed: the moon is full"),
        ("crash", "it crashed: Aborted"),
        ("exit", "it exited with status 7"),
        ("hang", "it did not answer within 500 ms"),
    ],
)
def test_a_broken_plugin_ends_the_job_by_name_and_loses_nothing(lab, fault, cause):
    lease = {"membership.lease": "1s"} if fault == "hang" else {}
    job = start(lab, {"buffers": with_plugin(FAULTY, f"{fault} 9")} | lease).wait(1)
    assert f"plug-in {FAULTY}: {cause}" in job.stderr
    assert "stopped with step 8 in a checkpoint" in job.stderr
    assert job.log("buffers").count(f"step 9: plug-in {FAULTY}: {cause}") == 2
    judge(lab, job, 8)

    mended = lab.resume(job, {"buffers": with_plugin(FAULTY, "sound 0")} | COMMON).wait()
    mended.assert_each_step_once(STEPS)
    judge(lab, mended)


def test_a_plugin_that_crashes_once_costs_nothing(lab):
    job = start(lab, {"buffers": with_plugin(FAULTY, f"crash 9 {lab.folder}/crashed")}).wait()
    assert (lab.folder / "crashed").exists()
    assert not job.events("recovered")
    judge(lab, job)


def test_a_hanging_plugin_dies_with_its_service(lab):
    job = start(lab, {"buffers": with_plugin(FAULTY, f"hang 9 {lab.folder}/hung")})
    wait_until((lab.folder / "hung").exists, "the plug-in to hang")
    service = job.processes()["buffers"]
    (child,) = (pid for pid in job.living() if process_stat(pid)[1:2] == [str(service)])
    os.kill(service, signal.SIGKILL)
    wait_until(lambda: child not in job.living(), "the plug-in to die")
    judge(lab, job.wait())


@pytest.mark.parametrize(
    ("path", "argument", "cause"),
    [
        (Path(__file__), "", "it cannot be loaded"),
        (BUILD / "lib" / "libreknit.so", "", "it defines no reknit_policy_v1"),
        (MEDIAN, "1.5", "it failed to open: the argument must be a quantile"),
    ],
    ids=["no library", "no plug-in", "bad argument"],
)
def test_a_plugin_that_cannot_start_is_named(lab, path, argument, cause):
    job = start(lab, {"buffers": with_plugin(path, argument)}).wait(1)
    assert f"plug-in {path}: {cause}" in job.stderr
    assert not job.events("commit")


def test_a_missing_plugin_is_refused_before_anything_starts(lab):
    job = start(lab, {"buffers": with_plugin("absent.so")}).wait(2)
    cause = f"plug-in {job.folder}/absent.so: No such file"
    assert cause in job.stderr
    assert not job.directory.exists()
    checked = reknit("check", job.file)
    assert checked.returncode == 2
    assert cause in checked.stderr


# ---- Deprecated variables


def test_a_deprecated_variable_warns_once_and_outlasts_a_reload(lab):
    job = start(lab, ENDLESS, environment={"PET_NPROC_PER_NODE": "3"})
    job.wait_for_workers(3)
    assert job.reload({"checkpoint.keep": 2}).returncode == 0
    assert "count: 3" in job.last("reload")["settings"]
    job.stop()
    logs = [log.read_text() for log in job.directory.glob("logs/*")]
    assert "".join([job.stdout, job.stderr, *logs]).count("PET_NPROC_PER_NODE is deprecated") == 1
