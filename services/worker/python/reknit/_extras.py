"""The state beside the modules' tensors: optimisers, other objects, plain values and flags."""

import json
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from . import _codec, _hyperparameters, _tensors
from . import _native as native
from ._native import lib
from ._replica import Replica
from ._steerers import parameters_of
from ._torch_internals import get_version
from ._worker import Error, Worker, warn
from ._wrapped_state import find_wrapped_state, has_default_state_dict

# Holds the JSON that says what the other extras are.
_INDEX = "reknit/state.json"
_FLAG_DIGITS = bytes.maketrans(b"\0\1", b"01")


def check_objects(objects: Mapping[str, Any]) -> None:
    for name, value in objects.items():
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise Error(
                f"{name} is a {type(value).__name__}, which has no state_dict and load_state_dict. "
                "Plain values go into `.state`"
            )


def put_extras(me: Worker, tree: Any, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """For REKNIT_SAVE. Returns the host copies, which must be kept until the next work."""
    index = torch.frombuffer(bytearray(_codec.to_json(tree)), dtype=torch.uint8)
    copies = []
    for name, tensor in {**tensors, _INDEX: index}.items():
        copies.append(tensor.detach().resolve_conj().resolve_neg().cpu().contiguous())
        me.check(
            lib.reknit_put_extra(me.handle, name.encode(), _tensors.describe(name, copies[-1]))
        )
    return copies


def get_extras(me: Worker) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """For REKNIT_LOAD. The tensors are borrowed."""
    tensors: dict[str, torch.Tensor] = {}
    given = native.Tensor()
    while name := lib.reknit_get_extra(me.handle, len(tensors), given):
        tensors[name.decode()] = _tensors.borrow(given, torch.device("cpu"))
    return json.loads(_tensors.pack([tensors.pop(_INDEX)]).rstrip(b"\0")), tensors


def _by_key(mapping: Any) -> Any:
    """Loading into an object keeps the order of the keys that it has already."""
    is_plain = type(mapping) is dict and set(map(type, mapping)) == {str}
    return dict(sorted(mapping.items())) if is_plain else mapping


def _versions(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    return {name: get_version(t) for name, t in tensors.items() if not t.is_inference()}


class Extras:
    """The library may ask for the state in the middle of a step, when the script has moved on.

    So the small values are marked at each step's boundary. Tensors stay as they are during a step.
    """

    def __init__(
        self, me: Worker, replica: Replica, objects: Mapping[str, Any], values: dict[str, Any]
    ) -> None:
        self._me, self._replica, self._given, self._values = me, replica, objects, values
        self._wrapped = find_wrapped_state(objects, replica.tensors_by_name)
        self._script_hyperparameters = _hyperparameters.read_hyperparameters(
            dict(objects) | self._wrapped
        )
        self._initial_hyperparameters = self._script_hyperparameters
        self._held: list[torch.Tensor] = []
        self.mark()

    def _select_objects(self, is_legacy: bool) -> None:
        """Release 0.3.0 saved neither wrapped objects nor initial hyperparameters.

        A loaded state must be saved exactly as it was, so `is_legacy` omits both until a `mark`.
        """
        self._is_legacy = is_legacy
        self._objects = dict(self._given) | ({} if is_legacy else self._wrapped)
        self._ordinary = {n: v for n, v in self._objects.items() if has_default_state_dict(v)}

    def _name_of(self, parameter: torch.Tensor, optimizer: str) -> str:
        if id(parameter) not in self._replica.names:
            raise Error(
                f"{optimizer} trains a tensor of shape {list(parameter.shape)} that is in none of "
                "the modules that reknit was given"
            )
        return self._replica.names[id(parameter)]

    def _small_state(self, name: str, value: Any) -> Any:
        if name not in self._ordinary:
            return _by_key(value.state_dict())
        return [_by_key(dict(group, params=len(group["params"]))) for group in value.param_groups]

    def _encode_small(self, encoder: _codec.Encoder) -> dict[str, Any]:
        tree = {n: encoder.encode(self._small_state(n, v), n) for n, v in self._given.items()}
        tree["reknit/values"] = encoder.encode(self._values, "state")
        if self._wrapped and not self._is_legacy:
            encoder.deduplicate_tensors()  # a wrapper's state_dict may already list them
            tree |= {
                n: encoder.encode(self._small_state(n, v), n) for n, v in self._wrapped.items()
            }
        return tree

    def fingerprint(self) -> dict[str, Any]:
        encoder = _codec.Encoder()
        tree = self._encode_small(encoder)
        return tree | _versions(encoder.tensors)

    def first_changed(self, fingerprint: dict[str, Any]) -> str | None:
        now = self.fingerprint()
        # As text too, because a NaN differs from itself.
        changed = (
            name
            for name, tree in now.items()
            if tree != fingerprint.get(name) and repr(tree) != repr(fingerprint.get(name))
        )
        name = next(changed, None)
        return "job.state" if name == "reknit/values" else name

    def mark(self, is_legacy: bool = False) -> None:
        self._select_objects(is_legacy)
        self._marked = _codec.Encoder()
        self._tree = self._encode_small(self._marked)
        self._flags = self._replica.flags()
        # Such as a learning rate that is a tensor.
        for name, tensor in self._marked.tensors.items():
            if not tensor.dim():
                self._marked.tensors[name] = tensor.detach().clone()
        self._versions = _versions(self._marked.tensors)
        self._optimised = {name: parameters_of(o) for name, o in self._ordinary.items()}
        self._states = {name: (o.state, len(o.state)) for name, o in self._ordinary.items()}

    def first_changed_since_mark(self, excluded: Container[str] = ()) -> str | None:
        """Among what the mark holds no copy of."""
        for name, version in _versions(self._marked.tensors).items():
            if version != self._versions[name] and name not in excluded:
                return name
        for name, (state, size) in self._states.items():
            if self._ordinary[name].state is not state or len(state) < size:
                return f"{name}.state"
        return None

    def _encode_optimizer(self, name: str, optimizer: Optimizer, encoder: _codec.Encoder) -> Any:
        if name in self._wrapped:
            encoder.deduplicate_tensors()
        parameters = self._optimised[name]
        states = {
            self._name_of(parameter, name): optimizer.state[parameter]
            for parameter in parameters
            if optimizer.state.get(parameter) and id(parameter) not in self._replica.ignored
        }
        rest = {k: v for k, v in optimizer.state.items() if not isinstance(k, torch.Tensor)}
        names = [self._name_of(parameter, name) for parameter in parameters]
        return [names, encoder.encode(states, name), encoder.encode(rest, name)]

    @property
    def marked_tensors(self) -> dict[str, torch.Tensor]:
        """All but the optimizers' state."""
        return self._marked.tensors

    def find_live_tensors(self) -> list[torch.Tensor]:
        """Like `marked_tensors`, but never copies."""
        encoder = _codec.Encoder()
        self._encode_small(encoder)
        return list(encoder.tensors.values())

    def count_optimizer_states(self) -> list[int]:
        return [size for _, size in self._states.values()]

    def get_marked_tree(self) -> dict[str, Any]:
        tree: dict[str, Any] = {
            "objects": self._tree,
            "flags": bytes(self._flags).translate(_FLAG_DIGITS).decode(),
        }
        if not self._is_legacy:
            tree["hyperparameters"] = self._initial_hyperparameters
        return tree

    def export(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        encoder = _codec.Encoder()
        encoder.tensors.update(self._marked.tensors)
        encoder.tensors.update({b.name: b.memory for b in self._replica.elsewhere})
        tree = self.get_marked_tree()
        optimizers = {n: self._encode_optimizer(n, o, encoder) for n, o in self._ordinary.items()}
        # The order of the keys is part of the digest.
        first = {"objects": tree.pop("objects"), "flags": tree.pop("flags")}
        return first | {"optimizers": optimizers} | tree, encoder.tensors

    def save(self) -> None:
        self._held = put_extras(self._me, *self.export())

    def release(self) -> None:
        """Lets go of the copies that the last `save` made."""
        self._held = []

    def load(self) -> None:
        tree, tensors = get_extras(self._me)
        if "objects" not in tree:
            self._me.give_up("the checkpoint needs workers.on_failure: replace, which wrote it")
        self.restore(tree, tensors)

    def restore(self, tree: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
        is_legacy = "hyperparameters" not in tree
        self.mark(is_legacy)
        theirs, ours = (
            sorted(name for name in names if not name.startswith("reknit/"))
            for names in (tree["objects"], self._tree)
        )
        if theirs != ours:
            self._me.give_up(f"the job's state holds {theirs}, and this script keeps {ours}")
        decoder = _codec.Decoder(tensors, self._marked.functions, self._replica.device)
        for name, optimizer in self._ordinary.items():
            names = tree["optimizers"][name][0]
            self._regroup(optimizer, names, decoder.decode(tree["objects"][name]))
        for binding in self._replica.elsewhere:
            binding.memory.copy_(_tensors.as_dtype(tensors[binding.name], binding.memory.dtype))
        self._load_small(tree["objects"], [flag == "1" for flag in tree["flags"]], decoder)
        # Last, since a wrapper's load_state_dict may replace its inner optimiser's state.
        for name, optimizer in self._ordinary.items():
            self._load_optimizer(optimizer, *decoder.decode(tree["optimizers"][name][1:]))
        self._initial_hyperparameters = tree.get("hyperparameters", self._initial_hyperparameters)
        self.mark(is_legacy)
        if step := lib.reknit_get_resumed_step(self._me.handle):
            self._report_resume(step)

    def _report_resume(self, step: int) -> None:
        initial_values = self._initial_hyperparameters
        if self._is_legacy:
            initial_values = _hyperparameters.estimate_initial_values(self._given)
            for name, value in self._wrapped.items():
                if has_default_state_dict(value) and not value.state:
                    warn(f"the checkpoint of step {step} has no state for {name}, which restarts")
        if overrides := _hyperparameters.describe_overrides(
            self._script_hyperparameters, initial_values, self._objects
        ):
            warn(
                f"resumed from the checkpoint of step {step}, whose values override the script's: "
                f"{overrides}. To change a value in a resumed job, assign it inside the loop"
            )

    def rewind(self) -> None:
        """Puts the small values back to what they were at the mark."""
        tensors = {n: _tensors.storable(t.detach()) for n, t in self._marked.tensors.items()}
        decoder = _codec.Decoder(tensors, self._marked.functions, self._replica.device)
        self._load_small(self._tree, self._flags, decoder)

    def _load_small(self, tree: dict[str, Any], flags: list[bool], decoder: _codec.Decoder) -> None:
        for name, value in self._objects.items():
            if name not in self._ordinary and name in tree:
                value.load_state_dict(decoder.decode(tree[name]))
        # Last, since a scheduler that is loaded may set the learning rate.
        for name, optimizer in self._ordinary.items():
            for group, loaded in zip(
                optimizer.param_groups, decoder.decode(tree[name]), strict=False
            ):
                # The keys keep their order, which a wrapper's state_dict exposes.
                for key in group.keys() - loaded.keys():
                    del group[key]
                group.update(loaded, params=group["params"])
        _codec.refill(self._values, decoder.decode(tree["reknit/values"]), set())
        self._replica.set_flags(flags)

    def _regroup(self, optimizer: Optimizer, names: list[str], groups: list[Any]) -> None:
        """The script may have added groups since it began."""
        parameters = [self._replica.tensors_by_name[name] for name in names]
        del optimizer.param_groups[len(groups) :]
        optimizer.param_groups += [{} for _ in groups[len(optimizer.param_groups) :]]
        for group, loaded in zip(optimizer.param_groups, groups, strict=True):
            group["params"], parameters = (
                parameters[: loaded["params"]],
                parameters[loaded["params"] :],
            )

    def _load_optimizer(self, optimizer: Optimizer, states: Any, rest: Any) -> None:
        for key in [key for key in optimizer.state if id(key) not in self._replica.ignored]:
            del optimizer.state[key]
        optimizer.state.update({self._replica.tensors_by_name[n]: s for n, s in states.items()})
        optimizer.state.update(rest)
