"""The training process of steps.py. It answers requests as pytorch_worker.py does.

Except with the way "job", it is an ordinary PyTorch script that does not import reknit.
"""

import contextlib
import itertools
import os

import torch
import torch.distributed as dist
from workloads import WORKLOADS

from pytorch_worker import ENDLESS, RECIPE, WAY, serve

SHARE_COUNT = RECIPE["share_count"]


class Training:
    """Each `train_` method is a generator that yields after every optimizer step."""

    def __init__(self, way, is_deterministic=True):
        self.is_deterministic = is_deterministic
        torch.manual_seed(0)
        self.workload = WORKLOADS[RECIPE["workload"]]()
        self.batch = self.workload.create_batch(RECIPE["sample_count"])
        self.steps = getattr(self, f"train_{way}")()

    def update_parameters(self):
        self.workload.optimizer.step()
        self.workload.optimizer.zero_grad()

    def accumulate_gradients(self, model, no_sync):
        while True:
            for index in range(1, SHARE_COUNT + 1):
                with no_sync() if index < SHARE_COUNT else contextlib.nullcontext():
                    (self.workload.compute_loss(model, self.batch) / SHARE_COUNT).backward()
            yield self.update_parameters()

    def train_plain(self):
        return self.accumulate_gradients(self.workload.model, contextlib.nullcontext)

    def train_ddp(self):
        torch.cuda.set_device(0)
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(self.workload.model, device_ids=[0])
        return self.accumulate_gradients(model, model.no_sync)

    def train_job(self):
        import reknit

        model = self.workload.model
        job = reknit.Job(model=model, optimizer=self.workload.optimizer)
        for step in job.steps(lambda _step, _share: self.batch, shares=SHARE_COUNT, steps=ENDLESS):
            for batch in step:
                self.workload.compute_loss(model, batch).backward()
            yield self.update_parameters()

    def select_kernels(self):
        torch.use_deterministic_algorithms(self.is_deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False
        torch.backends.cudnn.benchmark = not self.is_deterministic

    def time_steps(self, step_count):
        """Returns the milliseconds between the ends of consecutive steps, idle time included.

        One untimed step first refills the allocator's cache, which is then released for the other
        processes. The loop itself never waits for the GPU, so plain PyTorch is free to run ahead.
        """
        self.select_kernels()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(step_count + 1)]
        for event in events:
            next(self.steps)
            event.record()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def main(training_class):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if WAY == "job":
        import reknit

        reknit.init()
    serve(training_class)


if __name__ == "__main__":
    main(Training)
