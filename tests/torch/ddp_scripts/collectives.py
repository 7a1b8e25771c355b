"""Calls to torch.distributed on three ranks. Each case asserts what it must get."""

import copy
import warnings

import torch
import torch.distributed as dist
from torch.distributed import all_gather_object

# isort: split
# After PyTorch's names, as a script may have it.
import pytest
import reknit
from steering import FOLDER, OPTIONS, note, place
from torch import nn, tensor
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

dist.init_process_group("reknit")
RANK, SIZE = dist.get_rank(), dist.get_world_size()


def refused(text):
    return pytest.raises(reknit.Error, match=text)


def reduced(value, operation=ReduceOp.SUM):
    dist.all_reduce(value, operation)
    return value.tolist()


# ---- With no fault


def reductions():
    assert reduced(tensor(RANK + 1.0), ReduceOp.AVG) == 2
    assert reduced(tensor([1 << RANK]), ReduceOp.BOR) == [7]
    assert reduced(tensor([RANK == 1]), ReduceOp.MAX) == [True]
    assert reduced(torch.empty(0)) == []
    # Summed in bf16, the ones would be lost.
    assert reduced(tensor([1.0, 256.0, 1.0], dtype=torch.bfloat16)[RANK]) == 258
    assert reduced(torch.arange(6).view(2, 3).t()[1:]) == [[3, 12], [6, 15]]
    large = torch.arange(400_000) * (RANK + 1)
    dist.all_reduce(large)
    assert torch.equal(large, torch.arange(400_000) * 6)


def autograd_does_not_see_the_write():
    x = torch.zeros((), requires_grad=True)
    loss = x.exp()
    dist.all_reduce(loss)
    loss.backward()
    with torch.inference_mode():
        count = torch.ones(())
    assert (x.grad.item(), reduced(count)) == (3, 3)


def parts():
    mine = torch.empty(2)
    dist.reduce_scatter_tensor(mine, torch.arange(6.0))
    assert mine.tolist() == [6 * RANK, 6 * RANK + 3]
    whole = torch.empty(6)
    dist.all_gather_into_tensor(whole, mine)
    assert whole.tolist() == [0, 3, 6, 9, 12, 15]


def objects():
    own = {"rank": RANK}
    given = [own]
    dist.broadcast_object_list(given, src=1)
    assert given == [{"rank": 1}]
    assert (given[0] is own) == (RANK == 1)


def calls_that_differ():
    with refused(r"do not match(?=.*all_reduce with SUM \(float32\[1\]\))(?=.*barrier)"):
        dist.barrier() if RANK else dist.all_reduce(torch.ones(1))
    with refused(r"(?=.*float32\[2\])(?=.*float32\[1\])"):
        dist.all_reduce(torch.ones(2 if RANK else 1))
    with refused(r"(?=.*from rank 0)(?=.*from rank 1)"):
        dist.broadcast(torch.ones(1), min(RANK, 1))
    with refused("only 3 ranks"):
        dist.broadcast(torch.ones(1), 3)
    assert reduced(torch.ones(())) == 3


def groups():
    value = torch.ones(())
    dist.all_reduce(value, group=dist.new_group(backend="gloo"))
    assert value == 3
    pair = dist.new_group([1, 2])
    assert dist.get_rank(pair) == RANK - 1
    if RANK:
        with refused("only some ranks"):
            dist.barrier(pair)
    with refused("no send and recv"):
        dist.send(value, (RANK + 1) % SIZE)


def libraries_on_top():
    import torch.distributed.checkpoint as checkpoints
    import torch.distributed.nn.functional as differentiable
    from torch.distributed import _functional_collectives as functional

    checkpoints.save({"a": torch.arange(3)}, checkpoint_id=FOLDER / "saved")
    checkpoints.load(loaded := {"a": torch.zeros(3).long()}, checkpoint_id=FOLDER / "saved")
    assert loaded["a"].tolist() == [0, 1, 2]
    x = tensor([RANK + 1.0], requires_grad=True)
    torch.cat(differentiable.all_gather(x)).square().sum().backward()
    assert x.grad == 6 * (RANK + 1)
    assert functional.all_reduce(x.detach(), "sum", dist.group.WORLD).tolist() == [6]


def what_is_not_honoured():
    from torch.distributed.optim import _apply_optimizer_in_backward

    model = nn.Linear(1, 1)
    for name in ("mixed_precision", "device_mesh", "delay_all_reduce_named_params"):
        with refused(f"does not honour {name}"):
            reknit.DistributedDataParallel(model, **{name: object()})
    with refused("use reknit.DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(model)
    with refused("SyncBatchNorm"):
        reknit.DistributedDataParallel(nn.SyncBatchNorm(2))
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 1})
    with refused("_apply_optimizer_in_backward"):
        reknit.DistributedDataParallel(model)


