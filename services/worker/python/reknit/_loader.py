"""Loads batches, ahead of time if asked to, each under a seed of its own."""

import collections
import functools
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from . import _bits, _process, _random
from ._torch_internals import add_loader_process_initializer, get_iterated_dataset
from ._worker import Error

# Keeps the random numbers of loading apart from those of computing.
_LOADING = 0x9E3779B97F4A7C15


class Order(NamedTuple):
    """All that decides a batch."""

    seed: int | None  # None leaves the generators alone
    samples: list[int]
    step: int = 0
    share: int = 0


def is_dataset(data: object) -> bool:
    return hasattr(data, "__getitem__") and hasattr(data, "__len__")


def check_dataset(data: Any) -> None:
    if isinstance(data, DataLoader):
        raise Error("give reknit the data set, not a DataLoader: it deals the samples itself")
    if isinstance(data, IterableDataset) or not is_dataset(data):
        raise Error(
            f"{type(data).__name__} is a stream that cannot seek, so no worker could take over "
            "another's share. Give a data set with __len__ and __getitem__; job.steps also takes "
            "a function of (step, share)"
        )
    if not len(data):
        raise Error("the data set is empty")


class _Batches(Dataset[Any]):
    def __init__(self, data: Any, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        self._data, self._collate = data, collate_fn or default_collate

    def __getitem__(self, order: Order) -> Any:
        if order.seed is not None:
            _random.seed_all(order.seed ^ _LOADING)
        if not is_dataset(self._data):
            return self._data(order.step, order.share)
        if fetch_many := getattr(self._data, "__getitems__", None):
            return self._collate(fetch_many(order.samples))
        return self._collate([self._data[sample] for sample in order.samples])


def is_own_iterator(iterator: object) -> bool:
    """Whether a DataLoader's `iterator` belongs to a `Loader`."""
    return isinstance(get_iterated_dataset(iterator), _Batches)


def _as_it_is(batch: Any) -> Any:
    return batch


def _prepare_process(initialize: Callable[[int], None] | None, index: int) -> None:
    _process.die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C lets the step finish
    if initialize:
        initialize(index)


def _exit_on_parent_sigterm() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        continue
    os._exit(0)


def _filter_sigterm() -> None:
    """Slurm and systemd send SIGTERM to every process, and the worker needs its loader processes
    until the checkpoint is written. PyTorch's own shutdown sends it from the parent."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_exit_on_parent_sigterm, daemon=True).start()


@functools.cache
def install_sigterm_filter() -> None:
    """It also covers a script's own DataLoader, such as one for validation."""
    add_loader_process_initializer(_filter_sigterm)


class _Forecast:
    """A sampler that notes what it has handed out."""

    def __init__(self) -> None:
        self.orders: Iterable[Order] = ()
        self.issued: collections.deque[Order] = collections.deque()

    def __iter__(self) -> Iterator[Order]:
        for order in self.orders:
            self.issued.append(order)
            yield order


class Loader:
    def __init__(
        self,
        data: Any,
        collate_fn: Callable[[list[Any]], Any] | None,
        num_workers: int,
        pin_memory: bool = False,
        **options: Any,
    ) -> None:
        """`options` are DataLoader's `worker_init_fn`, `prefetch_factor` and `timeout`."""
        self._initialize_process = options.pop("worker_init_fn", None)
        self._options = options
        self._batches, self._forecast = _Batches(data, collate_fn), _Forecast()
        self._loaded: Iterator[Any] = iter(())
        self._processes: DataLoader[Any] | None = None
        self._num_workers, self._pin_memory = num_workers, pin_memory
        install_sigterm_filter()

    def _expect(self, orders: Iterable[Order]) -> None:
        if self._processes is None:
            self._processes = DataLoader(
                self._batches,
                batch_size=None,
                sampler=self._forecast,
                num_workers=self._num_workers,
                collate_fn=_as_it_is,
                pin_memory=self._pin_memory,
                worker_init_fn=functools.partial(_prepare_process, self._initialize_process),
                multiprocessing_context="fork",  # any other would run the script again
                generator=torch.Generator(),
                persistent_workers=True,
                **self._options,
            )
        self._forecast.issued.clear()
        self._forecast.orders = orders
        # The processes inherit the mask, which protects them until _filter_sigterm runs.
        signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            self._loaded = iter(self._processes)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)

    def restart(self) -> None:
        """The processes see the data set as it is now."""
        self.close()
        if self._num_workers:
            self._expect(())

    def load(self, order: Order, later: Iterable[Order]) -> Any:
        """`later` is a guess at the orders that follow. It is read only if the last was wrong."""
        if not self._num_workers:
            return self._batches[order]
        issued = self._forecast.issued
        if not issued or issued[0] != order:
            self._expect(itertools.chain([order], later))
        issued.popleft()  # also if it fails
        return next(self._loaded)

    def load_checked(self, order: Order) -> Any:
        """Loads it until one process has done so twice, and refuses data that does not repeat."""
        repeats = [order] * max(self._num_workers, 1)
        first = self.load(order, repeats)
        for _ in repeats:
            again = self.load(order, ())
        if not _bits.are_alike(first, again):
            raise Error(
                "the data gave two different batches for one share, so no worker could take over "
                "another's. It must not read from a stream that cannot seek, and a generator of "
                "its own must be given to reknit.Job"
            )
        return again

    def close(self) -> None:
        self._loaded, self._processes = iter(()), None
        self._forecast.issued.clear()
