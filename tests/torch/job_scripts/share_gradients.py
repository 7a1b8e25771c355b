"""share_gradients.py NAME: compares each step's gradient and buffers with plain PyTorch's."""

import contextlib
import copy
import sys

import cues
import reknit
import torch
from torch import nn

SHARE_COUNT = 4


def load_batch(step_number, share):
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(step_number * 10 + share))


def compute_loss(network, batch):
    return network(batch).square().mean()


def run_failing_backward(network, batch):
    """Raises after the last layer has received its gradients."""
    hidden = network[:-1](batch)
    hidden.register_hook(lambda _: 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        network[-1](hidden).sum().backward()


def run_plain_backward(network, batch):
    compute_loss(network, batch).backward()


def skip_before_backward(network, batch):
    compute_loss(network, batch * torch.nan)


def skip_after_backward(network, batch):
    run_plain_backward(network, batch * torch.nan)
    network.zero_grad()


def retry_failed_backward(network, batch):
    network.eval()  # so that only one forward changes the buffers
    run_failing_backward(network, batch)
    run_plain_backward(network.train(), batch)


def restart_after_second_backward_fails(network, batch):
    run_plain_backward(network.eval(), batch)
    run_failing_backward(network, batch)
    network.zero_grad(set_to_none=False)
    run_plain_backward(network.train(), batch)


def penalize_gradient(network, batch):
    compute_loss(network, batch).backward(create_graph=True)
    sum(parameter.grad.square().sum() for parameter in network.parameters()).backward()


# What a share does, and its equivalent without reknit. None means that it must not count.
CASES = {
    "skip_before_backward": (skip_before_backward, None),
    "skip_after_backward": (skip_after_backward, None),
    "failed_backward": (run_failing_backward, None),
    "retry_failed_backward": (retry_failed_backward, run_plain_backward),
    "restart": (restart_after_second_backward_fails, run_plain_backward),
    "create_graph": (penalize_gradient, penalize_gradient),
}


def is_special(step_number, share):
    """Each share in turn, and in step 9 all of them."""
    return share == step_number % SHARE_COUNT or step_number == 9


def compute_expected(step_number):
    """Returns the networks of the shares that count, each after its backward."""
    networks = []
    for share in range(SHARE_COUNT):
        run_share = run_reference if is_special(step_number, share) else run_plain_backward
        if run_share:
            networks.append(copy.deepcopy(template))
            networks[-1].load_state_dict(state_before_step)
            run_share(networks[-1], load_batch(step_number, share))
    return networks


reknit.init()
run_special, run_reference = CASES[sys.argv[1]]
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
template = reknit.ignore(copy.deepcopy(model))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
cues.announce()
for step in reknit.Job(model, optimizer=optimizer).steps(load_batch, shares=SHARE_COUNT, steps=12):
    # A spare runs this line after the commit, but these tests have none.
    state_before_step = copy.deepcopy(model.state_dict())
    for batch in step:
        if is_special(step.number, step.share):
            step.log(special=1)
            run_special(model, batch)
        else:
            run_plain_backward(model, batch)
        cues.in_share(step)

    expected = compute_expected(step.number)
    for name, parameter in model.named_parameters():
        gradients = [network.get_parameter(name).grad for network in expected]
        torch.testing.assert_close(
            parameter.grad, sum(gradients) / len(gradients) if expected else None
        )
    means = [network[1].running_mean for network in expected] or [
        state_before_step["1.running_mean"]
    ]
    torch.testing.assert_close(model[1].running_mean, sum(means) / len(means))
    assert step.metrics["special"] == 1
    if "kill" not in cues.CUES:  # a joiner has not run the previous update
        assert step.metrics.get("previous_step", 0) == step.number - 1
    step.log(previous_step=step.number)
    optimizer.step()
    cues.in_update(step)