# ---- Each of these is a job


def rank_0_dies_in(call):
    """The others have sized their lists by then."""
    whole, pair = dist.new_group(), dist.new_group([0, 2])
    if OPTIONS["has_trained"]:
        reknit.DistributedDataParallel(nn.Linear(1, 1))(torch.ones(1)).backward()
    lists = [None] * SIZE, [torch.empty(1) for _ in range(SIZE)]
    place("before")
    with warnings.catch_warnings(record=True) as caught:
        call(*lists)
    assert any("is rank 0 now" in str(warning.message) for warning in caught) == (RANK == 1)
    assert (dist.get_rank(), dist.get_rank(whole), dist.get_world_size()) == (RANK - 1, RANK - 1, 2)
    assert dist.get_process_group_ranks(whole) == [0, 1]
    assert RANK == 1 or (dist.get_rank(pair), dist.get_world_size(pair)) == (1, 2)

    # A script that still goes by its first rank and size.
    _, tensors = lists
    dist.gather(tensor([1.0]), None)
    dist.all_gather(tensors, tensor([float(RANK)]))
    assert [t.item() for t in tensors] == [1, 2]
    dist.all_gather(list((joined := torch.full([SIZE], 9)).chunk(SIZE)), tensor([RANK]))
    assert joined.tolist() == [1, 2, 0]
    dist.all_gather_into_tensor(rows := torch.empty(SIZE, 2), torch.full((1, 2), float(RANK)))
    assert rows.tolist() == [[1, 1], [2, 2]]
    with refused("has 3 parts, and there are 2 ranks"):
        dist.reduce_scatter_tensor(torch.empty(1), torch.ones(SIZE))


def dies_in_all_gather_object():
    def call(names, _):
        all_gather_object(names, f"rank {RANK}")
        assert names == ["rank 1", "rank 2"]

    rank_0_dies_in(call)


def dies_in_broadcast():
    def call(*_):
        dist.broadcast(value := tensor(RANK), 0)
        assert value == 1

    rank_0_dies_in(call)


def dies_in_all_to_all():
    def call(_, tensors):
        dist.all_to_all(tensors, [tensor([10.0 * RANK + other]) for other in range(SIZE)])
        assert [t.item() for t in tensors] == [0, 10 + RANK, 20 + RANK]

    rank_0_dies_in(call)


def mean_gradient(model, parameter):
    model.zero_grad()
    model(tensor([float(RANK)])).sum().backward()
    return parameter.grad.item()


def all_equal(value):
    all_gather_object(values := [None] * SIZE, value)
    return all(other == value for other in values)


