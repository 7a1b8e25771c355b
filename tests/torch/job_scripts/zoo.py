"""Many small models in one job, each using PyTorch in another way.

zoo.py [EXHIBIT]...   all but the costly ones by default. The cue `sabotage` names a sabotage.
"""

import collections
import copy
import random
import sys

import cues
import numpy
import reknit
import sabotage
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

WIDTH = 8
# The step in which exhibits change their ways: before any fault, so a joiner has missed it.
TURN = 3


def mlp(*middle):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *middle, nn.Tanh(), nn.Linear(WIDTH, 2))


class Exhibit:
    """Its public attributes are given to the job."""

    def __init__(self):
        self.model = self.build().to(DEVICE)
        self.optimizer = self.optimise(self.model.parameters())

    def build(self):
        return mlp()

    def optimise(self, parameters):
        return optim.SGD(parameters, 0.05, momentum=0.9)

    def head(self, step):
        pass

    def loss(self, x, step):
        return self.model(x).float().square().mean()

    def backward(self, x, step):
        self.loss(x, step).backward()

    def update(self, step):
        self.optimizer.step()
        self.optimizer.zero_grad()


class Randomness(Exhibit):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()
        self.numpy_generator = numpy.random.default_rng()
        self.python_generator = random.Random()

    def build(self):
        model = mlp(nn.Dropout(0.3))
        model[0].bias.data += random.random() + numpy.random.rand()
        return model

    def noise(self):
        own = torch.rand((), generator=self.generator) + self.numpy_generator.random()
        own += self.python_generator.random()
        return float(own + torch.rand(()) + random.random() + numpy.random.rand())

    def head(self, step):
        self._scale = self.noise()

    def loss(self, x, step):
        return super().loss(x * self._scale + self.noise(), step)

    def update(self, step):
        self.model[0].bias.grad += self.noise()
        super().update(step)


class Statistics(Exhibit):
    """Buffers under three policies: see the test's settings."""

    def build(self):
        model = mlp(nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH))
        model.register_buffer("seen", torch.tensor(0))
        model.register_buffer("average", torch.zeros(WIDTH))
        return model

    def loss(self, x, step):
        self.model.seen += len(x)
        self.model.average = 0.9 * self.model.average + 0.1 * x.mean(0)  # a new tensor
        return super().loss(x - self.model.average, step)


class Optimisers(Exhibit):
    KINDS = (
        lambda p: optim.AdamW(p, 0.01, amsgrad=True),
        lambda p: optim.AdamW(p, 0.01, foreach=True),
        lambda p: optim.AdamW(p, torch.tensor(0.01), fused=True),
        lambda p: optim.SGD(p, 0.01, momentum=0.9, fused=True),
        *(optim.Adagrad, optim.Adafactor, optim.RMSprop, optim.NAdam, optim.ASGD, optim.Rprop),
        lambda p: optim.Muon([matrix for matrix in p if matrix.dim() == 2]),
    )

    def __init__(self):
        self.model = nn.ModuleList(nn.Linear(WIDTH, 2) for _ in self.KINDS).to(DEVICE)
        self._all = [
            kind(part.parameters()) for kind, part in zip(self.KINDS, self.model, strict=True)
        ]
        vars(self).update({f"optimizer{i}": one for i, one in enumerate(self._all)})
        self.scheduler = lr_scheduler.ExponentialLR(self._all[2], 0.9)

    def loss(self, x, step):
        return sum(part(x).square().mean() for part in self.model)

    def update(self, step):
        for optimizer in self._all:
            optimizer.step()
        self.scheduler.step()


class Schedulers(Exhibit):
    KINDS = (
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o: lr_scheduler.MultiStepLR(o, [2, 9, 11]),  # integer keys
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 5),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 9)], [9]
        ),
        lambda o: lr_scheduler.ChainedScheduler(
            [lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.9)]
        ),
        lambda o: swa_utils.SWALR(o, 0.01),
        lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.3),  # inf
    )

    def __init__(self):
        self.model = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in self.KINDS).to(DEVICE)
        self._all = [
            kind(self.optimise(part.parameters()))
            for kind, part in zip(self.KINDS, self.model, strict=True)
        ]
        for i, scheduler in enumerate(self._all):
            vars(self).update({f"optimizer{i}": scheduler.optimizer, f"scheduler{i}": scheduler})

    def loss(self, x, step):
        loss = sum(part(x).square().mean() for part in self.model)
        step.log(loss=loss)
        return loss

    def update(self, step):
        for scheduler in self._all:
            scheduler.optimizer.step()
            scheduler.step(*[step.metrics["loss"]] * (scheduler is self._all[-1]))


