"""A rank's gradients in PyTorch, and what must come of them."""

import sys

import torch

# With the period of a pattern that keeps every partial sum exact.
DTYPES = {"f32": (torch.float32, 4093), "bf16": (torch.bfloat16, 23)}


class Gradients:
    """`flats` has a tensor for each of the rank's shares. Share s holds s + 1 plus the pattern."""

    def __init__(self, case, rank):
        self.case, self.rank = case, rank
        dtype, period = DTYPES[case.dtype]
        self.pattern = torch.arange(period).to(dtype)
        elements = case.size // dtype.itemsize
        self.flats = [torch.empty(elements, dtype=dtype) for _ in range(case.shares)]
        self.fill()

    def _parts(self, flat):
        """As rows of one period, and what is left over."""
        period = len(self.pattern)
        whole = len(flat) // period * period
        return flat[:whole].view(-1, period), flat[whole:].view(1, -1)

    def fill(self):
        for share, flat in enumerate(self.flats, self.rank * self.case.shares):
            for part in self._parts(flat):
                part.copy_(self.pattern[: part.shape[1]] + (share + 1))

    def check(self, flat, is_mean):
        shares = self.case.ranks * self.case.shares
        expected = (self.pattern + (shares + 1) / 2) * (1 if is_mean else shares)
        for part in self._parts(flat):
            if not torch.equal(part, expected[: part.shape[1]].expand_as(part)):
                sys.exit("a sum is wrong")
