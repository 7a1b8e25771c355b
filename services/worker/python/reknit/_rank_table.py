"""Every rank's per-rank state, of which every rank keeps a copy."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import _bits
from ._group import Group

_PREFIX = "reknit/ranks/"
Row = dict[str, bytes]


class RankTable:
    """A row is one rank's state in named parts. Only the parts that have changed are sent."""

    def __init__(self, members: Group) -> None:
        self._members = members
        self.rows: list[Row] = []

    def exchange(self, row: Row, header: Any = None) -> list[Any]:
        """Updates all rows, in one all-gather. Returns every rank's `header`."""
        members = self._members
        if len(self.rows) != members.size:
            self.rows = [{} for _ in range(members.size)]
        old_row = self.rows[members.rank]
        changed = {name: data for name, data in row.items() if old_row.get(name) != data}
        message = pickle.dumps((header, changed, list(old_row.keys() - row.keys())))
        headers = []
        result = members.meet("the start of an iteration", message)
        for stored_row, data in zip(self.rows, result.data, strict=True):
            other_header, changed, removed_names = pickle.loads(data)
            headers.append(other_header)
            stored_row.update(changed)
            for name in removed_names:
                del stored_row[name]
        return headers

    def export(self) -> dict[str, Tensor]:
        return {
            f"{_PREFIX}{rank}/{name}": torch.frombuffer(bytearray(data), dtype=torch.uint8)
            for rank, row in enumerate(self.rows)
            for name, data in row.items()
        }

    def load(self, tensors: Mapping[str, Tensor], world_size: int) -> None:
        self.rows = [{} for _ in range(world_size)]
        for path, tensor in tensors.items():
            if path.startswith(_PREFIX):
                rank, _, name = path.removeprefix(_PREFIX).partition("/")
                self.rows[int(rank)][name] = _bits.get_bytes(tensor)