class RateInHead(Exhibit):
    def head(self, step):
        self.optimizer.param_groups[0]["lr"] *= 0.9


class Clipping(Exhibit):
    def backward(self, x, step):
        super().backward(x, step)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.2)

    def update(self, step):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        super().update(step)


class Passes(Exhibit):
    def backward(self, x, step):
        for part in x.chunk(2):
            super().backward(part, step)


class Scaled(Exhibit):
    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler(DEVICE.type, 2.0**10, growth_interval=2)

    def backward(self, x, step):
        overflows = step.number in (TURN, 10) and step.share == 2
        with torch.autocast(DEVICE.type, torch.float16):
            loss = self.loss(x, step) * (1e9 if overflows else 1)
        self.scaler.scale(loss).backward()

    def update(self, step):
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Precisions(Exhibit):
    def build(self):
        kinds = (torch.bfloat16, torch.float16, torch.float64, torch.complex64)
        return nn.ParameterList(torch.randn(WIDTH, dtype=kind) for kind in kinds)

    def loss(self, x, step):
        return sum((x * weight).abs().mean() for weight in self.model)


class Averages(Exhibit):
    def __init__(self):
        super().__init__()
        self.averaged = swa_utils.AveragedModel(self.model, use_buffers=True)
        self.teacher = copy.deepcopy(self.model).requires_grad_(False).eval()

    def build(self):
        return mlp(nn.BatchNorm1d(WIDTH))

    def loss(self, x, step):
        return (self.model(x) - self.teacher(x) - 1).square().mean()

    def update(self, step):
        super().update(step)
        self.averaged.update_parameters(self.model)
        for old, new in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            old.data = 0.9 * old.data + 0.1 * new.data
        self.teacher[1].running_mean.lerp_(self.model[1].running_mean, 0.1)


class Tied(Exhibit):
    def build(self):
        model = nn.Sequential(nn.Embedding(5, WIDTH), nn.Linear(WIDTH, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    def loss(self, x, step):
        return super().loss(x.argmax(1) % 5, step)


class Sparse(Tied):
    def build(self):
        return nn.Embedding(5, WIDTH, sparse=True)

    def optimise(self, parameters):
        return optim.SparseAdam(list(parameters), 0.1)


class Experts(Exhibit):
    """One head is never used, and one only after the faults, when its moments are made."""

    def build(self):
        return nn.ModuleList(nn.Linear(WIDTH, 2) for _ in range(WIDTH + 2))

    def optimise(self, parameters):
        return optim.AdamW(parameters, 0.01)

    def loss(self, x, step):
        chosen = WIDTH if step.number > 10 else int(x[0].argmax())
        return self.model[chosen](x).square().mean()


class Recomputed(Exhibit):
    def build(self):
        return mlp(nn.Dropout(0.2))

    def loss(self, x, step):
        hidden = x.clone().requires_grad_()
        for is_reentrant in (True, True, False):  # so a hook fires three times
            hidden = checkpoint(self.model[:3], hidden, use_reentrant=is_reentrant)
        return self.model[3](hidden).square().mean()


class ChannelsLast(Exhibit):
    def build(self):
        model = nn.Sequential(nn.Conv2d(2, 3, 2, padding=1), nn.BatchNorm2d(3), nn.Conv2d(3, 2, 2))
        return model.to(memory_format=torch.channels_last)

    def optimise(self, parameters):
        return optim.AdamW(parameters, 0.01, fused=True)

    def loss(self, x, step):
        return super().loss(x.view(-1, 2, 2, 2), step)


class Parametrized(Exhibit):
    def build(self):
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
        parametrizations.weight_norm(layers[0])
        parametrizations.spectral_norm(layers[1])
        parametrizations.orthogonal(layers[2])
        prune.random_unstructured(layers[3], "weight", 0.3)
        return mlp(*layers)


class Recurrent(Exhibit):
    def build(self):
        return nn.LSTM(WIDTH, 2, num_layers=2, dropout=0.2)

    def loss(self, x, step):
        self.model.flatten_parameters()
        with torch.no_grad():  # what that does on a GPU
            self.model.bias_hh_l1.set_(self.model.bias_hh_l1.clone())
        return self.model(x)[0].square().mean()


class Flags(Exhibit):
    def build(self):
        model = mlp(nn.Dropout(0.5), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        model[0].requires_grad_(False)
        model[3].requires_grad_(False)
        return model

    def update(self, step):
        super().update(step)
        if step.number == TURN:
            self.model[0].requires_grad_(True)
            self.model[1].eval()
            self.model[2].requires_grad_(False)


class LateGroups(Exhibit):
    """Groups are added in an update, and in the heads of the steps around the faults."""

    def build(self):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))

    def optimise(self, parameters):
        return super().optimise(self.model[0].parameters())

    def head(self, step):
        if 6 <= step.number <= 9:
            self.optimizer.add_param_group({"params": self.model[step.number - 4].parameters()})

    def update(self, step):
        super().update(step)
        if step.number == TURN:
            self.optimizer.add_param_group({"params": self.model[1].parameters(), "lr": 0.01})


class Buffers(Exhibit):
    KINDS = (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint32, torch.int64),
        *(torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float16, torch.bfloat16),
        *(torch.float64, torch.complex64),
    )

    def build(self):
        model = mlp()
        for i, kind in enumerate(self.KINDS):
            model.register_buffer(f"kind{i}", torch.zeros(WIDTH).to(kind), persistent=i % 2 == 0)
        model.register_buffer("empty", torch.zeros(0))
        model.register_buffer("expanded", torch.ones(1).expand(WIDTH))
        return model

    def loss(self, x, step):
        for i, kind in enumerate(self.KINDS):
            buffer = self.model.get_buffer(f"kind{i}")
            before = buffer.abs() if kind.is_complex else buffer.float()
            buffer.copy_((x[0] > 0) * (1 + x[1].abs()))
            x = x + 0.1 * before
        return super().loss(x, step)


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.temperature, self.phases = 1.0, ["warm"]

    def get_extra_state(self):
        return self.phases

    def set_extra_state(self, state):
        self.phases = state

    def forward(self, x):
        return super().forward(x) * self.temperature / len(self.phases)


