"""The forms in which `loop.batches` takes its data, reduced to one."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from ._loader import Loader, check_dataset
from ._worker import Error


@dataclass
class BatchSource:
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None
    num_workers: int
    pin_memory: bool
    # The script's own. With None, the Loop deals the samples over the ranks.
    batch_sampler: Iterable[Sequence[Any]] | None = None
    generator: torch.Generator | None = None
    has_persistent_workers: bool = False
    loader_options: dict[str, Any] = field(default_factory=dict)

    def create_loader(self) -> Loader:
        return Loader(
            self.dataset, self.collate_fn, self.num_workers, self.pin_memory, **self.loader_options
        )

    def get_members(self) -> dict[str, object]:
        """The objects that may hold random number generators."""
        return {
            "data": self.dataset,
            "collate_fn": self.collate_fn,
            "batch_sampler": self.batch_sampler,
            "sampler": getattr(self.batch_sampler, "sampler", None),
            "generator": self.generator,
        }

    def draw_seed(self, epoch: int) -> int:
        """Draws when a DataLoader does, so that the script's other random numbers stay the same."""
        if self.has_persistent_workers and epoch:
            return torch.initial_seed()
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.generator)
        return int(seed)

    def iterate_indices(self) -> tuple[Iterator[list[Any]], int | None]:
        """Returns each batch's indices and the batch count, if the sampler has a length.

        Such a sampler is consumed at once, so that prefetching cannot move its random draws.
        """
        assert self.batch_sampler is not None
        batches = map(list, self.batch_sampler)
        try:
            batch_count = len(self.batch_sampler)  # type: ignore[arg-type]
        except TypeError:
            return batches, None
        listed = list(itertools.islice(batches, batch_count + 1))
        is_complete = len(listed) <= batch_count
        return itertools.chain(listed, batches), len(listed) if is_complete else None


def _convert_loader(loader: DataLoader[Any]) -> BatchSource:
    check_dataset(loader.dataset)
    batch_sampler, collate_fn = loader.batch_sampler, loader.collate_fn
    if batch_sampler is None:  # batch_size=None: each item is a batch
        batch_sampler = BatchSampler(loader.sampler, 1, False)
        collate_fn = lambda items: loader.collate_fn(items[0])  # noqa: E731
    options = ("worker_init_fn", "prefetch_factor", "timeout") if loader.num_workers else ()
    return BatchSource(
        loader.dataset,
        collate_fn,
        loader.num_workers,
        loader.pin_memory,
        batch_sampler,
        loader.generator,
        loader.persistent_workers,
        {name: getattr(loader, name) for name in options},
    )


def create_batch_source(
    data: Any, batch_size: int | None, drop_last: bool, arguments: dict[str, Any]
) -> BatchSource:
    """`arguments` are the others of `loop.batches` that DataLoader has too."""
    if isinstance(data, DataLoader):
        named = {"batch_size": batch_size, "drop_last": drop_last} | arguments
        if given := [name for name, value in named.items() if value not in (None, False)]:
            raise Error(f"loop.batches: {given[0]} cannot be given beside a DataLoader")
        return _convert_loader(data)
    check_dataset(data)
    sampler, batch_sampler = arguments.pop("sampler"), arguments["batch_sampler"]
    if batch_sampler is not None:
        if sampler is not None or batch_size is not None or drop_last:
            raise Error("loop.batches: batch_sampler excludes batch_size, sampler and drop_last")
    elif batch_size is None or batch_size < 1:
        raise Error(f"loop.batches needs a batch_size of at least 1, not {batch_size}")
    elif sampler is not None:
        arguments["batch_sampler"] = BatchSampler(sampler, batch_size, drop_last)
    return BatchSource(data, **arguments)
