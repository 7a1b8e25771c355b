"""Checks what the fingerprint of a data set depends on."""

import collections
import dataclasses
import os
import random

import numpy as np
import torch
from reknit._data_fingerprint import compute_fingerprint


class Generated:
    def __init__(self, create_sample):
        self.create_sample, self.loading_pids = create_sample, set()

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.loading_pids.add(os.getpid())
        return self.create_sample(index)


def get_fingerprint(create_sample):
    return compute_fingerprint(Generated(create_sample), has_loader_processes=False)


Record = dataclasses.make_dataclass("Record", ["label"])
for wrap in (
    int,
    float,
    str,
    Record,
    np.float32,
    lambda n: bytes([n]),
    lambda n: torch.full((300, 5), float(n)).t(),
    lambda n: torch.tensor([n * 1j]),
    lambda n: np.full((3, 3), n, ">u2")[::-1],
    lambda n: np.array([str(n)]),
    lambda n: collections.UserDict(label=[None, object(), (n,)]),
):
    fingerprint = get_fingerprint(wrap)
    assert fingerprint and fingerprint == get_fingerprint(wrap), wrap(0)
    assert fingerprint != get_fingerprint(lambda index, wrap=wrap: wrap(index + 1)), wrap(0)


def augment(index):
    return index + torch.rand(3) + random.random() + np.random.rand()


fingerprint = get_fingerprint(augment)
torch.manual_seed(5), random.seed(5), np.random.seed(5)
state = torch.get_rng_state()
assert fingerprint and fingerprint == get_fingerprint(augment)
assert torch.equal(state, torch.get_rng_state())

dataset = Generated(augment)
assert compute_fingerprint(dataset, has_loader_processes=True) == fingerprint
assert not dataset.loading_pids

assert get_fingerprint(lambda n: f"/a/{n}.png") == get_fingerprint(lambda n: f"/b/{n}.png")
assert get_fingerprint(lambda n: n + 1.0) == get_fingerprint(lambda n: n + 1.000001)
assert get_fingerprint(lambda _: os.urandom(8)) is None
assert get_fingerprint(lambda n: 1 / n) is None
