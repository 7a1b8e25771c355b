"""The live workers as a group with ranks, and collectives made of their meetings."""

import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Sequence

import torch

from . import _tensors
from ._native import lib
from ._ranks import gather_ranks
from ._replica_monitor import ReplicaMonitor
from ._worker import Error, Minutes, worker

_HAS_DATA = b"\1"
_TENSORS_NAMED = 3
_callbacks: list[Callable[[int, int], object]] = []


def _warn_of_stale_notes(is_new_rank_0: bool, is_resized: bool) -> None:
    if is_new_rank_0:
        warnings.warn(
            "rank 0 has gone, and this worker is rank 0 now. If the script noted at its start "
            "who logs or saves, nobody does: ask dist.get_rank(), or use reknit.on_change",
            stacklevel=1,
        )
    if is_resized:
        warnings.warn(
            "the world size has changed. If the script divides by the one that it noted at its "
            "start, that is wrong now: ask dist.get_world_size(), or use reknit.on_change. A "
            "DistributedSampler still deals to the old ranks, and loop.batches to the live ones",
            stacklevel=1,
        )


class Group:
    """With workers.on_failure: shrink, ranks change at an all-gather or a commit, on all alike."""

    def __init__(self) -> None:
        self.me = worker()
        self.workers: list[int] = []
        self.rank = self._largest_size = 0
        self.has_changed = False
        self.followers: list[Callable[[], None]] = []  # told of a change before the script is
        # At the top of a Loop's epoch, which a joiner runs while the others are further on.
        self.is_at_top = self.is_catching_up = False
        self.was_present = True  # at the last meeting, as opposed to being told of it
        self.timeout_seconds: float | None = None  # of init_process_group
        self.full_restart_reason = ""
        first_result = gather_ranks()
        self._fixed_rank: int = lib.reknit_get_fixed_rank(self.me.handle)
        self._is_replacement = self.has_fixed_ranks and first_result.rank < 0
        if self.has_fixed_ranks:
            size = len(first_result.workers)
            # A worker without a rank runs the script as the last one, until all ranks restart.
            self._adopt(list(range(size)), self._fixed_rank % size, True)
            self.monitor = ReplicaMonitor(self.me, self.meet)
            self.me.before_finish = self.monitor.compare_final_replicas
        else:
            self._follow_result("init_process_group", first_result, False)

    @property
    def has_fixed_ranks(self) -> bool:
        return self.me.has_fixed_ranks

    def require_full_restart(self, reason: str) -> None:
        """Records that this process uses `reason`, which a single replacement could not rejoin."""
        self.full_restart_reason = self.full_restart_reason or reason
        if not self.has_fixed_ranks:
            return
        self.monitor.compares_unwrapped = False
        if self._fixed_rank < 0:
            self.me.wait_for_restart()
        if self._is_replacement:
            self.me.restart_all_ranks(f"one rank cannot be replaced alone: it has {reason}")

    @property
    def size(self) -> int:
        return len(self.workers)

    def _adopt(self, workers: list[int], rank: int, is_present: bool) -> None:
        if (workers, rank) == (self.workers, self.rank):
            return
        old_rank, old_size = self.rank, self.size
        self.workers, self.rank = workers, rank
        self._largest_size = max(self._largest_size, self.size)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(self.size))
        if not old_size:
            return
        self.has_changed = True
        for follower in self.followers:
            follower()
        if is_present and not rank and not _callbacks:
            _warn_of_stale_notes(old_rank != rank, old_size != self.size)
        if (old_rank, old_size) != (rank, self.size):
            for callback in _callbacks:
                callback(rank, len(workers))

    def follow_commit(self, members: set[int]) -> None:
        survivors = [number for number in self.workers if number in members]
        # A joiner that has only been told of meetings is not in the list yet.
        if self.was_present and len(survivors) < self.size:
            self._adopt(survivors, survivors.index(self.workers[self.rank]), True)

    def meet(self, purpose: str, data: bytes | bytearray = b"", passing: bool = False) -> Minutes:
        """A passing meeting is over without minutes on a worker that comes too late for it."""
        if self.is_at_top:
            raise Error(
                f"{purpose} comes between loop.epochs and loop.batches, where a joiner would be "
                "alone. Move it after the batches"
            )
        minutes = self.me.meet(purpose, data, passing)
        if not self.has_fixed_ranks:
            return self._follow_result(purpose, minutes, passing)
        if len(minutes.workers) == self.size:
            # A recorded result names this rank's predecessor, so the ids are ranks.
            return Minutes(self.workers, minutes.data, self.rank, minutes.names)
        if minutes.workers or not passing:
            self.me.restart_all_ranks(f"the result of {purpose} cannot be had from all ranks")
        return minutes

    def _follow_result(self, purpose: str, minutes: Minutes, passing: bool) -> Minutes:
        self.was_present = minutes.rank >= 0
        if minutes.workers:
            # A joiner goes through the script's first lines as the last rank, which has no duties.
            self._adopt(minutes.workers, minutes.rank % len(minutes.workers), self.was_present)
        elif self.me.has_started:
            self.me.start_over()
        elif not passing:
            self.me.give_up(f"the job no longer remembers what came of {purpose}, so none can join")
        return minutes

    def barrier(self) -> None:
        if not self.is_catching_up:
            is_at_top, self.is_at_top = self.is_at_top, False
            try:
                self.meet("barrier")
            finally:
                self.is_at_top = is_at_top

    def is_rank(self, rank: int) -> bool:
        """The last rank stands in for those beyond it."""
        return self.rank == min(rank, self.size - 1)

    def gather(self, purpose: str, tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        """Everybody's tensors, by rank, in host memory."""
        minutes = self.meet(name_call(purpose, tensors), _tensors.pack(tensors))
        return [_tensors.unpack(data, tensors) for data in minutes.data]

    def hear_from(
        self, purpose: str, rank: int, speak: Callable[[], bytes | bytearray], passing: bool = False
    ) -> bytearray | None:
        """One rank's bytes. If that rank dies first, its successor speaks."""
        if not 0 <= rank < self._largest_size:
            raise Error(f"{purpose}: there are only {self.size} ranks")
        while True:
            minutes = self.meet(
                purpose, speak() + _HAS_DATA if self.is_rank(rank) else b"", passing
            )
            for data in filter(None, minutes.data):
                del data[-1]
                return data
            if not minutes.workers:
                return None
            warnings.warn(f"{purpose}: that rank has gone, so its successor is heard", stacklevel=1)

    def broadcast(
        self, purpose: str, tensors: Sequence[torch.Tensor], rank: int, passing: bool = False
    ) -> None:
        speak = functools.partial(_tensors.pack, tensors)
        data = self.hear_from(
            name_call(f"{purpose} from rank {rank}", tensors), rank, speak, passing
        )
        if data is not None:
            overwrite(tensors, _tensors.unpack(data, tensors))


def overwrite(tensors: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """Unseen by autograd, as a backend's writes are: a pending backward may have saved them."""
    with torch.inference_mode():
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data.copy_(value)


def name_call(purpose: str, tensors: Sequence[torch.Tensor]) -> str:
    """Calls match only if these do."""
    for tensor in tensors:
        if not _tensors.is_plain(tensor):
            raise Error(f"{purpose} takes only dense tensors")
    shown = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors]
    if rest := shown[_TENSORS_NAMED:]:
        digest = hashlib.sha256(" ".join(rest).encode()).hexdigest()[:8]
        shown[_TENSORS_NAMED:] = [f"{len(rest)} more whose shapes hash to {digest}"]
    return f"{purpose} ({', '.join(shown)})"


@functools.cache
def group() -> Group:
    """Formed at the first call, which waits for the job's first workers."""
    return Group()


def on_change(callback: Callable[[int, int], object]) -> Callable[[int, int], object]:
    """Has `callback(rank, size)` called whenever either changes. Usable as a decorator."""
    _callbacks.append(callback)
    return callback
