"""What DDP's reducer does with gradients, and what it gets wrong. docs/ddp.md maps the features.

Most tests give a script to the scripted trainer, and run four times: undisturbed, and with the
group shrinking, growing or starting afresh where the script says SWAP.
Their numbers are PyTorch's on two ranks, except where a test says what PyTorch gives instead.
"""

import re
from math import inf

import pytest

from harness import read_tensors, wait_until
from lab import needs_namespace
from scripted import SWAPS, Scripts, backward, parameters, step

UNBUCKETED = {"reducer.bucket_size": 0}
# With parameters of 8 bytes, two to a bucket.
PAIRS = {"reducer.bucket_size": 16}


# ---- The mean


def test_gradients_are_averaged_in_their_own_type(scripts):
    """The sum is wider than f16, so 60000 twice does not overflow. Infinities pass, for scalers."""
    script = """
        param a F32 3
        param b F64 1
        param c F16 2
        param d BF16 1
        step a=2,inf,1 b=2e300 c=0.1,60000 d=2 | a=6,1,-inf b=6e300 SWAP c=0.1,60000 d=6
    """
    assert scripts.run(script) == [([4, inf, -inf], 4e300, [0.0999755859375, 60000], 4)]


def test_shares_are_weighted_and_one_without_data_is_left_out(scripts):
    """DDP's join, dividing by the ranks that are active."""
    script = """
        param p0 F32 1
        step p0=2 | p0=6
        step weigh:0 p0=100 | weigh:5 SWAP p0=6
        step weigh:3 p0=2 | p0=6
        step weigh:0 p0=2 | weigh:0 p0=6
    """
    assert scripts.run(script) == [(4,), (6,), (3,), (None,)]


def test_compression_rounds_to_bf16(scripts):
    script = "param p0 F32 2\n step p0=2,257 | p0=6,257 SWAP"
    assert scripts.run(script, {"reducer.compression": "bf16"}) == [([4, 256],)]


# ---- Buckets


def test_a_full_bucket_is_reduced_while_backward_runs(scripts):
    script = "step p3=2 p2=2 p1=2 p0=2 | p3=6 p2=6 { folded:p2 } SWAP p1=6 p0=6"
    assert scripts.run(parameters(4) + step(3, 2, 1, 0) + script, PAIRS) == [(4, 4, 4, 4)] * 2
    assert not scripts.rebuilds()


def test_gradients_are_views_of_their_bucket(scripts):
    """DDP packs them with no padding. Here each begins on a multiple of 32 elements."""
    script = """
        param p0 F32 2
        param p1 F32 3
        step p1+=1,2,3 p0+=2 | p1+=3,4,5 SWAP p0+=6
    """
    assert scripts.run(script) == [(4, [2, 3, 4])]
    assert scripts.offsets(1) == {"p1": 0, "p0": 128}


def test_one_reduction_for_each_gradient(scripts):
    """DDP leaves p1 as 1 and 3 in step 2, and gives (51, 8) and (8, 51) in step 3."""
    script = """
        step p1=1 p0=2 | p1=3 { folded:p1 } p0=6
        step more p1+=1 p0+=2 last p0+=2 | more p1+=3 p0+=6 last p0+=6
        step p0=2 p1=10 | p1=100 SWAP p0=6
    """
    gradients = scripts.run(parameters(2) + step(1, 0) + script, UNBUCKETED)
    assert gradients == [(4, 4), (4, 2), (8, 2), (4, 55)]


def test_a_list_of_bucket_sizes(scripts):
    """The first bucket is p4 alone, and the second has three."""
    script = f"step {backward(4, 3, 2, 1, 0, value=2)} | p4=6 {{ folded:p4 }} p3=6 p2=6 p1=6"
    script = parameters(5) + step(4, 3, 2, 1, 0) + script + " { folded:p1 } SWAP p0=6"
    assert scripts.run(script, {"reducer.bucket_size": [8, 24]}) == [(4,) * 5] * 2


def test_strided_parameters(scripts):
    script = """
        param columns F32 2x3 1x2
        param gaps F32 2x2 4x1
        param channels_last F32 2x3x2x2 12x1x6x3
        step columns=0 gaps+=0 channels_last=0 | columns=2,4,6,8,10,12 gaps+=2,4,6,8
        step columns+=2,4,6,8,10,12 gaps=0 | columns=0 SWAP gaps=2,4,6,8 channels_last=2,4,6,8
        step columns=0 | columns=0
    """
    columns, gaps = [1, 2, 3, 4, 5, 6], [1, 2, 3, 4]
    assert scripts.run(script)[:2] == [(columns, gaps, 0), (columns, gaps, gaps * 6)]
    assert scripts.seen(2, "memory") == {
        "columns": [1, 4, 2, 5, 3, 6],
        "gaps": gaps,
        "channels_last": [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4] * 2,
    }
    strides = {"columns": [1, 2], "gaps": [2, 1], "channels_last": [12, 1, 6, 3]}
    assert scripts.seen(2, "strides") == strides

    start = scripts.seen(1, "value")["columns"]
    trained = [start - 2 * gradient for gradient in columns]
    assert scripts.seen(3, "value")["columns"] == trained
    saved = read_tensors(scripts.job.checkpoint(3))["columns"]["data"]
    assert list(memoryview(saved).cast("f")) == trained


