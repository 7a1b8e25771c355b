"""The gradients that are in `.grad` at the start of an iteration, which a snapshot must hold."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from ._replica import Binding
from ._torch_internals import get_version

_PREFIX = "reknit/gradients/"
_get_gradient = attrgetter("grad")


class PendingGradients:
    """Most scripts discard them before the next backward, so they are copied only for a script
    that has been seen to add to them. No reference is held, since that too would force a copy."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        self._parameters = [binding.tensor for binding in bindings]
        self._names = [_PREFIX + binding.name for binding in bindings]
        self._recorded: dict[int, tuple[int, int]] = {}  # id and version, by parameter index
        self._copies: dict[str, Tensor] | None = None
        self._is_accumulating = self._is_lost = False
        self._has_backward_begun = True
        self.are_local = False  # a backward that is not synchronised has run since the commit

    def record(self) -> None:
        gradients = enumerate(map(_get_gradient, self._parameters))
        self._recorded = {i: (id(g), get_version(g)) for i, g in gradients if g is not None}
        self._has_backward_begun = self._is_lost = False
        self._copies = None
        if self._is_accumulating:
            self._copies = {name: tensor.clone() for name, tensor in self.export().items()}

    def _find_surviving(self) -> dict[int, Tensor]:
        pairs = ((index, self._parameters[index].grad) for index in self._recorded)
        return {i: g for i, g in pairs if g is not None and id(g) == self._recorded[i][0]}

    def begin_backward(self) -> None:
        if self._has_backward_begun:
            return
        self._has_backward_begun = True
        if self._recorded and self._find_surviving():
            self._is_accumulating = self._is_lost = True
        self._recorded = {}

    def is_available(self) -> bool:
        if self._copies is not None:
            return True
        surviving = self._find_surviving().items()
        return not self._is_lost and all(
            get_version(g) == self._recorded[i][1] for i, g in surviving
        )

    def export(self) -> dict[str, Tensor]:
        if self._copies is not None:
            return self._copies
        return {self._names[i]: g.detach().to_dense() for i, g in self._find_surviving().items()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, parameter in zip(self._names, self._parameters, strict=True):
            stored = tensors.get(name)
            if stored is not None and parameter.is_complex() and not stored.is_complex():
                stored = torch.view_as_complex(stored)
            parameter.grad = None if stored is None else torch.empty_like(parameter).copy_(stored)
        self._is_accumulating = False
        self.record()
