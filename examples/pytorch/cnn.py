"""A CNN with batch norm on Fashion-MNIST.

    reknit run cnn.yaml -- python cnn.py [FOLDER]
    reknit drill cnn-drill.yaml -- python cnn.py [FOLDER]

FOLDER holds the four IDX files. The default is that of Debian's dataset-fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import reknit
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset


def load(folder, part):
    def read(name, header_bytes):
        content = gzip.decompress(Path(folder, f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)

    return TensorDataset(read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long())


def make_model():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    head = [
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(128, 10),
    ]
    return nn.Sequential(block(1, 16), block(16, 32), *head).to(memory_format=torch.channels_last)


def main(folder="/usr/share/datasets/fashion-mnist"):
    reknit.init()
    device = reknit.device()
    train, test = load(folder, "train"), load(folder, "t10k")
    model = make_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    job = reknit.Job(model=model, optimizer=optimizer)

    def accuracy(batch):
        images, labels = batch
        return {"accuracy": model(images.to(device) / 255).argmax(1).cpu() == labels}

    for step in job.steps(train, batch_size=256, shares=8, epochs=2):
        optimizer.param_groups[0]["lr"] = 0.004 * (1 - (step.number - 1) / step.steps)
        for images, labels in step:
            loss = cross_entropy(model(images.to(device) / 255), labels.to(device))
            loss.backward()
            step.log(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
        if step.ends_epoch and step.number < step.steps:
            print(f"epoch {step.epoch + 1}:", job.evaluate(test, accuracy))
    print("in the end:", job.evaluate(test, accuracy))


if __name__ == "__main__":
    main(*sys.argv[1:])