def uneven(counts, device="cpu"):
    reknit._uneven._MEETING_BYTES = 800  # so that gradients and the state each take several
    model = reknit.DistributedDataParallel(nn.Linear(1, 200).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    optimizer.register_state_dict_pre_hook(lambda _: place("handing over"))
    schedules = torch.optim.lr_scheduler
    parts = [schedules.ExponentialLR(optimizer, 0.9), schedules.ExponentialLR(optimizer, 0.5)]
    scheduler = schedules.SequentialLR(optimizer, parts, [3])
    scaler = torch.amp.GradScaler(torch.device(device).type, growth_interval=2)
    for epoch in range(2):
        with model.join():
            for number in range(counts[RANK]):
                place(f"step {epoch} {number}")
                model.zero_grad()
                scaler.scale(model(torch.randn(2, 1, device=device)).square().sum()).backward()
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
        states = [each.state_dict() for each in (model, optimizer, scheduler, scaler)]
        assert all_equal(repr(states))
    return scheduler.last_epoch


def uneven_inputs():
    assert uneven([2, 5, 3]) == 10


def the_last_dies_under_join():
    assert uneven([2, 5, 3]) == 6


the_last_dies_handing_over = the_last_dies_under_join


def on_a_gpu():
    device = reknit.device()
    torch.cuda.set_device(device)
    assert reduced(tensor([RANK + 1.0], device=device)) == [6]
    dist.broadcast(value := tensor(RANK, device=device), 2)
    dist.all_gather_into_tensor(whole := torch.empty(SIZE, device=device), value.view(1) + 0.5)
    dist.barrier(device_ids=[device.index])
    assert whole.tolist() == [2.5] * SIZE
    assert uneven([2, 5, 3], device) == 10


def thawing():
    net = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3)))
    for layer in net:
        nn.init.ones_(layer.weight)
    net[0].requires_grad_(False)
    model = reknit.DistributedDataParallel(net)
    net[1].requires_grad_(False)
    assert mean_gradient(model, net[2].weight) == 1
    net[1].requires_grad_(True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert mean_gradient(model, net[1].weight) == 1
    net[0].requires_grad_(True)
    with pytest.warns(UserWarning, match="0.weight and 0 more .* slow path"):
        assert mean_gradient(model, net[0].weight) == 1


def a_collective_against_a_step():
    model = reknit.DistributedDataParallel(nn.Linear(1, 1))
    mean_gradient(model, model.module.weight)
    if not RANK:
        with refused("(?=.*barrier)(?=.*a training step)"):
            dist.barrier()
    assert mean_gradient(model, model.module.weight) == 1


def a_buffer_policy():
    net = nn.Sequential(nn.BatchNorm1d(1, momentum=1))
    net.register_buffer("strided", torch.zeros(1, 5)[:, 0])
    model = reknit.DistributedDataParallel(net)
    model(torch.full((2, 1), float(RANK))).sum().backward()
    model.eval()(torch.ones(1, 1))
    assert net[0].running_mean == 1


def results_are_not_copied():
    model, addresses = reknit.DistributedDataParallel(nn.Linear(1, 1)), []
    for _ in range(5):
        mean_gradient(model, model.module.weight)
        addresses.append(id(model.module.weight.grad))
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        assert len(set(addresses[2:])) == 1
    else:
        assert model.module.weight.grad.untyped_storage().resizable(), "2.11 is given copies"


def uneven_inputs_without_join():
    model = reknit.DistributedDataParallel(nn.Linear(1, 1))
    means = [mean_gradient(model, model.module.weight) for _ in range(2 if RANK else 1)]
    assert means == [1, 1.5][: len(means)]


def a_job_file_for_fixed_batches():
    model = reknit.DistributedDataParallel(nn.Linear(1, 1))
    with refused("batch.mode is fixed"):
        model(torch.ones(1))


def compression_of_one_model_in_two():
    models = [reknit.DistributedDataParallel(nn.Linear(1, 1)) for _ in range(2)]
    models[0].register_comm_hook(None, default_hooks.bf16_compress_hook)
    with refused("on every model, or on none"):
        models[0](torch.ones(1))


def a_sharded_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = reknit.DistributedDataParallel(nn.Linear(1, 1))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1)
    with refused(type(optimizer).__name__):
        model(torch.ones(1))


def misuses_of_a_loop():
    model = reknit.DistributedDataParallel(nn.Linear(1, 1))
    twin = copy.deepcopy(model)
    loop = reknit.Loop()
    with refused("one reknit.Loop"):
        reknit.Loop()
    with refused("outside loop.batches"):
        mean_gradient(model, model.module.weight)
    for _ in loop.epochs(1):
        with refused("between loop.epochs and loop.batches"):
            dist.all_reduce(torch.ones(1))
        with refused("batch_size cannot be given beside a DataLoader"):
            loop.batches(torch.utils.data.DataLoader([1]), 1)
        for _ in loop.batches(range(SIZE), 1):
            assert mean_gradient(model, model.module.weight) == 1
            with refused("wrap every model that trains before"):
                mean_gradient(twin, twin.module.weight)
        with refused("once in each turn"):
            loop.batches(range(SIZE), 1)
    with refused("one position"):
        next(loop.iterations(1))


def an_optimizer_that_the_loop_lacks():
    model = reknit.DistributedDataParallel(nn.Linear(1, 1))
    optimizer = torch.optim.Adam(model.parameters())
    next(turns := reknit.Loop().iterations(1))
    with refused(f"{type(optimizer).__name__} was not given to reknit.Loop"):
        mean_gradient(model, model.module.weight)
    turns.close()


def batches_are_the_samplers():
    from torch.utils.data import DataLoader, DistributedSampler

    reknit.DistributedDataParallel(nn.Linear(1, 1))
    loop, shapes = reknit.Loop(), [(20, 3, False), (20, 3, True), (25, 3, True), (2, 4, False)]
    for epoch in loop.epochs(len(shapes)):
        size, batch, drop_last = shapes[epoch]
        sampler = DistributedSampler(range(size), seed=5)
        sampler.set_epoch(epoch)
        theirs = DataLoader(range(size), batch, sampler=sampler, drop_last=drop_last)
        ours = loop.batches(range(size), batch, seed=5, drop_last=drop_last)
        assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]


for case in OPTIONS["cases"]:
    globals()[case]()
    note("passed", case)
