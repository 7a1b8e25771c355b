"""A pytest plug-in that skips the tests marked `cuda` where PyTorch finds no GPU."""

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("PyTorch finds no GPU")
