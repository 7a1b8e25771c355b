"""wrapped_optimizers.py [job|loop]: optimisers inside others, in the common published forms."""

import collections
import sys

import cues
import reknit
import torch
from torch import nn, optim


class InheritedStateDict(optim.Optimizer):
    """As SAM: it shares the inner optimiser's groups, and its state_dict omits the inner state."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = optim.AdamW(self.param_groups, 0.01)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


class DelegatedStateDict(optim.Optimizer):
    """As Lookahead: its state_dict is the inner optimiser's, without its own weights and count."""

    def __init__(self, parameters):
        self.inner = optim.AdamW(parameters, 0.01)
        self.state, self.step_count = collections.defaultdict(dict), 0

    param_groups = property(lambda self: self.inner.param_groups)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.step_count += 1
        for parameter in self.param_groups[0]["params"] if self.step_count % 5 == 0 else ():
            slow = self.state[parameter].setdefault("slow", torch.zeros_like(parameter))
            parameter.copy_(slow.lerp_(parameter, 0.5))


class OptimizerDict:
    """Not an optimiser itself, and its state_dict is empty."""

    def __init__(self, parameters):
        weight, bias = parameters
        self.by_name = {"weight": optim.SGD([weight], 0.01, 0.9), "bias": optim.Adam([bias])}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    def step(self):
        for optimizer in self.by_name.values():
            optimizer.step()


def update_model():
    for optimizer in optimizers.values():
        optimizer.step()
    model.zero_grad()


reknit.init()
model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
classes = {"sam": InheritedStateDict, "lookahead": DelegatedStateDict, "both": OptimizerDict}
optimizers = {
    name: wrapper_class(list(layer.parameters()))
    for (name, wrapper_class), layer in zip(classes.items(), model, strict=True)
}
inputs = torch.randn(48, 4)
cues.announce()
if sys.argv[1] == "job":
    for step in reknit.Job(model, **optimizers).steps(inputs, batch_size=8, shares=4, steps=12):
        for batch in step:
            model(batch).square().mean().backward()
            cues.in_share(step)
        update_model()
        cues.in_update(step)
else:
    torch.distributed.init_process_group("reknit")
    parallel_model = reknit.DistributedDataParallel(model)
    for index in reknit.Loop(**optimizers).iterations(12):
        parallel_model(inputs[index]).square().mean().backward()
        update_model()
        if index + 1 == cues.CUES.get("hold"):
            cues.wait_until((cues.FOLDER / "go").exists)