# ---- Rebuilding


def test_buckets_are_rebuilt_once_in_the_order_of_share_0(scripts):
    steady = f"step {backward(2, 0, 3, 1, value=2)} | {backward(3, 2, 1, 0, value=6)}"
    script = parameters(4) + "\n".join([steady, steady + " SWAP", *[steady] * 10])
    assert scripts.run(script, PAIRS) == [(4, 4, 4, 4)] * 12
    assert scripts.rebuilds() == [1]
    assert [scripts.order(step) for step in (1, 2, 12)] == [[3, 2, 1, 0], *[[2, 0, 3, 1]] * 2]


def test_a_rebuild_puts_unused_parameters_last(scripts):
    """DDP does not rebuild a graph that has them, unless it is declared static."""
    script = parameters(4) + step(2, 0, 1) + step(2, 0, 1, swap=True) + step(2, 0, 1) * 9
    gradients = scripts.run(script + step(2, 0, 1, 3), PAIRS)
    assert gradients == [(4, 4, 4, None)] * 11 + [(4, 4, 4, 4)]
    assert scripts.rebuilds() == [1]
    assert scripts.order(12) == [2, 0, 1, 3]


def test_buckets_are_rebuilt_again_when_the_order_changes_for_good(scripts):
    """DDP rebuilds once, and refuses a static graph that changes."""
    script = parameters(4) + step(2, 0, 3, 1, swap=True) + step(2, 0, 3, 1) + step(1, 3, 0, 2) * 20
    assert scripts.run(script, PAIRS) == [(4, 4, 4, 4)] * 22
    assert scripts.rebuilds() == [1, 10]
    assert [scripts.order(step) for step in (10, 11)] == [[2, 0, 3, 1], [1, 3, 0, 2]]


def test_a_graph_that_keeps_changing_is_rebuilt_only_once(scripts):
    restless = (step(1, 3, 0) * 7 + step(0, 1, 2, 3)) * 3
    gradients = scripts.run(parameters(4) + step(2, 0, 3, 1, swap=True) + restless, PAIRS)
    assert gradients[1:] == ([(4, 4, None, 4)] * 7 + [(4, 4, 4, 4)]) * 3
    assert scripts.rebuilds() == [1]


# ---- Unused parameters and passes


def test_unused_parameters_need_no_flag(scripts):
    script = """
        step p0=2 p1=4 | p0=6
        step p0=2 p1=1 p2=5 | p0=6 p1=1
        step p0=2 | p0=6 SWAP
        step |
    """
    gradients = scripts.run(parameters(3) + script)
    assert gradients == [(4, 2, None), (4, 1, 2.5), (4, None, None), (None, None, None)]


def test_shares_may_leave_out_different_buckets(scripts):
    """DDP adds different buckets together, and gives (4, 55, -) and (4, -, 55) in step 2."""
    script = """
        step p2=1 p0=2 | p2=3 p0=6
        step p1=10 p0=2 | p2=100 SWAP p0=6
    """
    assert scripts.run(parameters(3) + script, UNBUCKETED) == [(4, None, 2), (4, 5, 50)]


def test_passes_accumulate(scripts):
    script = "step more p0+=1 p0+=2 last p0+=3 | more p0+=10 SWAP p0+=20 last p0+=30"
    assert scripts.run(parameters(1) + script) == [(33,)]


def test_a_parameter_that_only_an_early_pass_uses(scripts):
    """Skipping unused buckets, DDP never sums p1. In step 3, where it is dropped, DDP fails."""
    script = """
        step more p1=2 last p0=1 | more p1=6 last p0=3
        step more p1=2 last p0=1 | more p1=6 last SWAP p0=3
        step more p1=2 p1=- last p0=1 | more p1=6 p1=- last p0=3
    """
    gradients = scripts.run(parameters(3) + script, UNBUCKETED)
    assert gradients == [(2, 4, None), (2, 4, None), (2, None, None)]


