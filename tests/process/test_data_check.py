"""Data of the same size and other contents, on a join and on a resume."""

import struct

from safetensors import safe_open

from harness import ENDLESS


def write_dataset(directory, label_offset):
    directory.mkdir()
    for prefix in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 256, 2, 2) + bytes(range(256)) * 4
        labels = bytes((index + label_offset) % 4 for index in range(256))
        (directory / f"{prefix}-images-idx3-ubyte").write_bytes(images)
        (directory / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, 256) + labels
        )
    return {"trainer.data": directory}


def test_a_joiner_with_other_labels_is_rejected_and_a_copy_is_admitted(lab):
    head = lab.trainer(ENDLESS | {"workers.count": 1} | write_dataset(lab.folder / "data", 0))
    head.wait_for_workers(1)
    guest = lab.join(head, write_dataset(lab.folder / "other", 1)).wait(2)
    assert "its data set has other contents than the job's" in guest.stderr
    lab.join(head, write_dataset(lab.folder / "copy", 0))
    head.wait_for_workers(2)


def test_a_resume_with_other_labels_is_refused_unless_the_check_is_off(lab):
    first = lab.trainer({"steps": 3} | write_dataset(lab.folder / "data", 0)).wait()
    with safe_open(first.checkpoint(3), framework="numpy") as checkpoint:
        assert int(checkpoint.metadata()["reknit.data"], 16)
    other = {"steps": 6} | write_dataset(lab.folder / "other", 1)
    assert "step 3 was trained on other data" in lab.resume(first, other).wait(2).stderr
    lab.resume(first, other | {"workers.check_data": False}).wait().assert_each_step_once(6)
