"""One digest, whatever the script uses, however many workers run it, and whatever fails."""

import pytest
from job_lab import DEVICES, Scripts

from harness import read_tensors, wait_until
from lab import NCCL_ON_ONE_GPU

ZOO = {
    "buffers": [
        {"match": "Statistics_model/2.running_*", "policy": "mean"},
        {"match": "Statistics_model/seen", "policy": "delta"},
    ],
    "reducer.bucket_size": "2KiB",
}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def undisturbed(references, python, device):
    return Scripts(references, python).finish("zoo.py", 1, ZOO, device=device)


def test_the_zoo_trains_and_says_nothing(undisturbed):
    assert "reknit:" not in undisturbed.stderr
    tensors = read_tensors(undisturbed.checkpoint(12))
    assert int.from_bytes(tensors["Statistics_model/seen"]["data"], "little") == 12 * 22
    moments = {name for name in tensors if name.startswith("Experts_optimizer/")}
    assert "Experts_optimizer/Experts_model/8.weight/exp_avg" in moments
    assert not [name for name in moments if "/9." in name], "an unused head has no gradient"


def test_a_kill_and_a_live_join_change_no_bit(scripts, undisturbed, device):
    scripts.disturbed("zoo.py", 3, ZOO, device=device).assert_same_state(undisturbed)


def test_a_resume_onto_a_group_with_a_spare_changes_no_bit(scripts, undisturbed, device):
    scripts.resumed("zoo.py", 2, 5, ZOO, device=device).assert_same_state(undisturbed)


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("path", ["staged", "nccl"])
def test_another_gpu_path_changes_no_bit(scripts, undisturbed, device, path, monkeypatch):
    for name, value in NCCL_ON_ONE_GPU.items():
        monkeypatch.setenv(name, value)
    job = scripts.disturbed("zoo.py", 3, ZOO | {"gpu.path": path}, device=device)
    assert job.last("plan")["path"] == path
    job.assert_same_state(undisturbed)


def test_a_compiled_model_has_one_digest(scripts):
    reference = scripts.finish("zoo.py Compiled", 1)
    scripts.disturbed("zoo.py Compiled", 2).assert_same_state(reference)


def test_compiled_autograd_hides_no_gradient(scripts):
    plain = read_tensors(scripts.finish("zoo.py Plain", 1).checkpoint(12))
    compiled = read_tensors(scripts.finish("zoo.py CompiledAutograd", 2).checkpoint(12))
    for name in ("0.weight", "0.bias", "2.weight", "2.bias"):
        assert compiled[name] == plain[name]


@pytest.mark.parametrize(
    ("sabotage", "exhibit", "workers", "symptom"),
    [
        ("no_seeds", "Recomputed", 2, None),
        ("no_seeds_for_numpy", "Randomness", 2, "diverge"),
        ("gradients_stay", "Schedulers", 2, None),
        ("no_attributes", "PlainAttributes", 2, None),
        ("no_flags", "Flags", 2, "state.json is not what it was"),
        ("no_optimizer_state", "Experts", 2, "is not what it was"),
        ("row_major_state", "ChannelsLast", 2, "state.json is not what it was"),
        ("no_priming", "Scaled", 5, "_scale is None"),
    ],
)
def test_without_one_precaution_the_bits_differ_or_the_job_says_so(
    scripts, sabotage, exhibit, workers, symptom
):
    job = scripts.start_disturbed(f"zoo.py {exhibit}", workers, sabotage=sabotage)
    if symptom:
        wait_until(lambda: symptom in job.describe(), symptom)
    else:
        reference = scripts.finish(f"zoo.py {exhibit}", 1, sabotage=sabotage)
        assert job.wait().summary["digest"] != reference.summary["digest"]
