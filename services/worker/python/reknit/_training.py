"""The loop behind `Job.steps`: shares, the commit, and what may happen where."""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal, SupportsFloat

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _compute, _extras, _random, _steerers
from . import _native as native
from ._attributes import Attributes, ExtraStates, data_holders
from ._backward import BackwardInterceptor, has_any_gradient
from ._gradients import Gradients
from ._hooks import add_hook
from ._loader import Loader, Order, is_dataset
from ._native import lib
from ._replica import Replica, kept_modules
from ._torch_internals import intercept_autograd_engine
from ._unfreezing import FrozenParameters
from ._watch import Watch, changed_by_some
from ._worker import Error, Worker, warn

# "left" follows a `break`, and "over" the last step.
_Stage = Literal["before", "head", "share", "aside", "update", "left", "over"]
_NO_SHARE = 2**32 - 1
# These keep their seeds apart from the update's.
_HEAD, _END = 1, 2
ASIDE = "in job.evaluate or job.once"
_NO_ACCUMULATION = (
    "optimizer.step() or zero_grad(). Gradients do not add up across steps: for a larger batch, "
    "raise batch_size and shares, and to skip an update, call zero_grad() in it"
)
ONE_LOOP = "a script has one job.steps loop; give it all the epochs or steps"


class Step:
    """One update of the model. Iterating gives this worker's shares, and ends with the commit."""

    def __init__(self, training: "Training", work: native.Work, ends_epoch: bool) -> None:
        self.number: int = work.step
        self.steps: int = work.steps
        self.epoch: int = work.epoch
        self.ends_epoch = ends_epoch
        self.metrics: dict[str, float] = {}
        self._training = training

    def __iter__(self) -> Iterator[Any]:
        return self._training.shares(self)

    @property
    def share(self) -> int:
        """The share in progress."""
        return int(self._training.share_work("step.share").share)

    @property
    def weight(self) -> float | None:
        """Of the share in progress, such as its tokens. Set it before backward, or to 0 after.

        None stands for the default, which follows its samples.
        """
        return self._training.weight

    @weight.setter
    def weight(self, weight: SupportsFloat) -> None:
        self._training.weigh(float(weight))

    def log(self, **values: SupportsFloat) -> None:
        """In a share, adds to the step's `metrics`. After the commit, goes with the next step's."""
        self._training.log(values)


