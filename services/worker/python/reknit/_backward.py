"""Intercepts a share's backward calls, so that one that raises adds nothing to the gradient."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

from torch import Tensor

from ._torch_internals import get_version
from ._worker import Error

_get_gradient = attrgetter("grad")
# A parameter's `.grad` before a backward, and its version counter then.
_Snapshot = tuple[Tensor | None, int]


def has_any_gradient(parameters: Sequence[Tensor]) -> bool:
    return any(map(is_not, map(_get_gradient, parameters), repeat(None)))


class BackwardInterceptor:
    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = names
        self._parameters: Sequence[Tensor] = ()
        self._is_in_backward = False
        # Gradients in which a failed backward's terms are mixed with earlier ones.
        self._corrupted: list[Tensor] = []
        self._refusal: str | None = None
        # The share has called backward with create_graph=True, so `.grad` must keep its graph.
        self.has_graph = False

    def begin_share(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._corrupted = parameters, []
        self._refusal, self.has_graph = None, False

    def run_backward(self, run_engine: Callable[[], Any], create_graph: bool) -> Any:
        self.has_graph |= create_graph
        if self._is_in_backward:  # reentrant checkpointing
            return run_engine()
        self._check_corrupted_gradients()
        snapshots: list[_Snapshot] = []
        if has_any_gradient(self._parameters):
            gradients = map(_get_gradient, self._parameters)
            snapshots = [(g, 0 if g is None else get_version(g)) for g in gradients]
        self._is_in_backward = True
        try:
            return run_engine()
        except BaseException:
            self._roll_back(snapshots or [(None, 0)] * len(self._parameters))
            raise
        finally:
            self._is_in_backward = False

    def _roll_back(self, snapshots: Sequence[_Snapshot]) -> None:
        for parameter, (gradient, version) in zip(self._parameters, snapshots, strict=True):
            if gradient is None:
                parameter.grad = None
            elif parameter.grad is not gradient or get_version(gradient) != version:
                self._corrupted.append(parameter)

    def _check_corrupted_gradients(self) -> None:
        """The script may have reset them with zero_grad, and otherwise the share is refused."""
        for parameter in self._corrupted:
            if parameter.grad is not None and parameter.grad.to_dense().any():
                self._refusal = self._refusal or self._names[id(parameter)]
        self._corrupted = []

    def check_share(self) -> None:
        """Not in `run_backward`, where the script's handler would catch the error."""
        self._check_corrupted_gradients()
        if self._refusal and has_any_gradient(self._parameters):
            raise Error(
                f"a backward raised after it had added to the gradient of {self._refusal} from an "
                "earlier backward of this share, and the two cannot be separated. Call "
                "zero_grad() in the exception handler, then repeat the share's passes or skip it"
            )
