"""The model, data and output files that the frameworks' scripts have in common."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

OUTPUT_DIRECTORY = Path(sys.argv[1])
EPOCH_COUNT = 3


def create_model(normalization=nn.BatchNorm1d):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), normalization(16), nn.ReLU(), nn.Linear(16, 1))


def create_loader(sample_count):
    inputs = torch.randn(sample_count, 4, generator=torch.Generator().manual_seed(sample_count))
    return DataLoader(TensorDataset(inputs, inputs.square().sum(1, keepdim=True)), batch_size=8)


def write_outputs(model, **results):
    save_file(model.state_dict(), OUTPUT_DIRECTORY / "model.safetensors")
    (OUTPUT_DIRECTORY / "results.json").write_text(json.dumps(results))
