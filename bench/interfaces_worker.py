"""pytorch_worker.py with a model that computes nothing, and no update. RECIPE is a Case."""

import torch

from contest.case import Case
from contest.gradients import Gradients
from pytorch_worker import RANK, RECIPE, Training, main


class GiveGradients(torch.autograd.Function):
    """Autograd takes over a fresh view as `.grad`, with no copy."""

    @staticmethod
    def forward(context, gradients, *_parameters):
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context, _):
        return None, *(gradient.detach() for gradient in context.gradients)


class BareModel(torch.nn.Module):
    def __init__(self, gradients):
        super().__init__()
        self.weights = [torch.nn.Parameter(torch.zeros_like(part)) for part in gradients]
        for index, weight in enumerate(self.weights):
            self.register_parameter(f"weight{index}", weight)

    def forward(self, batch):
        return GiveGradients.apply(batch.parts, *self.weights)


class BareTraining(Training):
    def __init__(self, way, **options):
        self.gradients = Gradients(Case(**RECIPE), RANK)
        self.parts = self.gradients.flats[0].tensor_split(RECIPE["tensors"])
        self.model = BareModel(self.parts)
        self.optimizer = torch.optim.SGD(self.model.weights)
        self.inspect = None
        self.steps = getattr(self, f"under_{way}")(**options)

    def learn(self, model):
        model(self).backward()

    def update(self):
        if self.inspect:
            self.inspect([weight.grad for weight in self.model.weights])
        for weight in self.model.weights:
            weight.grad = None

    def verify(self):
        """Every step has the same result, so one that was never written would look right."""
        self.inspect = lambda results: [result.fill_(torch.nan) for result in results]
        next(self.steps)
        self.gradients.fill()  # DDP may have written a result over them
        self.inspect = lambda results: self.gradients.check(torch.cat(results), is_mean=True)
        next(self.steps)
        self.inspect = None


main(BareTraining)
