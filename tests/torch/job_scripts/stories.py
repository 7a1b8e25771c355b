"""stories.py NAME: the small job, with something more."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time

import cues
import reknit
import torch
from small import SAMPLES, compute, data, loss_of, model, new_job, optimizer, steps, train, update
from torch import nn

WORKER = os.environ["REKNIT_RUN_WORKER"]


def plain():
    _unused = torch.optim.SGD(model.parameters())
    train(new_job())
    print("the loop has ended")


def autocast_throughout():
    with torch.autocast("cpu"):
        train(new_job())


def other_threads():
    """A replacement computes in another way."""
    if (cues.FOLDER / "killed").exists() and cues.first("other"):
        torch.set_num_threads(2)
    train(new_job())


class Scale(nn.Module):
    """Keeps a table as long as its longest input, as rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.length, self.table, self.gain = 0, None, 1.0

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x)).cos()[:, None]
        return x * self.table[: len(x)] * self.gain


def caches():
    model.extend([Scale(), Scale()])
    for step in steps(new_job()):
        compute(step)
        if step.number == 2:
            model[-1].gain = 0.5
            loss_of(data[:50])
        update(step)


# ---- Duties


def measure(batch):
    assert not model.training and not torch.is_grad_enabled()
    indices, x, y = batch
    seen = torch.bincount(indices, minlength=SAMPLES)
    return {"seen": seen, "right": (model(x).argmax(1) == y).sum(), "noise": torch.rand(())}


def duties():
    """Measures before, in and after the loop. A worker dies at each of the cue's `places`."""
    job = new_job()
    numbered = torch.utils.data.TensorDataset(torch.arange(SAMPLES), *data.tensors)

    def strike(place):
        if place in cues.CUES.get("places", ()):
            cues.die_once(place)
        if place == cues.CUES.get("pause") and cues.first("paused"):
            cues.note("paused", WORKER)
            cues.wait_until(lambda: (cues.FOLDER / "go").exists())

    def evaluate(place):
        def fn(batch):
            if 50 in batch[0]:
                strike(f"evaluate {place}")
            return measure(batch)

        totals = job.evaluate(numbered, fn, batch_size=7, reduce="sum")
        assert totals.pop("seen").tolist() == [1] * SAMPLES
        cues.note("results", [f"evaluate {place}", totals])
        return totals

    def once(place):
        def fn():
            strike(f"once {place}")
            cues.note("runs", place)
            model(data.tensors[0])  # which moves the statistics, on this worker alone
            return {"noise": torch.rand(2)}

        cues.note("results", [f"once {place}", job.once(place, fn)["noise"].tolist()])

    evaluate("before")
    once("before")
    model[0].bias.data += torch.rand(8)
    for step in steps(job):
        compute(step)
        update(step)
        if step.number == 4:
            job.state["inside"] = evaluate("inside")
            once("inside")
            model[0].bias.data += torch.rand(8)
        if step.number == cues.CUES.get("stop"):
            break
    evaluate("after")
    once("after")
    if cues.CUES.get("dies_in_final_save"):
        cues.die_once()
    cues.note("ends", WORKER)


def means():
    job = new_job()
    x, y = data.tensors
    exact = torch.nn.functional.cross_entropy(model.eval()(x), y).item()
    model.train()
    for num_workers in (0, 1):
        loss, (positive, columns) = job.evaluate(
            data, lambda b: (loss_of(b), (b[1] == 1, b[0])), batch_size=7, num_workers=num_workers
        )
        assert abs(loss - exact) < 1e-6 and positive == y.sum().item() / SAMPLES
        assert torch.allclose(columns, x.double().mean(0)) and model.training
    cues.note("ends", WORKER)


def slow_duties():
    """Each takes longer than membership.stall, which is short once the first step is over."""
    job = new_job()
    for step in steps(job, steps=10**6):
        compute(step)
        update(step)
        if reknit.setting("membership.stall") == "1000":
            job.once("upload", lambda: time.sleep(1.5))
            job.evaluate(data, lambda _: time.sleep(0.15) or 0, batch_size=5)
            break


def best_in_a_variable():
    job, best = new_job(), 2
    for step in steps(job):
        compute(step)
        update(step)
        if best > 1:
            best = job.once("save", lambda: 1)


def hung_duty():
    def upload():
        if cues.first("hung"):
            signal.pause()
        return WORKER

    job = new_job()
    for step in steps(job):
        compute(step)
        update(step)
        if step.number == 2:
            cues.note("uploaders", job.once("upload", upload, timeout=0.5))


def failing_duty():
    job = new_job()
    for step in steps(job):
        compute(step)
        update(step)
        if step.number == cues.CUES["at"]:
            job.once("upload", lambda: 1 / 0)
    job.once("upload", lambda: 1 / 0)


def metrics():
    job = new_job()
    for step in job.steps(lambda number, share: number * 10 + share, shares=4, steps=3):
        for value in step:
            step.weight = step.share
            model[0].bias.sum().mul(value).backward()
            step.log(value=torch.tensor(value))
            if step.share == 3:
                step.log(rare=7)
        mean = step.number * 10 + (1 + 4 + 9) / 6
        assert torch.allclose(model[0].bias.grad, torch.tensor(mean))
        cues.note("metrics", step.metrics)
        update(step)
    step.log(final=1.5)
    job.evaluate(data, lambda batch: {"ones": 1})


