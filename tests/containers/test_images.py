"""The PyTorch and CUDA images, with no GPU."""

import pytest

from cluster import JOB_FILE, NETWORK

SCRIPT = """
import reknit, torch

reknit.init()
data = torch.utils.data.TensorDataset(torch.randn(256, 8), torch.randn(256, 1))
model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
job = reknit.Job(model=model, optimizer=optimizer)
for step in job.steps(data, batch_size=32, shares=4, steps=20):
    for x, y in step:
        torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
TRAIN = ["python", "-c", SCRIPT]
JOB = {"workers.count": 1, "workers.start_timeout": "10m"}


@pytest.mark.parametrize("image", ["pytorch", "cuda"])
def test_a_script_trains_on_two_hosts_as_on_one(cluster, image):
    """Membership and buffers have the CPU image."""
    cluster.configure(JOB | NETWORK | {"hosts": 2})
    membership = cluster.start_membership()
    others = [cluster.join("buffers"), *(cluster.join("host", *TRAIN, image=image) for _ in "ab")]
    for container in [membership, *others]:
        container.wait().assert_no_crash()
    membership.assert_undisturbed(workers=2)

    cluster.configure(JOB)
    alone = cluster.start("run", JOB_FILE, "--dir", "run", "--", *TRAIN, image=image).wait()
    assert alone.summary["steps"] == 20
    assert alone.summary["digest"] == membership.summary["digest"]


def test_the_cuda_image_lacks_only_the_driver(cluster):
    cluster.configure({"device": "cuda"})
    modules = ["/opt/venv/lib/libreknit-cuda.so", "/opt/venv/lib/libreknit-trainer-cuda.so"]
    load = f"import ctypes; [ctypes.CDLL(name) for name in {[*modules, 'libnccl.so.2']}]"
    cluster.start("-c", load, image="cuda", options=["--entrypoint", "python"]).wait()
    assert "driver" in cluster.start(image="cuda").wait(1).stderr
