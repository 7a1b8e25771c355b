"""The model that a trainer declares: the initial sync, ties, what is ignored, and mismatches."""

import pytest

from harness import ENDLESS, read_tensors
from scripted import numbers, parameters, step


def test_initial_sync(scripts):
    script = """
        param trainable F32 2
        state frozen F32 2x2 1x2
        buffer statistics F32 2
        buffer count I64 1
        step trainable=2 | trainable=6 SWAP
        step trainable=2 | trainable=6
    """
    scripts.run(script)
    (start,) = set(scripts.seen(1, "value").values())
    assert len(scripts.pids()) == 2 and start in scripts.pids()
    expected = {"trainable": start - 4, "frozen": start, "statistics": start, "count": start}
    assert scripts.seen(2, "value") == expected


def test_a_tied_parameter_is_one_tensor(scripts):
    script = """
        param embedding F32 1
        tie head embedding
        step embedding+=1 embedding+=2 | embedding+=3 SWAP embedding+=4
    """
    assert scripts.run(script) == [(5,)]
    assert list(read_tensors(scripts.job.checkpoint(1))) == ["embedding"]


def test_ignored_tensors_stay_local(scripts):
    """DDP still reduces one that has no dot in its name, or that it is told of by another name."""
    script = """
        param kept F32 1
        param by_call F32 1
        ignore by_call
        param root F32 1
        param first_name F32 1
        tie its.alias first_name
        param known.by.this F32 1
        tie second_name known.by.this
        buffer known.buffer F32 1
        step kept=2 root=2 by_call=2 first_name=2 | kept=6 root=6 SWAP by_call=6 first_name=6
        step kept=2 known.by.this=2 | kept=6 known.by.this=6
    """
    assert scripts.run(script, {"ignore": ["root", "*.alias", "known.*"]}) == [(4,), (4,)]
    for pid, tensors in scripts.by_worker(2).items():
        local = [tensor for name, tensor in tensors.items() if name != "kept"]
        assert [(numbers(t["value"]), t["gradient"]) for t in local] == [(pid, None)] * 5
    assert list(read_tensors(scripts.job.checkpoint(2))) == ["kept"]


def test_a_pattern_that_matches_nothing_is_an_error(calm):
    """DDP accepts it, so a name that has gone stale is reduced after all."""
    job = calm.start(parameters(2) + step(1, 0), {"ignore": ["p1", "p0.original"]}).wait(2)
    assert 'ignore: "p0.original" matches no tensor' in job.stderr


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("state frozen F32 1", "no parameter to train"),
        ("param w F32 1\n ignore w", "no parameter to train"),
        ("param w I64 1", "w is I64, which cannot have a gradient"),
        ("param w F32 2x2 0x1", "w has strides that are negative or make its elements overlap"),
        ("param w F32 1\n tie w w", "w is declared twice"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(calm, model, cause):
    assert cause in calm.start(model + "\nstep |").wait(2).stderr


MODEL = """
    param w F16 3x2
    param embedding F32 4
    tie head embedding
    state frozen F32 2
    buffer count I64 1
    param local F32 1
    ignore local
    step w=2 embedding=1 | w=6 embedding=3 nap
"""
# An edit of the model, how that is described, and what the job has.
MISMATCHES = [
    ("param w", "param v", "parameter v F16[3, 2]", "parameter w F16[3, 2]"),
    ("F16", "BF16", "parameter w BF16[3, 2]", "parameter w F16[3, 2]"),
    ("3x2", "2x3", "parameter w F16[2, 3]", "parameter w F16[3, 2]"),
    ("3x2", "3x2 1x3", "parameter w F16[3, 2] with strides [1, 3]", "parameter w F16[3, 2]"),
    ("tie head embedding", "", "embedding F32[4]", "parameter embedding F32[4] tied to head"),
    ("frozen F32 2", "frozen F32 3", "state frozen F32[3]", "state frozen F32[2]"),
    ("state", "param", "parameter frozen F32[2]", "state frozen F32[2]"),
    ("I64", "F32", "buffer count F32[1]", "buffer count I64[1]"),
    ("ignore local", "", "parameter local F32[1]", "ignored local"),
    ("step", "param extra F32 1\n step", "parameter extra F32[1]", "metric unlogged F64[]"),
]


def test_a_mismatch_names_both_sides_and_leaves_the_job_unharmed(lab, calm):
    """DDP compares only counts, shapes and strides, and lets the other ranks time out."""

    def join(old, new):
        name = f"script-{len(lab.jobs)}"
        calm.write(MODEL.replace(old, new), name)
        return lab.join(head, {"custom.script": name, "workers.count": 1})

    head = calm.start(MODEL, ENDLESS)
    head.wait_for_workers(2)
    guests = [join(old, new) for old, new, _, _ in MISMATCHES]
    for guest, (_, _, theirs, ours) in zip(guests, MISMATCHES, strict=True):
        cause = f"{theirs} where the job has {ours}"
        assert cause in guest.wait(2).stderr
        assert head.events("refused", reason=cause)
    assert all(len(plan["workers"]) == 2 for plan in head.events("plan"))

    welcome = join("local F32 1", "local F64 7x7")
    head.wait_for_workers(3)
    last = head.stop()
    welcome.wait()
    head.assert_each_step_once(last)
    assert not head.events("recovered"), "no step was interrupted"
    updates = [note["tensors"] for note in calm.notes() if "step" in note]
    assert {numbers(tensors["w"]["gradient"]) for tensors in updates} == {4}
