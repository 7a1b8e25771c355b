"""With fixed ranks, decides when replicas must be equal, and compares them at the script's end."""

import pickle
import weakref
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _bits, _replica
from ._steerers import parameters_of
from ._torch_internals import get_version
from ._worker import Minutes, Worker, warn

_PROBED_TENSOR_COUNT, _PROBED_ELEMENT_COUNT = 8, 16
_BYPASS_HINT = (
    "Call the DistributedDataParallel wrapper in forward, not its `.module`, and do not replace "
    "its parameters"
)


class _FinalState(NamedTuple):
    checksums: dict[str, int]
    probe_at_update: bytes  # empty if no optimizer has applied an averaged gradient
    is_modified_since_update: bool
    write_count: int
    has_unreduced_update: bool


class ReplicaMonitor:
    """Replicas must be equal after an optimizer step, and may differ at any other time.

    SAM perturbs each rank's weights between steps, and after training rank 0 may load its best
    checkpoint. Such writes show in the version counters, or in a probe of a few elements.
    """

    def __init__(self, me: Worker, all_gather: Callable[[str, bytes], Minutes]) -> None:
        self._me, self._all_gather = me, all_gather
        self.modules: list[nn.Module] = []
        self.ignored_ids: Container[int] = ()
        self.compares_unwrapped = True  # False once the script may synchronise through PyTorch
        self.commit_count = self.update_count = 0
        # By optimizer: `commit_count` at its last step, or None if it trains no wrapped model.
        self._commit_counts: weakref.WeakKeyDictionary[Optimizer, int | None] = (
            weakref.WeakKeyDictionary()
        )
        self._unwrapped: list[Tensor] = []
        self._parameters: list[Tensor] = []
        self._probed: list[Tensor] = []
        self._probe: Tensor | None = None
        self._write_count = self._commit_count_at_update = 0
        self._has_unreduced_update = False
        register_optimizer_step_post_hook(self._on_optimizer_step)

    def _find_parameters(self) -> dict[str, Tensor]:
        roots = {f"model{i + 1}/" if i else "": module for i, module in enumerate(self.modules)}
        return {
            prefix + key: tensor
            for prefix, module in _replica.kept_modules(roots)
            for key, tensor in _replica.find_tensors(module)
            if isinstance(tensor, nn.Parameter)
            and _bits.has_bits(tensor)
            and id(tensor) not in self.ignored_ids
        }

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        self._parameters = list(self._find_parameters().values())
        own_ids = set(map(id, parameters_of(optimizer)))
        trained = [parameter for parameter in self._parameters if id(parameter) in own_ids]
        self._commit_counts[optimizer] = 0 if trained else None
        if not self.modules and self.compares_unwrapped:
            self._unwrapped = parameters_of(optimizer)
        if trained:
            self._probed = [
                parameter.detach()
                .as_strided([min(parameter.numel(), _PROBED_ELEMENT_COUNT)], [1])
                .view(torch.uint8)
                for parameter in trained[:: -(-len(trained) // _PROBED_TENSOR_COUNT)]
                if parameter.device == trained[0].device
            ]
            self._probe = None

    def _count_writes(self) -> int:
        return sum(map(get_version, self._parameters))

    def _on_optimizer_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._on_optimizer_step)(optimizer, (), {})  # type: ignore[no-untyped-call]
            return
        if optimizer not in self._commit_counts:
            self._add_optimizer(optimizer)
        previous_count = self._commit_counts[optimizer]
        if previous_count is None:
            return
        self.update_count += 1
        self._commit_counts[optimizer] = self.commit_count
        self._has_unreduced_update = previous_count == self.commit_count
        if not self._has_unreduced_update:
            self._probe, self._write_count = torch.cat(self._probed), self._count_writes()
            self._commit_count_at_update = self.commit_count
        elif self.commit_count:
            warn(f"optimizer.step() follows no synchronised backward. {_BYPASS_HINT}")

    def _is_modified_since_update(self) -> bool:
        return (
            self._probe is None
            or self._count_writes() != self._write_count
            or not torch.equal(torch.cat(self._probed), self._probe)
        )

    def is_at_update(self) -> bool:
        """Whether the last commit has been applied, and nothing has been written since."""
        is_applied = self._commit_count_at_update == self.commit_count
        return is_applied and not self._is_modified_since_update()

    # ---- The end of the script

    def _get_final_state(self) -> _FinalState:
        parameters = self._find_parameters()
        if not self.modules and self.compares_unwrapped:
            unwrapped = enumerate(filter(_bits.has_bits, self._unwrapped))
            parameters = {f"the optimizer's parameter {index}": p for index, p in unwrapped}
        return _FinalState(
            {name: _bits.compute_crc(p) for name, p in parameters.items() if p.requires_grad},
            b"" if self._probe is None else bytes(self._probe.tolist()),
            self._is_modified_since_update(),
            sum(map(get_version, parameters.values())),
            self._has_unreduced_update,
        )

    def _explain_difference(self, states: list[_FinalState]) -> str | None:
        """Returns None if the script has changed some ranks' model after training."""
        if not self.modules:
            return "No model was wrapped in DistributedDataParallel, so no gradient was averaged"
        if all(state.has_unreduced_update for state in states):
            return f"The last optimizer steps used gradients that were not averaged. {_BYPASS_HINT}"
        if len({state.probe_at_update for state in states}) > 1:
            is_intended = False
        elif states[0].probe_at_update:
            is_intended = any(state.is_modified_since_update for state in states)
        else:
            is_intended = not self.commit_count or len({s.write_count for s in states}) > 1
        if is_intended:
            return None
        return "Every rank must apply the same update, with the same learning rate"

    def compare_final_replicas(self) -> None:
        """Exits with status 2, which is not retried: a restart would only resume the difference."""
        result = self._all_gather("the end of its program", pickle.dumps(self._get_final_state()))
        states: list[_FinalState] = [pickle.loads(data) for data in result.data]
        differences = (
            f"{name} on rank {rank} differs from rank 0's"
            for rank, state in enumerate(states)
            for name, checksum in state.checksums.items()
            if states[0].checksums.get(name, checksum) != checksum
        )
        difference = next(differences, None)
        if difference and (cause := self._explain_difference(states)):
            self._me.give_up(
                f"the replicas have diverged: at the end of the script, {difference}. {cause}"
            )
