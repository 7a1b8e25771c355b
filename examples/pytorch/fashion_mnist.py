"""A CNN on Fashion-MNIST, written for torchrun. Either command trains the same model:

torchrun --nproc-per-node 2 fashion_mnist.py
reknit launch --nproc-per-node 2 fashion_mnist.py
"""

import argparse
import gzip
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def load_dataset(directory, split):
    def read_idx(name, header_bytes):
        content = gzip.decompress((directory / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)

    images = read_idx("images-idx3", 16).view(-1, 1, 28, 28) / 255
    return TensorDataset(images, read_idx("labels-idx1", 8).long())


def create_model():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10)),
    )


def save_atomically(state, path):
    temporary_path = path.with_suffix(".tmp")
    torch.save(state, temporary_path)
    temporary_path.replace(path)


@torch.no_grad()
def compute_accuracy(model, dataset):
    model.eval()
    batches = DataLoader(dataset, batch_size=500)
    return sum((model(x).argmax(dim=1) == y).sum().item() for x, y in batches) / len(dataset)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--output", type=Path, default="fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    checkpoint_path = arguments.output / "checkpoint.pt"

    rank, world_size = dist.get_rank(), dist.get_world_size()
    train_set, test_set = (load_dataset(arguments.data, split) for split in ("train", "t10k"))
    sampler = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=64, sampler=sampler)

    torch.manual_seed(0)
    model = create_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)
    first_epoch = 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        first_epoch = checkpoint["epoch"] + 1
    parallel_model = DistributedDataParallel(model)

    for epoch in range(first_epoch, arguments.epochs):
        # The sample order and dropout depend only on the epoch and rank, so a resume is exact.
        sampler.set_epoch(epoch)
        torch.manual_seed(epoch * world_size + rank)
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel_model(images), labels).backward()
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch}: test accuracy {compute_accuracy(model, test_set):.4f}")
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save_atomically(state | {"epoch": epoch}, checkpoint_path)

    if rank == 0:
        save_atomically(model.state_dict(), arguments.output / "model.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
