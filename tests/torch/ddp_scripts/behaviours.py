"""What PyTorch's DDP is known to do, as scenarios that run on two ranks under either wrapper.

    behaviours.py gloo|reknit early|late FOLDER NAME...

A scenario builds its wrappers, yields, and then trains. With `early` all are built before any
trains, which puts them all in the job's own steps. With `late` all are built after a first step.
What each returns or raises goes to FOLDER/RANK.json. test_differential.py says what is expected.
"""

import contextlib
import copy
import hashlib
import json
import os
import sys
import threading
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import reknit
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel.distributed import _BufferCommHookLocation as Location
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

BACKEND, WHEN, FOLDER, *NAMES = sys.argv[1:]
DDP = reknit.DistributedDataParallel if BACKEND == "reknit" else nn.parallel.DistributedDataParallel
RANK, DEVICE = int(os.environ["RANK"]), os.environ["DEVICE"]
UNUSED, STATIC = {"find_unused_parameters": True}, {"static_graph": True}
SKIP = UNUSED | {"skip_all_reduce_unused_params": True, "bucket_cap_mb": 1e-6}


def per(*by_rank):
    return by_rank[RANK]


class Weight(nn.Module):
    def __init__(self, value, size):
        super().__init__()
        self.w = nn.Parameter(torch.full((size,), float(value)))

    def forward(self, total, gradient):
        return total + (self.w * gradient).sum()


class Probe(nn.Module):
    """Gives each parameter the gradient that it is told to, in the order that it is told to."""

    def __init__(self, count, value=0, size=1):
        super().__init__()
        self.p = nn.ModuleList(Weight(value, size) for _ in range(count))

    def forward(self, pairs, nested=False):
        total = torch.zeros((), requires_grad=True)
        for index, gradient in reversed(pairs):
            if gradient == "fails":
                total = self.p[index](total, 1) + 0
                total.register_hook(lambda _: 1 / 0)
            elif nested:
                total = checkpoint(self.p[index], total, gradient, use_reentrant=True)
            else:
                total = self.p[index](total, gradient)
        return total


class Counter(nn.Module):
    """Each forward reads its buffer, and then adds 1 or 2 to it."""

    def __init__(self, reassigns=False):
        super().__init__()
        self.w, self.reassigns, self.seen = nn.Parameter(torch.zeros(1)), reassigns, []
        self.register_buffer("b", torch.zeros(1))

    def forward(self):
        self.seen.append(self.b.item())
        if self.reassigns:
            self.b = self.b + per(1, 2)
        else:
            self.b.add_(per(1, 2))
        return self.w.sum()


def given(*gradients):
    return [(index, value) for index, value in enumerate(gradients) if value is not None]


def gradients(model):
    return [None if p.grad is None else p.grad.flatten()[0].item() for p in model.parameters()]


def values(model):
    return [t.flatten()[0].item() for t in [*model.parameters(), *model.buffers()]]


def step(ddp, pairs, clears=True, **options):
    if clears:
        ddp.zero_grad()
    ddp(pairs, **options).backward()
    return gradients(ddp)


def accumulate(ddp, pairs):
    with ddp.no_sync():
        return step(ddp, pairs, clears=False)


def bits(tensors):
    data = b"".join(
        t.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes() for t in tensors
    )
    return hashlib.sha256(data).hexdigest()


def steps(count, *each, nested=False, size=1, **options):
    """A scenario that returns the gradients after its last step."""
    ddp = DDP(Probe(count, size=size), **options)
    yield
    return [step(ddp, pairs, nested=nested) for pairs in each][-1]


A, B = per(2, 6), per(1, 3)

# ---- One step, buckets and their order

mean = partial(steps, 2, given(A, B))
infinity = partial(steps, 1, given(per(float("inf"), 1)))
ready_orders_differ = partial(
    steps, 4, *[[(i, A + i) for i in per((2, 0, 3, 1), (3, 2, 1, 0))]] * 3, bucket_cap_mb=8 / 2**20
)
static_with_unused = partial(steps, 4, *[[(3, A), (2, B), (0, A)]] * 3, **STATIC)
static_with_two_notices = partial(
    steps, 4, *[[(0, B), (2, B), (1, B), (0, B)]] * 3, nested=True, **STATIC
)
static_graph_changes = partial(steps, 2, given(A), given(A, B), given(A, B), **STATIC)
ready_twice = partial(steps, 3, [(0, B), (2, B), (0, B), (1, B)], nested=True)
notice_after_the_last = partial(steps, 3, [(0, B), (2, B), (1, B), (0, B)], nested=True)


