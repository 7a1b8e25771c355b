"""reknit.Loop: what a torchrun script adds so that a rank can be replaced, and a run resumed."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from . import _extras
from ._batch_source import BatchSource, create_batch_source
from ._engine import engine
from ._loader import Order
from ._loop_state import FixedLoopState, ShrinkingLoopState
from ._random import is_generator
from ._worker import Error

_NEXT_BATCH = "the next of loop.batches"


class Loop:
    """Takes optimisers, schedulers, generators and anything else with a state_dict. Wrapped models
    are known. `state` is a dict for plain values.
    """

    def __init__(self, **objects: Any) -> None:
        self._engine = engine()
        if self._engine.is_started or self._engine.loop:
            raise Error("a script has one reknit.Loop, made before the first forward")
        self._members = self._engine.members
        is_fixed = self._members.has_fixed_ranks
        objects = {name: value for name, value in objects.items() if value is not None}
        _extras.check_objects(
            {n: value for n, value in objects.items() if not (is_fixed and is_generator(value))}
        )
        self.state: dict[str, Any] = {}
        self._loop_state = (FixedLoopState if is_fixed else ShrinkingLoopState)(objects, self.state)
        self._engine.loop, self._position = self._loop_state, self._loop_state.position
        self._engine.check_loop_covers_models()
        self._epoch_count: int | None = None
        self._has_counted = self._has_dealt = False

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def index(self) -> int:
        """Of the latest batch in its epoch, from 0. `enumerate` would restart on a joiner."""
        return self._position.index - 1

    @property
    def iteration(self) -> int:
        """Batches so far, over all epochs, the latest among them."""
        return self._position.iteration

    def _start(self) -> None:
        if self._engine.is_started:
            return
        if not self._engine.roots:
            raise Error("wrap the model in reknit.DistributedDataParallel before the loop begins")
        self._engine.start()
        self._members.is_catching_up = self._position.is_past_top

    def _count_once(self) -> None:
        if self._has_counted or self._has_dealt:
            raise Error(
                "a reknit.Loop keeps one position: call loop.epochs or loop.iterations once"
            )
        self._has_counted = True
        self._start()

    def _begin_iteration(self, call_name: str, is_last: bool) -> None:
        self._loop_state.begin_iteration(call_name, is_last)
        self._position.iteration += 1
        self._loop_state.is_in_iteration = True

    def iterations(self, count: int) -> Iterator[int]:
        """Like range(count), from where the job is, for a script that draws its own batches."""
        self._count_once()
        self._has_dealt = True
        try:
            while self.iteration < count and not self._engine.has_no_steps_left:
                self._begin_iteration("the next of loop.iterations", self.iteration + 1 == count)
                yield self.iteration - 1
        finally:
            self._loop_state.is_in_iteration = False
        self._loop_state.end_loop()

    def epochs(self, count: int) -> Iterator[int]:
        """Like range(count), from the epoch that the job is in."""
        self._count_once()
        self._epoch_count = count
        members, position, loop_state = self._members, self._position, self._loop_state
        try:
            while position.epoch < count and not self._engine.has_no_steps_left:
                self._has_dealt, members.is_at_top = False, True
                loop_state.begin_epoch()
                yield position.epoch
                position.advance_epoch()
                members.is_catching_up = loop_state.is_epoch_exhausted = False
        finally:
            members.is_at_top = members.is_catching_up = False
        loop_state.end_loop()

    def batches(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
    ) -> Iterator[Any]:
        """This rank's batches of what is left of the epoch. Skipped batches are not loaded.

        `dataset` may be the script's own DataLoader. With no sampler, the batches are those of a
        DataLoader over a DistributedSampler.
        """
        arguments: dict[str, Any] = {"sampler": sampler, "batch_sampler": batch_sampler}
        arguments |= {"collate_fn": collate_fn, "num_workers": num_workers}
        source = create_batch_source(
            dataset, batch_size, drop_last, arguments | {"pin_memory": pin_memory}
        )
        members, position = self._members, self._position
        if source.batch_sampler is not None and not members.has_fixed_ranks:
            raise Error(
                "loop.batches: a DataLoader or sampler of the script's own needs fixed ranks, and "
                "workers.on_failure is shrink. Give it the data set"
            )
        if self._has_dealt:
            raise Error(
                "loop.batches comes once in each turn of loop.epochs; evaluate with a DataLoader"
            )
        self._has_dealt = True
        self._start()
        members.is_at_top, position.is_past_top = False, True
        self._loop_state.begin_batches(source.get_members())
        base_seed = (
            source.draw_seed(position.epoch)
            if members.has_fixed_ranks
            else seed ^ torch.initial_seed()
        )
        if source.batch_sampler is not None:
            return self._follow_sampler(source, base_seed, *self._seek_sampler(source))
        assert batch_size
        self._end_catch_up()
        size = len(source.dataset)
        with torch.device("cpu"):  # whatever the script's default is
            generator = torch.Generator().manual_seed(seed + position.epoch)
            samples = torch.randperm(size, generator=generator) if shuffle else torch.arange(size)
        return self._deal(source, base_seed, samples, batch_size, drop_last)

    def _end_catch_up(self) -> None:
        if self._members.is_catching_up:
            self._loop_state.end_catch_up()
            self._members.is_catching_up = False

    def _create_order(self, source: BatchSource, base_seed: int, index: int, samples: Any) -> Order:
        """In the worker's own process a batch draws from the script's generators, as under a
        DataLoader. In a loader process it has a seed of its own, so that it can be skipped."""
        key = base_seed, self._position.epoch, self._members.rank, index
        return Order(hash(key) % 2**63 if source.num_workers else None, samples)

    def _is_last_epoch(self) -> bool:
        return self._epoch_count is None or self._position.epoch + 1 == self._epoch_count

    def _end_batches(self) -> None:
        self._loop_state.is_epoch_exhausted = True
        if self._epoch_count is None:
            self._loop_state.end_loop()

    # ---- The script's own sampler

    def _seek_sampler(self, source: BatchSource) -> tuple[Iterator[list[Any]], int | None]:
        batches, batch_count = source.iterate_indices()
        if not self._members.is_catching_up:
            return batches, batch_count
        assert isinstance(self._loop_state, FixedLoopState)
        snapshots, size = self._loop_state.snapshots, self._members.size
        old_size = snapshots.loaded_world_size or size
        index = self._position.index * old_size // size
        next_batches = list(itertools.islice(batches, index, index + 1))
        expected = snapshots.loaded_notes.get("next_batch") if old_size == size else None
        if expected and [expected] != list(map(_compute_batch_checksum, next_batches)):
            self._members.me.give_up(
                f"loop.batches: batch {index} of epoch {self.epoch} has other samples than before "
                "the restart. The sampler must depend only on the epoch and on seeded generators"
            )
        self._end_catch_up()
        self._position.index = index
        return itertools.chain(next_batches, batches), batch_count

    def _follow_sampler(
        self,
        source: BatchSource,
        base_seed: int,
        batches: Iterator[list[Any]],
        batch_count: int | None,
    ) -> Iterator[Any]:
        assert isinstance(self._loop_state, FixedLoopState)
        position, notes = self._position, self._loop_state.snapshots.notes
        orders: Iterator[Order] = (
            self._create_order(source, base_seed, index, samples)
            for index, samples in enumerate(batches, position.index)
        )
        later_orders: Iterator[Order] = iter(())
        if source.num_workers:
            orders, later_orders = itertools.tee(orders)
            next(later_orders, None)
        loader = source.create_loader()
        try:
            for order in orders:
                if self._engine.has_no_steps_left:
                    return
                notes["next_batch"] = _compute_batch_checksum(order.samples)
                is_last = position.index + 1 == batch_count and self._is_last_epoch()
                self._begin_iteration(_NEXT_BATCH, is_last)
                batch = loader.load(order, later_orders)
                position.index += 1
                yield batch
        finally:
            notes.pop("next_batch", None)
            self._loop_state.is_in_iteration = False
            loader.close()
        self._end_batches()

    # ---- Samples that the Loop deals

    def _deal(
        self,
        source: BatchSource,
        base_seed: int,
        samples: torch.Tensor,
        batch_size: int,
        drop_last: bool,
    ) -> Iterator[Any]:
        members, position, size = self._members, self._position, len(samples)

        def orders(start: int, rank: int, ranks: int) -> Iterator[Order]:
            for first in range(start, size, ranks * batch_size):
                # The last ones wrap round, so that no rank is left without a batch.
                count = min(batch_size, -(-(size - first) // ranks))
                # A fault must not bring a size that the script has never met: one sample is an
                # error for batch norm.
                if drop_last or position.has_resized:
                    count = batch_size
                places = (first + rank + ranks * torch.arange(count, device="cpu")) % size
                yield self._create_order(source, base_seed, first, samples[places].tolist())

        def has_batch_at(sample: int) -> bool:
            return size - sample >= (members.size * (batch_size - 1) + 1 if drop_last else 1)

        # A joiner has yet to learn the size, and the others have found that there is more.
        is_joining = not members.was_present and position.sample < size
        loader = source.create_loader()
        try:
            while is_joining or has_batch_at(position.sample):
                if self._engine.has_no_steps_left:
                    return
                is_joining = False
                is_last = not has_batch_at(position.sample + members.size * batch_size)
                self._begin_iteration(_NEXT_BATCH, is_last and self._is_last_epoch())
                position.first_size = position.first_size or members.size
                position.has_resized |= members.size != position.first_size
                ahead = orders(position.sample, members.rank, members.size)
                batch = loader.load(next(ahead), ahead)
                position.sample += members.size * batch_size
                position.index += 1
                yield batch
        finally:
            self._loop_state.is_in_iteration = False
            loader.close()
        self._end_batches()


def _compute_batch_checksum(samples: list[Any]) -> str:
    return str(zlib.crc32(repr(samples).encode()))