class Training:
    def __init__(
        self,
        me: Worker,
        roots: dict[str, nn.Module],
        objects: dict[str, Any],
        values: dict[str, Any],
        data: Any,
        loader: Loader,
    ) -> None:
        self._me = me
        known = list(_steerers.reachable(objects.values()))
        self._loader, self._has_dataset = loader, is_dataset(data)
        self._known_ids = set(map(id, known))
        optimised = _steerers.optimised_by(known)
        self._replica = Replica(me, roots, optimised)
        if strays := [p for p in optimised if id(p) not in self._replica.names]:
            raise Error(
                f"an optimiser trains a tensor of shape {list(strays[0].shape)} that is in none of "
                "the job's modules. Give reknit.Job its module, or the tensor itself"
            )
        # A scaler makes its tensors at its first use, and a spare updates without one.
        scalers = [value for value in known if isinstance(value, GradScaler)]
        for scaler in scalers:
            scaler.scale(torch.zeros((), device=self._replica.device))
        self._has_optimizer = bool(optimised)
        self._has_scaler = any(scaler.is_enabled() for scaler in scalers)
        # Whether zero_grad() follows optimizer.step() in the update; None until the first.
        self._resets_in_update: bool | None = None
        _compute.pin_kernels()

        features = native.EXTRAS | native.NAMED_METRICS | native.EPILOGUE
        me.start(features, len(data) if self._has_dataset else 0)
        self._replica.sort()
        self._gradients = Gradients(me, self._replica)
        self._frozen = FrozenParameters(me, self._replica)
        attributes = Attributes(kept_modules(roots))
        self._data_attributes = Attributes(data_holders(data))
        objects = objects | {
            "reknit/attributes": attributes,
            "reknit/data": self._data_attributes,
            "reknit/modules": ExtraStates(kept_modules(roots)),
        }
        me.keeper = self._extras = _extras.Extras(me, self._replica, objects, values)
        me.before_finish = self._end_early
        me.before_meeting = self._check_collective
        self._watch = Watch(self._replica, self._extras, [attributes, self._data_attributes])
        # Now, so that a joiner's processes see the same script as everybody's.
        loader.restart()
        self._data_as_forked: dict[str, Any] = {}

        self._stage: _Stage = "before"
        self._step: Step | None = None
        self._flags: list[bool] = []
        self.weight: float | None = None
        self.late_logs: dict[str, SupportsFloat] = {}
        self._logs: dict[str, SupportsFloat] = {}
        self._has_computed = self._has_optimised = False
        self._backward = BackwardInterceptor(self._replica.names)
        self._restore_autograd_engine = intercept_autograd_engine(self._run_autograd_engine)
        self._hook_handles = self._add_gradient_hooks()
        self._optimizer_hook = register_optimizer_step_pre_hook(self._check_optimizer_step)

    @property
    def is_running(self) -> bool:
        return self._stage not in ("before", "left", "over")

    @property
    def is_over(self) -> bool:
        return self._stage == "over"

    def is_between_steps(self) -> bool:
        return self._stage in ("update", "left", "over")

    def _add_gradient_hooks(self) -> list[Any]:
        gradients = self._gradients
        # Hooks that give nothing only look out for a backward in the wrong place.
        indices = (0, -1) if gradients.gives_at_once else gradients.everything
        return [add_hook(gradients.parameters[index], self._hook_for(index)) for index in indices]

    def _follow_gradient_slots(self) -> None:
        if self._frozen.update_trained_parameters():
            for handle in self._hook_handles:
                handle.remove()
            self._gradients = Gradients(self._me, self._replica)
            self._gradients.clear()
            self._hook_handles = self._add_gradient_hooks()

    def _hook_for(self, index: int) -> Callable[[torch.Tensor], None]:
        give, is_compiling = self._gradients.give, torch.compiler.is_compiling
        gives, backward = not self._gradients.gives_at_once, self._backward

        # What compiled autograd hides from this, the sweep at the end of the share finds.
        def hook(_parameter: torch.Tensor) -> None:
            if is_compiling():
                return
            if self._stage == "share" and gives and not backward.has_graph:
                give(index)
            elif self._stage in ("head", "update"):
                raise Error(
                    "backward belongs inside `for batch in step`; elsewhere nothing would reduce it"
                )

        return hook

    def _run_autograd_engine(
        self, run_engine: Callable[[], Any], create_graph: bool, accumulates: bool
    ) -> Any:
        if self._stage == "share" and accumulates:
            return self._backward.run_backward(run_engine, create_graph)
        try:
            return run_engine()
        except RuntimeError as error:
            if self._stage != "update" or "does not have a grad_fn" not in str(error):
                raise
            raise Error(
                "the update differentiates a tensor with no graph. The step's `.grad` is a mean "
                "over shares and has none, even after backward(create_graph=True): compute "
                "higher-order terms inside `for batch in step`"
            ) from error

    def _check_collective(self, purpose: str) -> None:
        if self._stage == "share":
            raise Error(
                f"the collective {purpose} is called inside `for batch in step`. A worker computes "
                "any number of shares, so its result would depend on the worker count. Collectives "
                "in forward or backward need fixed ranks: use `reknit launch`, or "
                "reknit.DistributedDataParallel with a reknit.Loop"
            )

    def _check_optimizer_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if id(optimizer) in self._known_ids:
            if self._stage in ("head", "share"):
                raise Error(
                    "optimizer.step() comes before the commit. Call it after `for batch in step` "
                    "has run to its end"
                )
            self._has_optimised = True
        elif self._stage == "update" or any(
            id(parameter) in self._replica.names for parameter in _steerers.parameters_of(optimizer)
        ):
            raise _steerers.not_given(optimizer, "optimizer", "reknit.Job")

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For a part of the update that only some workers run."""
        gradients = [parameter.grad for parameter in self._gradients.parameters]
        self._watch.keep_attributes()
        fingerprint = self._extras.fingerprint()
        self._gradients.clear()
        self._stage = "aside"
        try:
            yield
        finally:
            self._stage = "update"
        self._replica.settle()
        if changed := self._extras.first_changed(fingerprint):
            raise changed_by_some(changed, ASIDE)
        self._watch.drop_attributes(ASIDE)
        for parameter, gradient in zip(self._gradients.parameters, gradients, strict=True):
            parameter.grad = gradient

    # ---- The outer loop

    def _reach_boundary(self, strictly: bool = True) -> None:
        self._replica.settle(strictly)
        self._gradients.clear()
        self._gradients.rescue_results()
        self._watch.keep_attributes()
        self._extras.mark()

    def __iter__(self) -> Iterator[Step]:
        """Only the `for` holds this generator, so `break` closes it even under a progress bar."""
        if self.is_running or self.is_between_steps():
            raise Error(ONE_LOOP)
        while True:
            self._reach_boundary()
            loads, work = self._me.loads, self._me.next()
            self._extras.release()
            if self._me.loads != loads:
                self.late_logs.clear()
            if work.what == native.DONE:
                break
            try:
                yield self._begin_step(work)
            except GeneratorExit:
                if self._stage == "update":
                    self._flags = self._replica.flags()
                    self._close("left")
                raise
            self._end_step(work.step)
        self._close("over")
        _random.seed_all(work.seed ^ _END)

    def _peek(self, step: int) -> native.Work:
        work = native.Work()
        lib.reknit_peek(self._me.handle, step, _NO_SHARE, work)
        return work

    def _begin_step(self, work: native.Work) -> Step:
        self._step = Step(self, work, self._peek(work.step + 1).epoch != work.epoch)
        self._stage, self._has_optimised = "head", False
        self._watch.begin_step()
        # The step's seed, whichever share this worker begins with.
        _random.seed_all(self._peek(work.step).seed ^ _HEAD)
        return self._step

    def _end_step(self, number: int) -> None:
        if self._stage != "update":
            raise Error(
                f"step {number} was left before its commit. `for batch in step` must run to "
                "its end: use `continue` to skip a share, not `break`"
            )
        self._watch.end_update()
        if self._has_optimizer:
            self._check_unused_gradient(number)

    def _find_remaining_gradients(self) -> list[torch.Tensor]:
        """Returns the step's gradients that the update has not reset."""
        gradients = (parameter.grad for parameter in self._gradients.parameters)
        return [g for g in (g.to_dense() for g in gradients if g is not None) if g.any()]

    def _check_unused_gradient(self, number: int) -> None:
        """Refuses accumulation across steps, and lets a script skip an update."""
        if self._has_optimised:
            if self._resets_in_update is None:
                self._resets_in_update = not self._find_remaining_gradients()
            return
        # A script that calls zero_grad() in the head or in a share discards the gradient itself.
        is_kept = self._resets_in_update or (number == 1 and not self._has_scaler)
        gradients = self._find_remaining_gradients()
        if not gradients or not all(gradient.isfinite().all() for gradient in gradients):
            return
        if is_kept:
            raise Error(f"step {number} ended without {_NO_ACCUMULATION}")
        warn(f"a step ended without {_NO_ACCUMULATION}")

    def _close(self, stage: _Stage) -> None:
        self._stage = stage
        self._optimizer_hook.remove()
        self._restore_autograd_engine()
        self._loader.close()
        # No step follows for these to go with.
        self._me.summary.update({name: float(value) for name, value in self.late_logs.items()})
        self.late_logs.clear()

    def _end_early(self) -> None:
        """The script ends. If it has left the loop with `break`, so does the job."""
        if self._stage in ("head", "share"):
            raise Error("the script ended before the commit of its step; `break` after the update")
        if self._stage == "left":
            # After a final model.eval(), a job that goes on would train without dropout.
            self._replica.set_flags(self._flags)
        if self._stage in ("update", "left"):
            self._reach_boundary(strictly=False)
        self._close("over")

    # ---- The inner loop

    def shares(self, step: Step) -> Iterator[Any]:
        if step is not self._step or self.is_between_steps():
            raise Error(
                f"step {step.number} is committed, and its shares cannot be gone over again"
            )
        me, replica = self._me, self._replica
        if self._stage == "head":
            self._watch.end_head()
            self._flags = replica.flags()
        else:
            # The script has caught an exception, or used `break`, and tries again.
            self._leave_share()
            me.check(lib.reknit_abandon(me.handle))
            self._next()
        while me.work.what == native.COMPUTE:
            yield self._begin_share(me.work)
            self._end_share()
            self._next()
        self._begin_update(step, me.work)

    def _next(self) -> None:
        loads = self._me.loads
        if self._me.next().what == native.DONE or self._me.loads != loads:
            # What the script has worked out for this step is of another one now.
            self._me.start_over()

    def _forecast(self, current: Order) -> Iterator[Order]:
        work = native.Work()
        for step in itertools.count(current.step):
            index = 0
            while lib.reknit_peek(self._me.handle, step, index, work):
                if (step, work.share) > (current.step, current.share):
                    yield self._order_of(work)
                index += 1
            if not index:
                return

    @staticmethod
    def _order_of(work: native.Work) -> Order:
        return Order(work.seed, work.samples[: work.sample_count], work.step, work.share)

    def _begin_share(self, work: native.Work) -> Any:
        self._stage, self.weight = "share", None
        self._logs = dict(self.late_logs) if work.share == 0 else {}
        self._follow_gradient_slots()
        self._gradients.begin_share()
        self._backward.begin_share(self._gradients.parameters)
        # An autocast around the whole loop would keep the weights of this worker's first step.
        torch.clear_autocast_cache()
        if not self._has_dataset:
            self._me.check(lib.reknit_weigh(self._me.handle, 1))
        batch = self._load(self._order_of(work))
        _random.seed_all(work.seed)
        return batch

    def _load(self, order: Order) -> Any:
        if (data := self._data_attributes.state_dict()) != self._data_as_forked:
            self._data_as_forked = data
            self._loader.restart()
        if self._has_computed:
            return self._loader.load(order, self._forecast(order))
        return self._loader.load_checked(order)

    def _leave_share(self) -> None:
        self._gradients.clear()
        self._replica.set_flags(self._flags)
        self._watch.end_share()

    def _end_share(self) -> None:
        if self._frozen.has_gradients():
            self._frozen.request_slots()
            self._leave_share()
            return
        if self.weight != 0:
            self._backward.check_share()
        if not has_any_gradient(self._gradients.parameters):
            self.weigh(0)  # the script has skipped this share
        self._gradients.sweep(self._gradients.everything)
        self._leave_share()
        for name, value in self._logs.items():
            self._me.check(lib.reknit_log_named(self._me.handle, name.encode(), float(value)))
        if not self._has_computed:
            self._has_computed = True
            # An optimiser may lie unused, and is refused only when it steps.
            _steerers.refuse_strays(self._known_ids, "reknit.Job", ())

    def _begin_update(self, step: Step, work: native.Work) -> None:
        self._stage = "update"
        self._follow_gradient_slots()
        self._gradients.results.attach(self._gradients.everything)
        value = ctypes.c_double()
        while name := lib.reknit_named_metric(self._me.handle, len(step.metrics), value):
            step.metrics[name.decode()] = value.value
        self.late_logs.clear()
        _random.seed_all(work.seed)

    # ---- What a Step asks for

    def share_work(self, what: str) -> native.Work:
        if self._stage != "share":
            raise Error(f"{what} belongs inside `for batch in step`")
        return self._me.work

    def weigh(self, weight: float) -> None:
        self.share_work("step.weight")
        self._me.check(lib.reknit_weigh(self._me.handle, weight))
        self.weight = weight

    def log(self, values: dict[str, SupportsFloat]) -> None:
        # On a GPU, reading a value now would hold up backward.
        logs = self._logs if self._stage == "share" else self.late_logs
        logs.update(
            {k: v.detach().clone() if isinstance(v, torch.Tensor) else v for k, v in values.items()}
        )