def test_a_gradient_that_comes_twice(scripts):
    """DDP drops the second without a word, and leaves p0 as 3 and 5."""
    twice = "step p0+=1 p2+=1 p1+=1 p0+=1 | p0+=3 p2+=3 {} p1+=3 p0+=3\n"
    script = parameters(4) + twice.format("") + twice.format("SWAP") + step(0, 1, 2, 3)
    assert scripts.run(script, PAIRS) == [(4, 2, 2, None)] * 2 + [(4, 4, 4, 4)]
    assert scripts.order(3) == [2, 1, 0, 3]


def test_a_late_gradient_costs_one_swap_and_is_then_held_back(calm):
    late = "step p1+=1 p0=2 | p1+=1 {} p1+=2 p0=6\n"
    script = parameters(2) + step(1, 0) + late.format("{ folded:p1 }") + late.format("") * 3
    assert calm.run(script, UNBUCKETED) == [(4, 4)] + [(4, 2)] * 4
    assert len(calm.job.events("swap", reason="after its bucket had left")) == 1


def test_a_late_gradient_may_be_absent(calm):
    script = parameters(2) + step(1, 0) + "step p1=- p0=2 | p1=6 { folded:p1 } p1=- p0=6"
    assert calm.run(script, UNBUCKETED) == [(4, 4), (4, None)]


def loopback_bytes(pid):
    with open(f"/proc/{pid}/net/dev") as devices:
        return int(re.search(r"lo:\s*(\d+)", devices.read())[1])


def test_absent_gradients_are_not_sent(calm):
    """In a network namespace of its own, whose loopback device counts only this job's bytes."""
    isolate = ["unshare", "--net", "sh", "-c", 'ip link set dev lo up && exec "$@"', "sh"]
    needs_namespace(isolate)
    elements = 20_000
    script = (
        f"param p0 F64 {elements}\n param p1 F32 1\n" + step(1) + "step { pause } p1=2 | p1=6\n"
    )
    script += step(1) + "step { pause } p1=2 | p1=6\n" + step(0, 1) + "step { pause } p1=2 | p1=6"
    job = calm.start(script, {"hosts": 2, "workers.count": 1}, wrapper=isolate)
    paused, totals = calm.lab.folder / "paused", []
    for _ in range(3):
        wait_until(paused.exists, "the pause")
        totals.append(loopback_bytes(job.process.pid))
        paused.unlink()
    job.wait()
    assert totals[1] - totals[0] < elements * 8 < (totals[2] - totals[1]) / 2
    assert [calm.gradients(step) for step in (3, 5)] == [(None, 4), (4, 4)]


# ---- A swap in every state

# What one share does while the other gives p2=2 p0=2, and the result.
STATES = {
    "after an error in backward": ("{ p2=100 p1=100 abandon pause } p0=6", (4, None, 1)),
    "with the used map half filled": ("p1=6 { pause } p0=6", (4, 3, 1)),
    "inside an accumulation": ("more p1+=6 p0+=1 { pause } p0+=2 last p0+=3", (4, 3, 1)),
    "before a late gradient": ("p2+=1 { folded:p2 pause } p2+=5 p0=6", (4, None, 4)),
    "after a late gradient": ("p2+=1 { folded:p2 } p2+=5 { pause } p0=6", (4, None, 4)),
}


@pytest.mark.parametrize("swap", list(SWAPS)[1:])
@pytest.mark.parametrize("share", [0, 1])
@pytest.mark.parametrize("state", STATES)
def test_a_swap_in_every_state(lab, state, share, swap):
    """A worker in share 0 keeps that share. One in share 1 loses it if the size changes."""
    words, expected = STATES[state]
    if (share, swap) == (0, "grow"):
        words = words.replace("folded:p2", "")  # no bucket leaves before a worker's last share
    middle = f"step p2=2 p0=2 | {words}\n" if share else f"step {words} | p2=2 p0=2\n"
    script = parameters(3) + step(2, 1, 0) + middle + step(0)
    assert Scripts(lab, swap).run(script, UNBUCKETED) == [(4, 4, 4), expected, (4, None, None)]


@pytest.mark.parametrize("swap", list(SWAPS)[1:])
@pytest.mark.parametrize("moment", ["p2=6 p0=6 SWAP p3=7 p1=8", "p2=6 p0=6 p3=7 p1=8 > SWAP"])
def test_a_swap_during_a_rebuild(lab, moment, swap):
    """The order is announced while slots, or a result that has yet to be read, have the old one."""
    scripts = Scripts(lab, swap)
    script = parameters(4) + f"step p2=0 p0=2 p3=5 p1=6 | {moment}\n" + step(2, 0, 3, 1)
    assert scripts.run(script, PAIRS, swap_after="rebuild") == [(4, 7, 3, 6), (4, 4, 4, 4)]
    assert scripts.order(2) == [2, 0, 3, 1]
