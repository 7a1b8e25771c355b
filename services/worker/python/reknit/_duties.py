"""Work that is dealt over the live workers between steps, and dealt again if one of them dies."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from . import _codec
from ._worker import Error, Worker


def deal(
    me: Worker,
    purpose: str,
    count: int,
    perform: Callable[[list[int]], Iterable[Any]],
    device: torch.device,
) -> list[Any] | None:
    """The results of pieces 0 to `count` - 1, the same on every worker.

    None if the job has gone on without this worker.
    """
    results: dict[int, Any] = {}
    try:
        minutes = me.meet(purpose)
    except Error as error:
        raise Error(
            f"{error}. Whatever decides on a call, such as the best loss so far, belongs in "
            "job.state: a worker that joins starts the script's own variables afresh"
        ) from None
    while minutes.workers and len(results) < count:
        missing = [piece for piece in range(count) if piece not in results]
        mine = missing[minutes.rank :: len(minutes.workers)] if minutes.rank >= 0 else []
        done = dict(zip(mine, perform(mine), strict=True)) if mine else {}
        minutes = me.meet(purpose, _codec.dumps(done, f"the result of {purpose}"))
        for data in minutes.data:
            results.update(_codec.loads(data, device))
    if not minutes.workers and not me.has_started:
        me.give_up(f"the job no longer remembers what came of {purpose}, so nobody can join it")
    return [results[piece] for piece in range(count)] if minutes.workers else None


def total_of_batch(measured: Any, size: int, is_sum: bool) -> Any:
    """What `fn` made of a batch, as totals over its samples in f64."""
    if isinstance(measured, Mapping):
        return {name: total_of_batch(value, size, is_sum) for name, value in measured.items()}
    if type(measured) in (tuple, list):
        return tuple(total_of_batch(value, size, is_sum) for value in measured)
    if measured is None or isinstance(measured, str):
        raise Error(f"job.evaluate needs numbers from its function, and got {measured!r}")
    values = torch.as_tensor(measured, dtype=torch.float64).detach().cpu()
    if not is_sum and values.dim() and len(values) != size:
        raise Error(
            f"job.evaluate got a tensor of shape {list(values.shape)} for {size} samples. Return a "
            'mean over the batch or a value for each sample, or use reduce="sum"'
        )
    total = values if is_sum else values.sum(0) if values.dim() else values * size
    return total if total.dim() else total.item()


def combine(totals: list[Any], divisor: int) -> Any:
    """Adds the batches' totals in their order, which no fault can change."""
    if isinstance(totals[0], dict):
        if any(total.keys() != totals[0].keys() for total in totals):
            raise Error("job.evaluate needs the same names from every batch")
        return {name: combine([total[name] for total in totals], divisor) for name in totals[0]}
    if isinstance(totals[0], tuple):
        return tuple(combine(list(column), divisor) for column in zip(*totals, strict=True))
    return sum(totals) / divisor