def late_metrics():
    job = new_job()
    for step in steps(job, steps=3):
        compute(step)
        update(step)
        step.log(after=step.number)
        if step.number == 1:
            job.evaluate(data, lambda batch: {"accuracy": 0.5})


# ---- Loading


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.strength, self.generator = 0.0, torch.Generator()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if multiprocessing.parent_process():
            cues.note("loaders", os.getpid())
        if index == cues.CUES.get("unreadable") and cues.first("unread"):
            raise OSError("the disk has hiccupped")
        x, y = data[index]
        return x + self.strength * (torch.rand(6) + torch.rand(6, generator=self.generator)), y


def loading():
    augmented = Augmented()
    job = new_job()
    options = {"collate_fn": lambda samples: list(map(torch.stack, zip(*samples, strict=True)))}
    options |= {"num_workers": cues.CUES["num_workers"], "drop_last": True}
    for step in steps(job, torch.utils.data.Subset(augmented, range(SAMPLES)), **options):
        try:
            compute(step)
        except OSError:
            compute(step)
        if step.ends_epoch:
            augmented.strength += 0.5
        update(step)
        if step.number == 9:
            other = Augmented()
            other.strength = 1.0
            job.state["loss"] = job.evaluate(other, loss_of, batch_size=10)


# ---- Leaving a loop


def early_stopping():
    job = new_job()
    held = steps(job, steps=1000)  # as a progress bar would
    for step in held:
        compute(step)
        update(step)
        if step.number == 12:
            break
    # Which the loop would have refused.
    model[0].weight.sum().backward()
    model.eval().requires_grad_(False)
    cues.note("ends", WORKER)


def lone_break():
    for step in steps(new_job()):
        compute(step)
        update(step)
        if step.number == 6 and cues.first("broke"):
            break


def retry():
    """A share fails after its gradients have left, and another is left by `break`."""
    for step in steps(new_job()):
        with contextlib.suppress(MemoryError):
            for batch in step:
                loss_of(batch).backward()
                if step.number == 3 and step.share == 1 and cues.first("raised"):
                    loss_of(batch).backward()
                    model.eval()
                    raise MemoryError
                if step.number == 5 and step.share == 3 and cues.first("broke"):
                    break
            else:
                update(step)
                continue
        compute(step)
        update(step)


def exception():
    for step in steps(new_job()):
        for batch in step:
            loss_of(batch).backward()
            if (step.number, step.share) == (5, 2):
                raise ValueError("a bad sample")
        update(step)


def frozen():
    """A worker stops, at the cue's `place`, until the others have gone on without it."""

    def freeze(place, step):
        if place == cues.CUES["place"] and step.number == 4 and cues.first("frozen"):
            cues.note("frozen", os.getpid())
            os.kill(os.getpid(), signal.SIGSTOP)
            cues.note("awake", WORKER)

    for step in steps(new_job()):
        for batch in step:
            loss_of(batch).backward()
            freeze("share", step)
        freeze("update", step)
        update(step)


def endless():
    train(new_job(), steps=10**6)
    print("the loop has ended")


# ---- Gradients and names


def clipped():
    """Per-share clipping, beside the same sum made by hand."""
    model[2].p = 0
    job = new_job()
    for step in job.steps(lambda step, share: data[share * 5 : share * 5 + 5], shares=2, steps=3):
        by_hand = []
        for share in range(2):
            twin = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Identity(), nn.Linear(8, 2))
            twin.load_state_dict(model.state_dict())
            x, y = data[share * 5 : share * 5 + 5]
            nn.functional.cross_entropy(twin(x), y).backward()
            assert nn.utils.clip_grad_norm_(twin.parameters(), 0.01) > 0.01
            by_hand.append([parameter.grad for parameter in twin.parameters()])
        for batch in step:
            loss_of(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        for parameter, left, right in zip(model.parameters(), *by_hand, strict=True):
            assert torch.equal(parameter.grad, (left + right) / 2)
        update(step)


def kept_gradients():
    """With no copy, as PyTorch allows."""
    job, kept = new_job(), []
    for step in steps(job):
        compute(step)
        whole, part = model[0].weight.grad, model[3].weight.grad.view(-1)[1:]
        kept += [(whole, whole.clone()), (part, part.clone())]
        before = model[3].bias.grad.detach()
        model[3].bias.grad.data = before * 2
        kept.append((before, before.clone()))
        model[0].bias.grad += job.state.get("last", 0)
        job.state["last"] = model[0].bias.grad
        update(step)
    assert all(torch.equal(*pair) for pair in kept)


def ignored():
    """What is ignored differs from worker to worker, and nobody minds."""
    model.register_buffer("process", reknit.ignore(torch.tensor(os.getpid())))
    probe = reknit.ignore(nn.BatchNorm1d(6))
    cache = reknit.ignore(nn.Module())
    model[0].cache = cache
    for step in steps(new_job()):
        for batch in step:
            loss_of(batch).backward()
            probe(batch[0])
            cache.register_buffer("last", batch[0])
            cues.in_share(step)
        update(step)
    assert model.process == os.getpid()


def local_loss():
    """A value of this worker's own steers the update."""
    for step in steps(new_job(), steps=10**6):
        compute(step)
        optimizer.param_groups[0]["lr"] = 1 / os.getpid()
        update(step)


globals()[sys.argv[1]]()
