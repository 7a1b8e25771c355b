"""The state of a Loop with fixed ranks, as of the start of an iteration.

Tensors that are equal on all ranks are read only when the library asks for them. All else is
per-rank state, which goes to every rank at the start of each step. Above `_MAX_TRAVELLING_BYTES`
it goes only into checkpoints, and the loss of a rank restarts all from the newest one.
"""

import json
import pickle
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from . import _bits, _codec, _extras
from ._generator_states import PART_PREFIX, GeneratorStates
from ._group import Group
from ._native import lib
from ._pending_gradients import PendingGradients
from ._rank_table import RankTable, Row
from ._replica import Replica
from ._shadows import Shadows

_MAX_TRAVELLING_BYTES = 512 << 10
# Tensors up to this size are compared at every step, and larger ones at a classification.
_MAX_SMALL_TENSOR_BYTES = 16 << 10
_LOOP_STATE_PREFIX = "state/"
_TREE_PARTS = ("objects", "flags", "hyperparameters", "optimizers")
_CPU = torch.device("cpu")


def _count_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class Snapshots:
    """The library's provider of extra state."""

    def __init__(
        self, members: Group, replica: Replica, shadows: Shadows, extras: _extras.Extras
    ) -> None:
        self._members, self._me, self._monitor = members, members.me, members.monitor
        self._replica, self._shadows, self._extras = replica, shadows, extras
        self._table = RankTable(members)
        self.generators = GeneratorStates(replica.device)
        self.gradients = PendingGradients(replica.trained)
        self.notes: dict[str, str] = {}  # the Loop's own per-rank values
        self.loaded_notes: dict[str, str] = {}
        self.is_final = False  # the script has ended, so the state is saved as it is

        # From the last classification.
        self._layout: object = None
        self._per_rank_names: set[str] = set()
        self._per_rank_optimizer_bytes: int | None = None  # None if all optimizers are equal

        # Of the current snapshot.
        self._has_snapshot = self._is_at_start = False
        self._own_names: set[str] = set()
        self._versions: list[int] = []
        self._update_count = self._capture_count = self._small_crc = 0
        self._contents: _bits.Contents | None = None
        self._writes_before_commit = False
        self._loaded_index: tuple[dict[str, Any], set[str]] | None = None
        self._loaded_copy: tuple[dict[str, Tensor], list[Tensor]] | None = None
        self._held: list[Tensor] = []

    # ---- The start of an iteration

    def _is_per_rank(self, name: str) -> bool:
        return name in self._per_rank_names or name.startswith(_LOOP_STATE_PREFIX)

    def _get_shared_tensors(self) -> dict[str, Tensor]:
        tensors = self._extras.marked_tensors
        return {name: tensor for name, tensor in tensors.items() if not self._is_per_rank(name)}

    def _compute_small_crc(self) -> int:
        tensors = self._get_shared_tensors().values()
        return _bits.compute_crc(*(t for t in tensors if t.nbytes <= _MAX_SMALL_TENSOR_BYTES))

    def _build_row(self, local_buffers: dict[str, Tensor], is_checkpoint: bool) -> Row:
        tree, tensors = self._extras.get_marked_tree(), self._extras.marked_tensors
        optimizer_bytes = self._per_rank_optimizer_bytes
        is_partial = not is_checkpoint and (optimizer_bytes or 0) > _MAX_TRAVELLING_BYTES
        if optimizer_bytes is not None and not is_partial:
            tree, tensors = self._extras.export()
        gradients = self.gradients.export() if self._per_rank_names else {}
        own = {name: t for name, t in (tensors | gradients).items() if self._is_per_rank(name)}
        own |= self.gradients.export() if self.gradients.are_local else {}
        self._own_names = set(own)
        own_bytes = _count_bytes([*own.values(), *local_buffers.values()])
        row = {name: _codec.to_json(value) for name, value in tree.items()}
        row |= self.generators.parts | {"notes": _codec.to_json(self.notes)}
        if is_partial or (own_bytes > _MAX_TRAVELLING_BYTES and not is_checkpoint):
            row["partial"] = b"1"
        elif own or local_buffers:
            row["tensors"] = bytes(_codec.dumps([own, local_buffers], "per-rank state"))
        return row

    def _classify(self) -> None:
        """Finds the tensors that differ between ranks."""
        tree, tensors = self._extras.export()
        checksums = {
            name: _bits.compute_crc(tensor)
            for name, tensor in (tensors | self.gradients.export()).items()
        }
        sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
        message = zlib.crc32(_codec.to_json(tree["optimizers"])), checksums, sizes
        result = self._members.meet("the comparison of the ranks' state", pickle.dumps(message))
        tree_crcs, all_checksums, all_sizes = zip(*map(pickle.loads, result.data), strict=True)
        self._per_rank_names = {
            name
            for name in set().union(*all_checksums)
            if len({other.get(name) for other in all_checksums}) > 1
        }
        unmarked = self._per_rank_names - self._extras.marked_tensors.keys()
        self._per_rank_optimizer_bytes = None
        if unmarked & tensors.keys() or len(set(tree_crcs)) > 1:
            self._per_rank_optimizer_bytes = max(
                sum(other.get(name, 0) for name in unmarked) for other in all_sizes
            )

    def capture(self, is_checkpoint: bool) -> None:
        """All ranks call this together. It costs one all-gather, or three with a classification."""
        me = self._me
        self._loaded_index = self._loaded_copy = None
        self._extras.mark()
        self.generators.record()
        self.gradients.record()
        local_buffers = self._shadows.find_local()
        shared = self._get_shared_tensors().items()
        layout = (
            self._extras.count_optimizer_states(),
            [name for name, tensor in shared if tensor.nbytes > _MAX_SMALL_TENSOR_BYTES],
        )
        is_due = is_checkpoint or layout != self._layout or me.work.step.bit_count() == 1
        self._small_crc = self._compute_small_crc()
        headers = self._table.exchange(
            self._build_row(local_buffers, False), (is_checkpoint, is_due, self._small_crc)
        )
        checkpoint_flags, due_flags, small_crcs = zip(*headers, strict=True)
        if any(due_flags) or len(set(small_crcs)) > 1:
            self._classify()
            self._layout, self._small_crc = layout, self._compute_small_crc()
            self._table.exchange(self._build_row(local_buffers, any(checkpoint_flags)))
        self._begin_snapshot()

    def _begin_snapshot(self) -> None:
        self._has_snapshot = self._is_at_start = True
        self._versions, self._update_count = self._replica.versions(), self._monitor.update_count
        self._capture_count += 1
        # A write through `.data` changes no version, so some iterations compare contents too.
        if self._capture_count.bit_count() == 1 and not self._writes_before_commit:
            shared = self._get_shared_tensors().items()
            self._contents = _bits.Contents([*self._replica.named(), *shared])

    def leave_start(self) -> None:
        """The script runs from here on."""
        self._is_at_start = False
        self._held = []

    def before_commit(self) -> None:
        if self._contents:
            self._writes_before_commit |= bool(self._contents.first_changed())
            self._contents = None
        self.gradients.are_local = False

    # ---- Saving

    def _is_available(self) -> bool:
        if any("partial" in row for row in self._table.rows):
            return False
        return self._is_at_start or not (
            self._writes_before_commit
            or (self._contents and self._contents.first_changed())
            or self._monitor.update_count != self._update_count
            or self._replica.first_changed(self._versions)
            or self._extras.first_changed_since_mark(self._own_names)
            or self._compute_small_crc() != self._small_crc
            or not self.gradients.is_available()
        )

    def _export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tree, tensors = self._extras.export()
        tensors |= self.gradients.export() | self._table.export()
        if self._loaded_index:  # the library checks that a loaded state is saved as it was
            index, names = self._loaded_index
            return index, {name: tensor for name, tensor in tensors.items() if name in names}
        index = {"world_size": len(self._table.rows)}
        if "optimizers" not in self._table.rows[self._members.rank]:
            index["optimizers"] = tree["optimizers"]
        return index, {name: t for name, t in tensors.items() if name not in self._own_names}

    def save(self) -> None:
        if not self._has_snapshot:  # before the first step, each rank has what its script made
            self._held = _extras.put_extras(self._me, {"world_size": 0}, {})
        elif self.is_final or self._is_available():
            self._held = _extras.put_extras(self._me, *self._export())
        else:
            lib.reknit_set_consistent(self._me.handle, False)

    # ---- Loading

    @property
    def loaded_world_size(self) -> int:
        """0 if the snapshot has no per-rank state."""
        return len(self._table.rows)

    def _get_loaded_row(self) -> Row:
        rows, rank = self._table.rows, self._members.rank
        if rows and len(rows) != self._members.size and "optimizers" in rows[0]:
            self._me.give_up(
                f"the checkpoint has an optimizer state for each of {len(rows)} ranks, so it "
                f"cannot be resumed on {self._members.size}"
            )
        if rank < len(rows) or not rows:
            return rows[rank] if rows else {}
        return {name: data for name, data in rows[0].items() if not name.startswith(PART_PREFIX)}

    def _apply(self, index: dict[str, Any], shared: Mapping[str, Tensor]) -> None:
        row = self._get_loaded_row()
        tree = index | {name: json.loads(row[name]) for name in _TREE_PARTS if name in row}
        own, local_buffers = (
            _codec.loads(bytearray(row["tensors"]), _CPU) if "tensors" in row else ({}, {})
        )
        self._own_names = self._per_rank_names = set(own)
        tensors = {**shared, **{name: _bits.get_stored(tensor) for name, tensor in own.items()}}
        self._extras.restore(tree, tensors)
        self._shadows.load(local_buffers)
        self.gradients.load(tensors)
        self.generators.load(row)
        self.generators.restore()
        self.loaded_notes = json.loads(row.get("notes", "{}"))
        self._small_crc = self._compute_small_crc()
        self._begin_snapshot()

    def load(self) -> None:
        index, tensors = _extras.get_extras(self._me)
        if index.get("world_size") == 0:
            self._members.require_full_restart("a model that differs from the other ranks'")
            return
        self._table.load(tensors, index.get("world_size", 0))
        self._loaded_index = index, set(tensors)
        self._apply(index, tensors)

    def keep_loaded_copy(self) -> None:
        """Before code that the loaded state has already been through runs again."""
        assert self._loaded_index
        _, tensors = self._export()
        self._loaded_copy = (
            {
                name: _bits.get_stored(tensor).to(_CPU, copy=True)
                for name, tensor in tensors.items()
            },
            [b.memory.to(_CPU, copy=True) for b in self._replica.trained + self._replica.frozen],
        )

    def restore_loaded_copy(self) -> None:
        assert self._loaded_index
        assert self._loaded_copy
        (tensors, declared), self._loaded_copy = self._loaded_copy, None
        self._replica.settle()
        bindings = self._replica.trained + self._replica.frozen
        for binding, copy in zip(bindings, declared, strict=True):
            binding.memory.copy_(copy)
        self._apply(self._loaded_index[0], tensors)
        self.leave_start()