class PlainAttributes(Exhibit):
    def build(self):
        return mlp(Annealed(), nn.Dropout(0.1))

    def head(self, step):
        self.model[1].temperature *= 0.99

    def update(self, step):
        super().update(step)
        self.model[1].temperature *= numpy.float32(0.9)
        if step.number == TURN:
            self.model[1].phases.append("cold")
            self.model[2].p = 0.5


class Values(Exhibit):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones((), device=DEVICE, requires_grad=True)
        self.optimizer.add_param_group({"params": [self.scale]})
        self._norms = STATE["norms"] = []
        STATE.update(worst=float("-inf"), counts=collections.defaultdict(int), nan=float("nan"))
        STATE.update(by_step={}, pair=(1, {2}), array=numpy.zeros(2))
        STATE.update(last=collections.deque(maxlen=2))

    def loss(self, x, step):
        return super().loss(x * self.scale, step) * (1 + len(self._norms))

    def update(self, step):
        with torch.inference_mode():
            norm = self.model[0].weight.grad.norm()
        self._norms.append(norm)
        STATE["counts"][step.number] += 1
        STATE["by_step"][step.number] = STATE["array"] = STATE["array"] + float(norm)
        STATE["last"].append(numpy.float32(float(norm)))
        super().update(step)


class Compiled(Exhibit):
    """Shares have two sizes, and a worker may see either first."""

    def build(self):
        model = mlp(nn.BatchNorm1d(WIDTH), nn.Dropout(0.1))
        return torch.compile(model, backend=cues.CUES.get("backend", "aot_eager"))


class CompiledAutograd(Exhibit):
    def backward(self, x, step):
        loss = self.loss(x, step)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()


class Plain(Exhibit):
    """What CompiledAutograd must equal."""


def every(kind):
    return [kind, *(each for sub in kind.__subclasses__() for each in every(sub))]


reknit.init()
DEVICE = torch.device(cues.CUES.get("device", "cpu"))
STATE = {}
if "sabotage" in cues.CUES:
    getattr(sabotage, cues.CUES["sabotage"])()
kinds = {kind.__name__: kind for kind in every(Exhibit)[1:]}
names = sys.argv[1:] or [name for name in kinds if not name.startswith("Compiled")]
exhibits = [kinds[name]() for name in names]
job = reknit.Job(
    **{
        f"{name}_{key}": value
        for name, exhibit in zip(names, exhibits, strict=True)
        for key, value in vars(exhibit).items()
        if not key.startswith("_")
    }
)
job.state, STATE = STATE, job.state
steps = job.steps(torch.randn(110, WIDTH), batch_size=22, shares=4, steps=12)
cues.announce()
for step in steps:
    for exhibit in exhibits:
        exhibit.head(step)
    for x in step:
        for exhibit in exhibits:
            exhibit.backward(x.to(DEVICE), step)
        cues.in_share(step)
    for exhibit in exhibits:
        exhibit.update(step)
    cues.in_update(step)
