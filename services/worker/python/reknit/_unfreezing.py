"""Parameters that were declared without a gradient slot, and get one when they are unfrozen."""

import ctypes

from ._backward import has_any_gradient
from ._native import lib
from ._replica import Binding, Replica, create_alias_error
from ._worker import Error, Worker


class FrozenParameters:
    """The job's plan decides which have a slot, so a hot spare follows without computing."""

    def __init__(self, me: Worker, replica: Replica) -> None:
        self._me, self._replica = me, replica
        self._declared_trained = replica.trained
        self._declared_frozen = [binding for binding in replica.frozen if binding.tensor.numel()]
        self._generation = 0
        self._set_frozen(self._declared_frozen)

    def _set_frozen(self, bindings: list[Binding]) -> None:
        self._frozen, self._tensors = bindings, [binding.tensor for binding in bindings]

    def has_gradients(self) -> bool:
        return has_any_gradient(self._tensors)

    def request_slots(self) -> None:
        """For all that require a gradient. The library discards the share in progress."""
        unfrozen: dict[int, Binding] = {}
        for binding in self._frozen:
            tensor = binding.tensor
            if binding.id < 0 and tensor.grad is not None:
                raise Error(
                    f"{binding.name} has a gradient, and is on {tensor.device}, not on "
                    f"{self._replica.device}"
                )
            if binding.id >= 0 and (tensor.requires_grad or tensor.grad is not None):
                unfrozen[binding.id] = binding
            tensor.grad = None
        for binding in self._frozen:
            if unfrozen.get(binding.id, binding) is not binding:
                raise create_alias_error(unfrozen[binding.id], binding)
        ids = (ctypes.c_int * len(unfrozen))(*unfrozen)
        self._me.check(lib.reknit_unfreeze(self._me.handle, len(ids), ids))

    def update_trained_parameters(self) -> bool:
        """Sets the replica's `trained` to those with a slot. Returns whether that changed it."""
        if self._me.work.generation == self._generation:
            return False
        self._generation = self._me.work.generation
        frozen: list[Binding] = []
        trained = list(self._declared_trained)
        for binding in self._declared_frozen:
            has_slot = lib.reknit_bucket(self._me.handle, binding.id) >= 0
            (trained if has_slot else frozen).append(binding)
        if trained == self._replica.trained:
            return False
        self._replica.trained = trained
        self._set_frozen(frozen)
        return True
