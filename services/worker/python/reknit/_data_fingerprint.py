"""Hashes a few samples of a data set, so that the job can reject a worker with other data.

A false rejection would cost a healthy worker, so whatever may differ between machines that have the
same data is left out, and data that cannot be hashed repeatably is not compared at all.
"""

import contextlib
import dataclasses
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import _random
from ._loader import Loader, Order, is_dataset
from ._native import lib
from ._worker import Worker

_SAMPLE_COUNT = 8
_LOAD_COUNT = 3  # of each sample, to detect a random generator that reknit does not seed
_ELEMENT_COUNT = 127  # of each tensor; a prime, so that the indices do not follow one column


def _encode_tensor(tensor: torch.Tensor) -> Iterator[object]:
    yield tuple(tensor.shape)
    if tensor.layout != torch.strided:
        return
    flat = tensor.detach().reshape(-1)
    if len(flat) > _ELEMENT_COUNT:
        flat = flat[[index * len(flat) // _ELEMENT_COUNT for index in range(_ELEMENT_COUNT)]]
    if flat.is_complex():
        flat = torch.view_as_real(flat.resolve_conj())
    # Processors differ in the last bits of a resize or a normalization.
    yield (flat.cpu().bfloat16() if flat.is_floating_point() else flat).tolist()


def _encode_array(array: Any) -> Iterator[object]:
    if array.dtype.kind in "biuf":
        dtype = "float64" if array.dtype.kind == "f" else "int64"
        yield from _encode_tensor(torch.from_numpy(array.astype(dtype, order="C")))
    else:
        yield from _encode_value(array.tolist())


def _encode_value(value: Any) -> Iterator[object]:
    """Yields values whose repr is the same in every process. Unknown types yield nothing."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor):
        yield from _encode_tensor(value)
    elif isinstance(value, float):
        yield from _encode_tensor(torch.tensor(float(value)))
    elif isinstance(value, str):
        # Machines may mount the same files in different directories.
        yield os.path.basename(value) if os.path.isabs(value) else str(value)
    elif isinstance(value, int | bytes):
        yield int(value) if isinstance(value, int) else value
    elif numpy and hasattr(value, "__array_interface__"):  # also a PIL image
        yield from _encode_array(numpy.asarray(value))
    elif isinstance(value, Mapping):
        # In an order that depends on neither insertion nor string hashing.
        yield sorted(repr(list(_encode_value(item))) for item in value.items())
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _encode_value(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _encode_value(getattr(value, field.name))


def _hash_samples(samples: Any) -> bytes:
    return hashlib.sha256(repr(list(_encode_value(samples))).encode()).digest()


def compute_fingerprint(dataset: Any, has_loader_processes: bool) -> bytes | None:
    """Returns None if the samples cannot be loaded, or differ from one load to the next."""
    last_index = len(dataset) - 1
    indices = {last_index * number // (_SAMPLE_COUNT - 1) for number in range(_SAMPLE_COUNT)}
    orders = [Order(seed=0, samples=sorted(indices))] * _LOAD_COUNT
    # A file that the data set opens lazily must not be open when the loader processes are forked.
    loader = Loader(dataset, _hash_samples, num_workers=int(has_loader_processes))
    with _random.kept(()), contextlib.closing(loader):
        try:
            fingerprints = {loader.load(order, orders[1:]) for order in orders}
        except Exception:  # training reports the error, if it needs one of these samples
            return None
    return fingerprints.pop() if len(fingerprints) == 1 else None


def describe_data(worker: Worker, data: Any, num_workers: int) -> None:
    """A data function is not compared: its batches may depend on the state of the model."""
    if not is_dataset(data) or worker.setting("workers.check_data") == "0":
        return
    if fingerprint := compute_fingerprint(data, num_workers > 0):
        worker.check(lib.reknit_describe_data(worker.handle, fingerprint, len(fingerprint)))
