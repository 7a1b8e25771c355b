"""A model of many small tensors gives its gradients at once, which must change no bit."""

import pytest

SCRIPT = """
import os, signal, sys, torch, reknit
from reknit import _gradients

way, at_once = sys.argv[1], sys.argv[2] == "True"
if not at_once:
    _gradients._MANY_TENSORS = 10**9
give_all, successes = _gradients.Gradients._give_all, []
_gradients.Gradients._give_all = lambda self: successes.append(give_all(self)) or successes[-1]

reknit.init()
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(40)))
for layer in model:
    torch.nn.init.orthogonal_(layer.weight)
optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)

def learn(network, step, share):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + share))
    if step == 3 and os.environ["REKNIT_RUN_ORDINAL"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    # In every third step the last layer has no gradient.
    model.forward = model[: 39 if step % 3 == 2 else 40].forward
    network(x).square().mean().backward()

if way == "job":
    for step in reknit.Job(model, optimizer=optimizer).steps(lambda _, s: s, shares=3, steps=6):
        for share in step:
            learn(model, step.number, share)
        optimizer.step()
else:
    torch.distributed.init_process_group("reknit")
    wrapped, share = reknit.DistributedDataParallel(model), torch.distributed.get_rank()
    for step in range(1, 7):
        optimizer.zero_grad(set_to_none=step != 4)
        learn(wrapped, step, share)
        optimizer.step()
assert set(successes) == ({True, False} if at_once else set())
"""


@pytest.mark.parametrize("way", ["job", "wrapper"])
def test_giving_at_once_changes_no_bit(lab, python, tmp_path, way):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    settings = {"workers.count": 3, "workers.restart": False, "workers.on_failure": "shrink"}
    jobs = [lab.start(settings, [*python, script, way, flag]).wait() for flag in ("False", "True")]
    for job in jobs:
        job.assert_no_crash()
        assert job.events("recovered")
    assert jobs[0].summary["digest"] == jobs[1].summary["digest"]
