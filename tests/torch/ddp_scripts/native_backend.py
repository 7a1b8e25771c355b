"""Calls on three fixed ranks that the backend "reknit" passes to Gloo. Each case asserts."""

from pathlib import Path

import pytest
import reknit
import torch
import torch.distributed as dist
from reknit import _backend
from steering import OPTIONS, note
from torch import nn, tensor

dist.init_process_group("reknit")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
NEXT_RANK, PREVIOUS_RANK = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def count_threads_of_gloo():
    return sum("gloo" in file.read_text() for file in Path("/proc/self/task").glob("*/comm"))


def small_collectives_start_no_gloo():
    dist.new_group([0, 1])
    dist.all_reduce(value := torch.ones(_backend.LARGE_COLLECTIVE_BYTES // SIZE // 4))
    assert value.eq(SIZE).all()
    assert count_threads_of_gloo() == 0


def send_without_rank_0():
    if RANK == 1:
        dist.send(tensor([7.0]), 2)
    elif RANK == 2:
        dist.recv(value := torch.empty(1), 1)
        assert value == 7
    assert (count_threads_of_gloo() > 0) == (RANK > 0)
    dist.barrier()


def exchange_in_a_ring():
    received = torch.empty(1)
    operations = [
        dist.P2POp(dist.isend, tensor([float(RANK)]), NEXT_RANK),
        dist.P2POp(dist.irecv, received, PREVIOUS_RANK),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert received == PREVIOUS_RANK


def receive_from_any_rank():
    if RANK:
        dist.send(tensor([float(RANK)]), 0)
    else:
        assert {dist.recv(torch.empty(1)) for _ in range(2)} == {1, 2}


def use_subgroup():
    pair = dist.new_group([1, 2], backend="gloo")
    if RANK:
        dist.all_reduce(value := tensor([RANK]), group=pair)
        dist.all_gather_object(names := [None] * 2, f"rank {RANK}", pair)
        dist.all_gather(parts := [torch.empty(1), torch.empty(1)], tensor([RANK + 0.5]), pair)
        dist.broadcast(shared := tensor([RANK]), 2, pair)
        dist.monitored_barrier(pair)
        assert (value, names, parts, shared) == (3, ["rank 1", "rank 2"], [1.5, 2.5], 2)


def run_large_collectives():
    """No payload goes through the job's all-gathers."""
    members, payload_sizes = reknit._group.group(), []
    meet, threshold = members.meet, _backend.LARGE_COLLECTIVE_BYTES
    members.meet = lambda name, data=b"": payload_sizes.append(len(data)) or meet(name, data)
    _backend.LARGE_COLLECTIVE_BYTES = 100
    own = torch.full((60,), RANK + 1.0)
    expected = torch.arange(1.0, 4).repeat_interleave(60)

    dist.all_reduce((columns := torch.ones(60, 2))[:, 0])
    assert columns.tolist() == [[3, 1]] * 60
    dist.broadcast(value := own.clone(), 1)
    assert value.eq(2).all()
    dist.reduce(value := own.clone(), 2)
    assert RANK != 2 or value.eq(6).all()
    dist.all_gather(parts := [torch.empty(60) for _ in range(SIZE)], own)
    dist.all_gather_into_tensor(whole := torch.empty(180), own)
    assert torch.cat(parts).equal(expected) and whole.equal(expected)
    dist.gather(own, parts := [torch.empty(60) for _ in range(SIZE)] if RANK == 1 else None, 1)
    assert RANK != 1 or torch.cat(parts).equal(expected)
    dist.scatter(value, list(expected.chunk(SIZE)) if RANK == 0 else None)
    assert value.equal(own)
    dist.reduce_scatter_tensor(value, expected)
    assert value.equal(3 * own)
    dist.all_to_all_single(whole, own.repeat(SIZE))
    assert whole.equal(expected)
    assert not any(payload_sizes)

    # Only rank 2's input is large.
    sizes = [1, 1, 60]
    outputs = [torch.empty(size) for size in sizes]
    dist.all_to_all(outputs, [own[: sizes[RANK]].clone() for _ in range(SIZE)])
    assert torch.cat(outputs).tolist() == [1, 2] + [3] * 60
    del members.meet
    _backend.LARGE_COLLECTIVE_BYTES = threshold


def initialize_again():
    dist.destroy_process_group()
    dist.init_process_group("reknit")
    exchange_in_a_ring()


def train_with_pytorch_wrapper():
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    model(tensor([float(RANK)])).sum().backward()
    assert model.module.weight.grad == 1


def refuse_loop_after_fallback():
    reknit.DistributedDataParallel(nn.Linear(1, 1))._set_ddp_runtime_logging_sample_rate(1)
    with pytest.raises(reknit.Error, match="Loop cannot be used with _set_ddp_runtime_logging"):
        reknit.Loop()


for case in OPTIONS["cases"]:
    globals()[case]()
    note("passed", case)
