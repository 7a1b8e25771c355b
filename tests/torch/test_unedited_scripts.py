"""Under `reknit launch`, an unedited script that loses rank 0 writes the files that undisturbed
torchrun with Gloo writes. frameworks_long.py has the slow cases."""

import gzip
import json
from pathlib import Path

from launchers import run_torchrun, start_launch

from harness import ROOT

SCRIPTS = Path(__file__).with_name("framework_scripts")
FASHION_MNIST = ROOT / "examples" / "pytorch" / "fashion_mnist.py"
DATASET_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def compare_with_torchrun(lab, python, python_exec, get_command, kill_step, file_names):
    """`get_command(output_directory)` returns the script and its arguments.

    Returns the launched job and its output directory.
    """
    expected_directory, actual_directory = lab.folder / "expected", lab.folder / "actual"
    expected_directory.mkdir()
    actual_directory.mkdir()
    marker_file = lab.folder / "killed"
    command = [SCRIPTS / "kill_once.py", marker_file, kill_step, *get_command(actual_directory)]
    job = start_launch(lab, python_exec, 2, *command, max_restarts=1).wait()
    assert marker_file.exists()
    assert "PyTorch's reducer" not in job.stdout + job.stderr
    run_torchrun(python, 2, *get_command(expected_directory))
    for name in file_names:
        assert (actual_directory / name).read_bytes() == (expected_directory / name).read_bytes()
    return job, actual_directory


def check_framework(lab, python, python_exec, script_name, *arguments):
    """The script takes 12 optimizer steps, saves after every 4, and evaluates 100 samples."""
    job, output_directory = compare_with_torchrun(
        *(lab, python, python_exec),
        lambda directory: [SCRIPTS / script_name, directory, *arguments],
        kill_step=6,
        file_names=["results.json", "model.safetensors"],
    )
    assert json.loads((output_directory / "results.json").read_text())["test_count"] == 100
    assert len(job.events("commit")) == 6 + 8  # the second attempt resumes after step 4


def check_fashion_mnist(lab, python, python_exec, data_directory, steps_per_epoch):
    job, _ = compare_with_torchrun(
        *(lab, python, python_exec),
        lambda directory: [FASHION_MNIST, "--data", data_directory, "--output", directory],
        kill_step=steps_per_epoch + 2,
        file_names=["model.pt"],
    )
    assert len(job.events("commit")) == 3 * steps_per_epoch + 2
    return job


def write_dataset_subset(directory, sample_count):
    directory.mkdir()
    for file in DATASET_DIRECTORY.glob("*-ubyte.gz"):
        size = 16 + sample_count * 28 * 28 if "images" in file.name else 8 + sample_count
        with gzip.open(file) as content:
            (directory / file.name).write_bytes(gzip.compress(content.read(size), 1))
    return directory


def test_fashion_mnist_writes_the_model_of_torchrun_after_a_kill(lab, python, python_exec):
    assert "import reknit" not in FASHION_MNIST.read_text()
    data_directory = write_dataset_subset(lab.folder / "data", sample_count=512)
    check_fashion_mnist(lab, python, python_exec, data_directory, steps_per_epoch=4)


def test_accelerate_writes_the_outputs_of_torchrun_after_a_kill(lab, python, python_exec):
    check_framework(lab, python, python_exec, "train_accelerate.py")
