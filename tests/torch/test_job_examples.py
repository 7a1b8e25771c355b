"""The first steps of examples/pytorch/. job_long.py runs them to their end."""

import gzip
import random
import runpy

import pytest
from job_lab import DEVICES

from harness import ROOT, reknit

EXAMPLES = ROOT / "examples" / "pytorch"
SHORT = {
    "steps": 12,
    "batch.size": 16,
    "buffers": [{"match": "*.running_*", "policy": "batch_norm"}],
}


def cnn_data(folder):
    noise = random.Random(0)
    for part, count in (("train", 120), ("t10k", 30)):
        images = bytes(16) + noise.randbytes(count * 28 * 28)
        labels = bytes(8) + bytes(noise.choices(range(10), k=count))
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return folder


def gpt_data(folder):
    (folder / "text").write_text("\r\n\r\n".join(f"{n} {'é' * (n % 9)}" for n in range(120)))
    return folder / "text"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "make_data", "builder"), [("cnn", cnn_data, "make_model"), ("gpt", gpt_data, "GPT")]
)
def test_an_example_has_one_digest_and_a_plain_checkpoint(
    scripts, tmp_path, monkeypatch, name, make_data, builder, device
):
    from safetensors.torch import load_file, load_model

    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = ["example.py", name, make_data(tmp_path)]
    alone = scripts.finish(script, 1, SHORT)
    scripts.disturbed(script, 3, SHORT).assert_same_state(alone)
    scripts.resumed(script, 2, 5, SHORT).assert_same_state(alone)

    model = runpy.run_path(EXAMPLES / f"{name}.py")[builder]()
    missing, _ = load_model(model, alone.checkpoint(12), strict=False)
    saved = load_file(alone.checkpoint(12))
    assert not missing
    for key, tensor in [*model.named_parameters(), *model.named_buffers()]:
        assert tensor.equal(saved[key])


@pytest.mark.parametrize("file", sorted(file.name for file in EXAMPLES.glob("*.yaml")))
def test_its_job_and_its_drill_are_valid(file):
    assert reknit("check", EXAMPLES / file).returncode == 0