def forward_without_backward():
    ddp = DDP(Probe(1))
    yield
    ddp(given(100))
    return step(ddp, given(A))


def two_forwards_one_backward():
    ddp = DDP(Probe(1))
    yield
    (ddp(given(A)) + ddp(given(B))).backward()
    return gradients(ddp)


def kept_gradients(**options):
    ddp = DDP(Probe(2), **options)
    yield
    seen = [step(ddp, given(A, B), clears=False) for _ in range(3)]
    ddp.zero_grad(set_to_none=False)
    return [*seen, step(ddp, given(A, B), clears=False)]


def old_gradients():
    ddp, held = DDP(Probe(2)), []
    yield
    for scale in (1, 2, 3):
        step(ddp, given(A * scale, B * scale))
        held += [ddp.module.p[0].w.grad, ddp.module.p[1].w.grad.data]
    return [gradient.item() for gradient in held]


kept_views = partial(kept_gradients, gradient_as_bucket_view=True)


def buckets(**options):
    ddp = DDP(Probe(5, size=1 << 17), **options)
    yield
    for _ in range(4):
        step(ddp, [(index, A) for index in (4, 3, 2, 1, 0)])
    sizes = ddp._get_ddp_logging_data()["rebuilt_bucket_sizes"]
    return [int(size) >> 19 for size in sizes.split(", ")]


buckets_of_1_mib = partial(buckets, bucket_cap_mb=1)
buckets_from_a_list = partial(buckets, bucket_cap_mb_list=[0.5, 1.5])


def nothing_to_train():
    yield DDP(Probe(1).requires_grad_(False))


def sparse_parameter():
    yield DDP(nn.ParameterList([torch.eye(2).to_sparse()]))


# ---- Unused parameters

unused = partial(steps, 3, per(given(2, 4), given(6)), **UNUSED)
unused_without_the_flag = partial(steps, 3, given(A, 1))
unused_without_the_flag_twice = partial(steps, 3, given(A, 1), given(A, 1))
skipped = partial(steps, 3, given(A, None, B), **SKIP)
skipped_differently = partial(steps, 3, per(given(2, 10), given(6, None, 100)), **SKIP)


def unused_but_present(**options):
    ddp = DDP(Probe(3), **UNUSED, **options)
    yield
    for parameter in ddp.parameters():
        parameter.grad = torch.tensor([per(10.0, 20.0)])
    return step(ddp, per(given(2, 4), given(6)), clears=False)


unused_but_present_in_views = partial(unused_but_present, gradient_as_bucket_view=True)

# ---- no_sync


def accumulation():
    ddp = DDP(Probe(1))
    yield
    accumulate(ddp, given(per(1, 10)))
    with ddp.no_sync():
        accumulate(ddp, given(0))
        local = step(ddp, given(per(2, 20)), clears=False)
    return local + step(ddp, given(per(3, 30)), clears=False)


def accumulation_by_the_flag():
    ddp = DDP(Probe(1))
    yield
    seen = []
    for ddp.require_backward_grad_sync in (False, True):
        seen += step(ddp, given(A), clears=False)
    return seen


def used_only_under_no_sync(drops=False, options=UNUSED):
    ddp = DDP(Probe(3), **options)
    yield
    accumulate(ddp, given(None, A))
    return step(ddp, given(B), clears=drops)


dropped_after_no_sync = partial(used_only_under_no_sync, drops=True)
skipped_after_no_sync = partial(used_only_under_no_sync, options=SKIP)


def backward_under_no_sync():
    ddp = DDP(Probe(1))
    yield
    loss = ddp(given(A))
    with ddp.no_sync():
        loss.backward()
    return gradients(ddp)


def static_begins_under_no_sync():
    ddp = DDP(Probe(1), **STATIC)
    yield
    accumulate(ddp, given(A))
    return step(ddp, given(A), clears=False)


# ---- The ignore list


