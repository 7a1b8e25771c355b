"""What wrapping a model begins with: every rank has the same one, with the same values."""

import hashlib
from collections.abc import Sequence

from torch import Tensor

from . import _tensors
from ._group import Group
from ._replica import Binding
from ._worker import Error


def _describe(binding: Binding) -> str:
    tensor = binding.tensor
    strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
    is_frozen = not (tensor.requires_grad or binding.places[0].is_buffer)
    return f"{'frozen ' * is_frozen}{binding.name} {tensor.dtype}{list(tensor.shape)}{strides}"


def agree(
    members: Group, bindings: Sequence[Binding], tensors: Sequence[Tensor], init_sync: bool
) -> None:
    """Compares the models, and copies rank 0's `tensors` if any differ."""
    digest = hashlib.sha1(usedforsecurity=False)
    for group in _tensors.in_groups(tensors):
        digest.update(_tensors.pack(group))
    lines = [_describe(binding) for binding in bindings]
    ours = "\n".join(lines).encode()
    minutes = members.meet("DistributedDataParallel(...)", digest.digest() + ours)
    size = digest.digest_size
    for rank, data in enumerate(minutes.data):
        theirs = data[size:].decode().splitlines()
        if theirs != lines:
            pairs = zip([*lines, "nothing"], [*theirs, "nothing"], strict=False)
            mine, other = next(pair for pair in pairs if pair[0] != pair[1])
            raise Error(f"the models differ: this one has {mine} where rank {rank} has {other}")
    if all(data[:size] == minutes.data[0][:size] for data in minutes.data):
        return
    if not init_sync:
        raise Error("init_sync is False and the ranks' values differ, but replicas must be equal")
    for group in _tensors.in_groups(tensors):
        members.broadcast("the first values", group, 0, passing=True)
