"""Gives the per-channel observers of quantization-aware training their final shapes.

They resize their buffers in the first forward, which comes after the buffers are declared.
"""

import math
from collections.abc import Iterable

import torch
from torch import nn


def _reset_unused_observer(observer: nn.Module, _inputs: object) -> None:
    """An observer recognises its first call by empty buffers. Their storage stays allocated."""
    minimum, maximum = observer.get_buffer("min_val"), observer.get_buffer("max_val")
    if bool((minimum == math.inf).all()):
        minimum.resize_(0)
        maximum.resize_(0)


@torch.no_grad()
def resize_weight_observers(modules: Iterable[nn.Module]) -> None:
    """The values are those that PyTorch's fused observer starts from, so no result changes."""
    for module in modules:
        quantizer = dict(module.named_children()).get("weight_fake_quant")
        observer = getattr(quantizer, "activation_post_process", quantizer)
        if not isinstance(observer, torch.ao.quantization.PerChannelMinMaxObserver):
            continue
        assert isinstance(quantizer, nn.Module) and isinstance(module.weight, torch.Tensor)
        if observer.min_val.numel():
            continue
        channel_count = module.weight.shape[observer.ch_axis]
        observer.min_val.resize_(channel_count).fill_(math.inf)
        observer.max_val.resize_(channel_count).fill_(-math.inf)
        for name, buffer in quantizer.named_buffers(recurse=False):
            if name in ("scale", "zero_point"):
                buffer.data = buffer.expand(channel_count).clone()
        observer.register_forward_pre_hook(_reset_unused_observer)