def ignoring(model, *names):
    DDP._set_params_and_buffers_to_ignore_for_model(model, list(names))
    return model


def values_and_gradients(model):
    ddp = DDP(model)
    yield
    return values(model) + step(ddp, given(A, A))


def ignored():
    return values_and_gradients(ignoring(Probe(2, per(1, 2)), "p.1.w"))


def unknown_name():
    return values_and_gradients(ignoring(Probe(2), "p.7.w"))


def mark_without_name():
    model = Probe(2, per(1, 2))
    model.p[1].w._ddp_ignored = True
    return values_and_gradients(model)


def ignored_in_the_root():
    model = Probe(2, per(1, 2))
    model.own = model.p[1].w
    del model.p[1].w
    vars(model.p[1])["w"] = model.own
    return values_and_gradients(ignoring(model, "own"))


def ignored_under_one_name():
    model = Probe(3, per(1, 2))
    model.p[2].w = model.p[1].w
    return values_and_gradients(ignoring(model, "p.1.w"))


def ignored_then_parametrised():
    model = ignoring(Probe(2), "p.1.w")
    parametrize.register_parametrization(model.p[1], "w", nn.Identity())
    return values_and_gradients(model)


def ignored_buffer():
    ddp = DDP(ignoring(Counter(), "b"))
    yield
    for _ in range(2):
        ddp().backward()
    return ddp.module.seen


# ---- The first sync


def first_sync(**options):
    model = Probe(2, per(1, 2))
    model.p[1].requires_grad_(False)
    model.register_buffer("passing", torch.tensor([per(1.0, 2.0)]), persistent=False)
    model.register_buffer("whole", torch.tensor([per(1, 2)]))
    model.state_dict = None
    ddp = DDP(model, **options)
    seen = values(ddp)
    yield
    return seen


first_sync_without_buffers = partial(first_sync, broadcast_buffers=False)
first_sync_only = partial(first_sync, forward_sync_buffers=False)
no_first_sync = partial(first_sync, init_sync=False)


def tied():
    model = Probe(2)
    model.p[1].w = model.p[0].w
    ddp = DDP(model)
    yield
    return step(ddp, given(B, per(2, 4)))


def counts_differ():
    yield DDP(Probe(per(2, 3)))


def shapes_differ():
    yield DDP(nn.Linear(*per((2, 3), (3, 2)), bias=False))


def strides_differ():
    yield DDP(
        nn.Conv2d(2, 2, 2).to(memory_format=per(torch.contiguous_format, torch.channels_last))
    )


def types_differ():
    ddp = DDP(Probe(1, 1).to(per(torch.float16, torch.bfloat16)))
    yield
    return values(ddp)


# ---- Buffers


def buffers(armed=(True,) * 3, reassigns=False, hook=None, **options):
    ddp = DDP(Counter(reassigns), **options)
    if hook:
        ddp._register_buffer_comm_hook(None, *hook)
    yield
    for is_armed in armed:
        with contextlib.nullcontext() if is_armed else ddp.no_sync():
            ddp().backward()
    return [*ddp.module.seen, ddp.module.b.item()]


def add_now(_state, named):
    dist.all_reduce(named["b"])


def add_later(_state, named):
    return [dist.all_reduce(named["b"], async_op=True).get_future()]


buffers_reassigned = partial(buffers, reassigns=True)
buffers_under_no_sync = partial(buffers, (False, False, True, True))
buffers_left_alone = partial(buffers, broadcast_buffers=False)
hook_before_forward = partial(buffers, (True, True), hook=(add_now, Location.PRE_FORWARD))
hook_after_forward = partial(buffers, (True, True), hook=(add_later,))
hook_not_callable = partial(buffers, hook=(7,))


def hook_is_awaited_in_backward():
    ddp, future = DDP(Counter()), torch.futures.Future()
    ddp._register_buffer_comm_hook(None, lambda *_: [future])
    yield
    loss = ddp()
    threading.Timer(0.05, future.set_result, [None]).start()
    loss.backward()
    return [future.done()]


def buffers_in_evaluation():
    ddp = DDP(Counter())
    yield
    ddp().backward()
    with torch.no_grad():
        ddp(), ddp()
    ddp().backward()
    return ddp.module.seen


