"""The slow cases of test_unedited_scripts.py. `make test-torch-long` runs them."""

import re
import sys

import pytest
from test_unedited_scripts import DATASET_DIRECTORY, check_fashion_mnist, check_framework


@pytest.mark.parametrize(
    "command",
    [
        "train_transformers.py",
        "train_accelerate.py",
        "train_fabric.py",
        "train_lightning.py",
        "train_lightning.py manual",
    ],
)
def test_framework_writes_the_outputs_of_torchrun_after_a_kill(lab, python, command):
    check_framework(lab, python, sys.executable, *command.split())


def test_full_fashion_mnist_writes_the_model_of_torchrun_after_a_kill(lab, python):
    job = check_fashion_mnist(lab, python, sys.executable, DATASET_DIRECTORY, steps_per_epoch=469)
    [accuracy] = re.findall(r"epoch 2: test accuracy (\S+)", job.stdout)
    assert float(accuracy) > 0.85
