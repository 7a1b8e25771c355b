"""The step's gradient when a share is skipped or fails, and when the model changes in training."""

import pytest
from job_lab import Scripts, notes

# With a bucket for each tensor, gradients are submitted while backward still runs.
OVERLAPPED = {
    "reducer.bucket_size": 0,
    "buffers": [{"match": "*.running_*", "policy": "mean"}],
    "workers.crash_limit": 2,
}


@pytest.mark.parametrize(
    "case",
    [
        *("skip_before_backward", "skip_after_backward", "failed_backward"),
        *("retry_failed_backward", "restart", "create_graph"),
    ],
)
def test_the_gradient_equals_plain_pytorch_on_any_worker_count(scripts, case):
    reference = scripts.finish(f"share_gradients.py {case}", 1, OVERLAPPED)
    scripts.disturbed(f"share_gradients.py {case}", 3, OVERLAPPED).assert_same_state(reference)


@pytest.mark.parametrize("interface", ["job", "wrapper"])
def test_quantization_aware_training_equals_plain_pytorch(scripts, interface):
    assert notes(scripts.finish(f"quantized.py {interface}", 1, shares=1), "compared") == [True]


@pytest.fixture(scope="module")
def quantized_reference(references, python):
    return Scripts(references, python).finish("quantized.py job", 1)


def test_quantization_aware_training_survives_a_kill_and_a_join(scripts, quantized_reference):
    scripts.disturbed("quantized.py job", 3).assert_same_state(quantized_reference)


def test_quantization_aware_training_survives_a_resume(scripts, quantized_reference):
    scripts.resumed("quantized.py job", 2, 1).assert_same_state(quantized_reference)