def buffers_averaged_by_the_script():
    ddp = DDP(Counter())
    yield
    ddp().backward()
    dist.all_reduce(ddp.module.b)
    ddp().backward()
    return ddp.module.seen


def buffers_under_join(hook=None, **options):
    ddp = DDP(Counter(), **options)
    if hook:
        ddp._register_buffer_comm_hook(None, hook)
    yield
    with ddp.join():
        for _ in range(per(1, 2)):
            ddp().backward()
    return [*ddp.module.seen, ddp.module.b.item()]


hook_under_join = partial(buffers_under_join, add_later)
buffers_left_alone_by_join = partial(buffers_under_join, broadcast_buffers=False)

# ---- _update_process_group


def update_after_a_failure(**options):
    ddp = DDP(Probe(2), **options)
    yield
    with contextlib.suppress(ZeroDivisionError):
        step(ddp, [(1, B), (0, "fails")])
    ddp._update_process_group(dist.new_group())
    return [step(ddp, given(A, B)) for _ in range(3)][-1]


update_after_a_static_failure = partial(update_after_a_failure, **STATIC)


def update_forgets_what_was_used():
    ddp = DDP(Probe(2), **UNUSED)
    yield
    accumulate(ddp, given(None, A))
    ddp._update_process_group(dist.new_group())
    return step(ddp, given(A))


def update_to_fewer_ranks():
    ddp = DDP(Probe(1))
    yield
    ddp._update_process_group(per(dist.new_group([0]), dist.new_group([1])))
    return step(ddp, given(A))


# ---- One reduction for each gradient


def one_by_one(scenario):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        next(running := scenario())
    yield
    return (yield from running)


one_by_one_mean = partial(one_by_one, mean)
one_by_one_leftover = partial(one_by_one, partial(used_only_under_no_sync, options={}))
one_by_one_in_opposite_orders = partial(
    one_by_one, partial(steps, 2, per([(0, 2), (1, 10)], [(1, 100), (0, 6)]))
)
one_by_one_buffers = partial(one_by_one, buffers)

# ---- Real layers, for their bits


