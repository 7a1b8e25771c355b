"""reknit.Job: a training loop with the same bits on any number of workers, whatever fails."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from . import _bits, _compute, _duties, _extras, _random, _tensors
from ._attributes import held_by
from ._data_fingerprint import describe_data
from ._loader import Loader, Order, check_dataset, is_dataset
from ._quantization import resize_weight_observers
from ._replica import find_tensors, kept_modules
from ._torch_internals import get_buffer_dict, get_parameter_dict
from ._training import ASIDE, ONE_LOOP, Step, Training
from ._watch import changed_by_some
from ._worker import Error, warn, worker

_T = TypeVar("_T")
_Collate = Callable[[list[Any]], Any] | None
_ONCE_SECONDS = 3600.0
_EVALUATION_BATCH = 256


def _name_modules(objects: dict[str, Any]) -> dict[str, nn.Module]:
    """By prefix. The main one has none, so that a checkpoint loads straight into it."""
    modules = {name: value for name, value in objects.items() if isinstance(value, nn.Module)}
    for name, module in modules.items():
        if hasattr(module, "require_backward_grad_sync"):
            raise Error(f"{name} is a DistributedDataParallel: give reknit.Job the plain module")
    main = next(iter(modules)) if len(modules) == 1 else "model"
    roots = {"" if name == main else f"{name}/": module for name, module in modules.items()}
    loose = {name: value for name, value in objects.items() if isinstance(value, torch.Tensor)}
    if loose:
        roots["job/"] = holder = nn.Module()
        for name, tensor in loose.items():
            is_parameter = tensor.requires_grad or isinstance(tensor, nn.Parameter)
            (get_parameter_dict if is_parameter else get_buffer_dict)(holder)[name] = tensor
    return roots


class Job:
    """Everything that a step depends on: modules, tensors, generators, anything with a state_dict.

    `state` is a dict for plain values, such as the best loss so far.
    """

    def __init__(self, model: nn.Module | None = None, **objects: Any) -> None:
        if not _compute.is_initialised:
            raise Error("call reknit.init() first, before the model is built")
        objects = {name: v for name, v in ({"model": model} | objects).items() if v is not None}
        self._me = worker()
        self._roots = _name_modules(objects)
        resize_weight_observers(module for _, module in kept_modules(self._roots))
        self._objects = {
            name: value
            for name, value in objects.items()
            if not isinstance(value, nn.Module | torch.Tensor) and not _random.is_generator(value)
        }
        _extras.check_objects(self._objects)
        _random.adopt(objects.values())
        _compute.pin_kernels()
        self._state: dict[str, Any] = {}
        self._training: Training | None = None
        self._is_aside, self._duties = False, 0
        self._changed_here_alone: str | None = None

    @property
    def state(self) -> dict[str, Any]:
        return self._state

    @state.setter
    def state(self, values: dict[str, Any]) -> None:
        values = dict(values)
        self._state.clear()
        self._state.update(values)

    def steps(
        self,
        data: Any,
        batch_size: int | None = None,
        shares: int | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        collate_fn: _Collate = None,
        num_workers: int = 0,
        pin_memory: bool = False,
    ) -> Iterable[Step]:
        """The steps that are still to do. `data` is a data set, or a function of (step, share).

        The job file's settings win over these arguments.
        """
        me = self._me
        if me.has_started:
            raise Error(ONE_LOOP)
        if is_dataset(data) or not callable(data):
            check_dataset(data)
        if me.propose("batch.mode", "fixed") != "fixed":
            raise Error("batch.mode is per_worker, which is for reknit.DistributedDataParallel")
        if shares is None and batch_size and batch_size < int(me.propose("batch.shares", None)):
            shares = batch_size
        arguments = {"steps": steps, "epochs": epochs, "batch.size": batch_size}
        arguments |= {
            "batch.shares": shares,
            "batch.shuffle": shuffle,
            "batch.drop_last": drop_last,
        }
        for key, value in arguments.items():
            if value is not None and key in ("steps", "epochs") and value < 1:
                raise Error(f"job.steps needs {key} of at least 1, not {value}")
            in_effect = me.propose(key, value)
            if value is not None and in_effect != str(int(value)):
                warn(f"{key} is {in_effect} in the job, which wins over {value}")
        if not is_dataset(data) and batch_size is None:
            me.propose("batch.size", me.setting("batch.shares"))
        _random.adopt(held_by(data, collate_fn))
        describe_data(me, data, num_workers)
        self._training = Training(
            me,
            self._roots,
            self._objects,
            self._state,
            data,
            Loader(data, collate_fn, num_workers, pin_memory),
        )
        return self._training

    # ---- Between steps

    def _device(self) -> torch.device:
        tensors = (p for root in self._roots.values() for p in root.parameters())
        return next(tensors, torch.empty(0)).device

    @contextlib.contextmanager
    def _modules_kept(self) -> Iterator[None]:
        """Puts back their flags and buffers."""
        flags = [(m, m.training) for root in self._roots.values() for m in root.modules()]
        buffers = [
            (get_buffer_dict(module), key, tensor, tensor.detach().clone())
            for _, module in kept_modules(self._roots)
            for key, tensor in find_tensors(module)
            if key in get_buffer_dict(module) and _tensors.is_plain(tensor)
        ]
        yield
        for module, flag in flags:
            module.training = flag
        for home, key, buffer, copy in buffers:
            home[key] = buffer
            if buffer.shape != copy.shape:
                buffer.resize_(copy.shape).copy_(copy)
            elif not _bits.are_alike(buffer, copy):
                buffer.detach().copy_(copy)

    @contextlib.contextmanager
    def _aside(self, guests: Sequence[object]) -> Iterator[None]:
        """For this worker's part in a duty, which must change no state."""
        training = self._training
        self._duties += 1
        # A duty may come with every step, and this reads the whole model twice.
        is_thorough = self._duties.bit_count() == 1 or not (training and training.is_running)
        parameters = _bits.Contents(
            (prefix + key, tensor)
            for prefix, module in kept_modules(self._roots if is_thorough else {})
            for key, tensor in find_tensors(module)
            if key not in get_buffer_dict(module)
        )
        with contextlib.ExitStack() as stack:
            if training and training.is_running:
                stack.enter_context(training.aside())
            stack.enter_context(_random.kept(guests))
            self._is_aside = True
            stack.callback(setattr, self, "_is_aside", False)
            yield
        self._changed_here_alone = self._changed_here_alone or parameters.first_changed()
        # After the loop it does no harm, as in an export, unless the model is measured again.
        if not (training and training.is_over):
            self._refuse_lone_change()

    def _refuse_lone_change(self) -> None:
        if self._changed_here_alone:
            raise changed_by_some(self._changed_here_alone, ASIDE)

    def _deal(
        self,
        purpose: str,
        count: int,
        perform: Callable[[list[int]], Any],
        guests: Sequence[object] = (),
    ) -> list[Any]:
        if self._is_aside:
            raise Error(f"{purpose} was called {ASIDE}, where the other workers are not")
        if self._training and not self._training.is_between_steps():
            raise Error(f"{purpose} comes after a step's inner loop, or outside job.steps")

        def perform_aside(pieces: list[int]) -> list[Any]:
            with self._aside(guests):
                return list(perform(pieces))

        results = _duties.deal(self._me, purpose, count, perform_aside, self._device())
        return self._me.start_over() if results is None else results

    def evaluate(
        self,
        dataset: Any,
        fn: Callable[[Any], Any],
        *,
        batch_size: int = _EVALUATION_BATCH,
        reduce: Literal["mean", "sum"] = "mean",
        collate_fn: _Collate = None,
        num_workers: int = 0,
    ) -> Any:
        """Measures every sample once, over all workers, in eval mode and without gradients.

        `fn(batch)` returns a value, or a tuple or dict of values. For "mean", each is the batch's
        mean or has one entry a sample. For "sum", each is the batch's total, of any shape.
        A dict's numbers go into summary.json.
        """
        check_dataset(dataset)
        if reduce not in ("mean", "sum") or batch_size < 1:
            raise Error('job.evaluate takes reduce="mean" or "sum", and a batch_size of at least 1')
        self._refuse_lone_change()
        size, seed = len(dataset), int(self._me.setting("seed") or 0)

        def order_of(piece: int) -> Order:
            samples = range(piece * batch_size, min((piece + 1) * batch_size, size))
            return Order((seed + piece) % 2**64, list(samples))

        def measure(pieces: list[int]) -> Iterator[Any]:
            with contextlib.closing(Loader(dataset, collate_fn, num_workers)) as loader:
                for index, order in enumerate(map(order_of, pieces)):
                    with self._me.allowing(None), self._modules_kept(), torch.no_grad():
                        for root in self._roots.values():
                            root.eval()
                        later = map(order_of, itertools.islice(pieces, index + 1, None))
                        batch = loader.load(order, later)
                        _random.seed_all(order.seed or 0)
                        total = _duties.total_of_batch(
                            fn(batch), len(order.samples), reduce == "sum"
                        )
                    yield total

        purpose = f"job.evaluate of {size} samples in batches of {batch_size}"
        guests = list(held_by(dataset, collate_fn))
        totals = self._deal(purpose, -(-size // batch_size), measure, guests)
        result = _duties.combine(totals, size if reduce == "mean" else 1)
        if isinstance(result, dict):
            numbers = {str(name): value for name, value in result.items() if type(value) is float}
            self._me.summary.update(numbers)
            if self._training and self._training.is_running:
                self._training.late_logs.update(numbers)
        return result

    def once(self, name: str, fn: Callable[[], _T], *, timeout: float = _ONCE_SECONDS) -> _T:
        """Runs `fn` on one worker, and returns its result on all.

        If that worker dies, or takes more than `timeout` seconds, another runs it.
        """
        seed = self._me.work.seed or int(self._me.setting("seed") or 0)

        def perform(pieces: list[int]) -> Iterator[_T]:
            for _ in pieces:
                with self._me.allowing(timeout), self._modules_kept():
                    _random.seed_all(seed ^ zlib.crc32(name.encode()))
                    result = fn()
                yield result

        results: list[_T] = self._deal(f"job.once({name!r})", 1, perform)
        return results[0]
