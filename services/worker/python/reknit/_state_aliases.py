"""Keeps a tensor in `loop.state` identical to the script's variable for it, across a load."""

from typing import Any

import torch


class StateAliases:
    """After `total = loop.state["total"] = torch.zeros(1)`, the script adds to `total` in place.

    An entry that the script has assigned again is not loaded in place: its first tensor may be a
    constant, or a parameter.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._tensors: dict[str, torch.Tensor] = {}
        self._loaded_keys: list[str] = []

    def record(self) -> None:
        self._tensors = {k: v for k, v in self._values.items() if isinstance(v, torch.Tensor)}

    def state_dict(self) -> dict[str, Any]:
        return {"keys": [k for k, t in self._tensors.items() if self._values.get(k) is t]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded_keys = state["keys"]

    def restore(self) -> None:
        """Call it after `loop.state` has been loaded."""
        for key in self._loaded_keys:
            tensor, loaded = self._tensors.get(key), self._values[key]
            if tensor is not None and tensor.shape == loaded.shape:
                self._values[key] = tensor
                tensor.detach().copy_(loaded)