def trained(make, draw, wrap=lambda ddp: ddp, hook=None, scales=False, **options):
    torch.manual_seed(RANK)
    ddp = DDP(make(), **options)
    if hook:
        ddp.register_comm_hook(None, hook)
    yield
    torch.manual_seed(RANK)
    optimizer = torch.optim.SGD(ddp.parameters(), 0.1, momentum=0.9)
    scaler = torch.amp.GradScaler(DEVICE, growth_interval=2, enabled=scales)
    model = wrap(ddp)
    for number in range(4):
        optimizer.zero_grad()
        loss = model(draw()).abs().square().mean()
        overflows = scales and (number, RANK) == (1, 1)
        scaler.scale(loss * (1e38 if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    layouts = [
        str(p.grad.layout if p.grad.is_sparse else p.grad.stride()) for p in ddp.parameters()
    ]
    return [bits([*ddp.parameters(), *ddp.buffers()]), *layouts, scaler.get_scale()]


class Layers(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.last, self.reentrant = nn.Linear(4, 8), nn.Linear(8, 8), reentrant
        self.middle = nn.Sequential(nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3))

    def forward(self, x):
        x = self.middle(self.first(x))
        if self.reentrant is None:
            return self.last(x)
        return checkpoint(self.last, x, use_reentrant=self.reentrant)


def rows():
    return torch.randn(6, 4)


def compiled(model):
    return torch.compile(model, backend="aot_eager")


layers = partial(trained, Layers, rows)
doubles = partial(trained, lambda: Layers().double(), lambda: rows().double())
complex_numbers = partial(
    trained, lambda: nn.Linear(4, 2, dtype=torch.cfloat), lambda: rows().to(torch.cfloat)
)
channels_last = partial(
    trained,
    lambda: nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last),
    lambda: torch.randn(2, 3, 4, 4),
)
grad_scaler = partial(layers, scales=True)
checkpointed = partial(trained, lambda: Layers(reentrant=False), rows)
checkpointed_reentrantly = partial(trained, lambda: Layers(reentrant=True), rows)
wrapper_checkpointed = partial(
    trained,
    lambda: nn.Linear(4, 4),
    rows,
    lambda ddp: partial(checkpoint, ddp, use_reentrant=False),
)
compiled_wrapper = partial(layers, compiled)
compiled_module = partial(trained, lambda: compiled(Layers()), rows)
allreduce_hook = partial(layers, hook=default_hooks.allreduce_hook)
bf16_hook = partial(layers, hook=default_hooks.bf16_compress_hook)
fp16_hook = partial(layers, hook=default_hooks.fp16_compress_hook)


def compiled_once():
    ddp, graphs = DDP(Layers()), []
    yield
    torch.compiler.reset()
    model = torch.compile(ddp, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        model(rows()).sum().backward()
    return [len(graphs)]


def compiled_backward():
    ddp = DDP(Probe(2))
    yield
    loss = ddp(given(A, B))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    return gradients(ddp)


def second_hook():
    ddp = DDP(Probe(1))
    for _ in range(2):
        ddp.register_comm_hook(None, default_hooks.allreduce_hook)
    yield


def sparse_gradients():
    ddp = DDP(nn.Embedding(3, 1, sparse=True))
    yield
    ddp(torch.tensor([0, per(1, 2)])).sum().backward()
    gradient = ddp.module.weight.grad
    return [gradient.is_sparse, *gradient.to_dense().flatten().tolist()]


def copied():
    ddp = DDP(Probe(1))
    yield
    twin = copy.deepcopy(ddp)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return step(twin, given(A)) + gradients(ddp)


def replaced_after_wrapping():
    ddp = DDP(Probe(2))
    ddp.module.p[1].load_state_dict({"w": torch.zeros(1)}, assign=True)
    yield
    return step(ddp, given(A, B))


def wrapped_again():
    ddp = DDP(Probe(1))
    yield
    step(ddp, given(B))
    ddp = DDP(ddp.module)
    return [isinstance(ddp, nn.parallel.DistributedDataParallel), *step(ddp, given(A))]


def logging_data():
    ddp = DDP(Probe(2), **UNUSED)
    yield
    step(ddp, given(A, B))
    data = ddp._get_ddp_logging_data()
    keys = "rank world_size module_name num_parameter_tensors total_parameter_size_bytes"
    keys += " find_unused_parameters broadcast_buffers bucket_cap_bytes output_device"
    return [data[key] for key in keys.split()]


# ---- Uneven inputs


def join(counts=(1, 2), momentum=0, **options):
    ddp = DDP(Probe(1))
    optimizer, seen = torch.optim.SGD(ddp.parameters(), 1, momentum), []
    yield
    with ddp.join(**options):
        for _ in range(per(*counts)):
            seen += step(ddp, given(A))
            optimizer.step()
    if momentum:
        step(ddp, given(A))
        optimizer.step()
    return seen + values(ddp)


join_by_the_active = partial(join, divide_by_initial_world_size=False)
join_evenly = partial(join, (2, 2))
join_with_no_input = partial(join, (0, 2))
join_that_throws = partial(join, throw_on_early_termination=True)
join_with_momentum = partial(join, momentum=0.5)


def advance(running):
    """False once the scenario has ended."""
    try:
        next(running["steps"])
    except StopIteration as stop:
        running["outcome"] = stop.value
    except Exception as error:
        running["outcome"] = f"{type(error).__name__}: {error}"
    return "outcome" not in running


def main():
    warnings.simplefilter("ignore")
    timeout = timedelta(seconds=float(os.environ["TIMEOUT_S"]))
    dist.init_process_group(BACKEND, f"file://{FOLDER}/store", timeout, 2, RANK)
    if DEVICE != "cpu":
        torch.set_default_device(DEVICE)
        torch.backends.cudnn.deterministic = True
    if WHEN == "late":
        step(DDP(Probe(1)), given(A))
    else:
        warnings.filterwarnings("error", ".*slow path")
    scenarios = {name: {"steps": globals()[name]()} for name in NAMES}
    for running in [each for each in scenarios.values() if advance(each)]:
        advance(running)
    outcomes = {name: running.get("outcome") for name, running in scenarios.items()}
    Path(FOLDER, f"{RANK}.json").write_text(json.dumps(outcomes))
    if BACKEND == "gloo":
        os._exit(0)  # its threads can deadlock with an interpreter that winds down


main()
