"""The bits do not depend on workers, hosts or transport, and they are the right ones."""

import re
from pathlib import Path

import pytest

from harness import ROOT, read_tensors, reknit
from lab import PROBE, SANITIZED, STEPS

plain_only = pytest.mark.plain_only
BRIEF = {"steps": 40}


@pytest.mark.parametrize(
    "workers", [3, *(pytest.param(count, marks=plain_only) for count in (1, 2, 4, 8, 13))]
)
@pytest.mark.parametrize("program", ["trainer", "probe"])
def test_any_number_of_workers(lab, finish, program, workers):
    job = getattr(lab, program)(BRIEF | {"workers.count": workers})
    finish(job)
    job.assert_undisturbed(workers)


@pytest.mark.parametrize(("shares", "workers"), [(1, 2), (7, 3), (15, 4)])
def test_shares_that_are_no_power_of_two(lab, finish, shares, workers):
    finish(lab.probe(BRIEF | {"batch.shares": shares, "workers.count": workers}))


@pytest.mark.parametrize("encrypted", [True, False])
@pytest.mark.parametrize("hosts", [2, 3])
def test_several_hosts(lab, finish, hosts, encrypted):
    job = lab.probe(BRIEF | {"hosts": hosts, "network.encrypt_tensors": encrypted})
    finish(job)
    assert len(job.last("plan")["hosts"]) == hosts


@pytest.mark.parametrize(("shares", "workers"), [(2, 1), (8, 2), (7, 2)])
def test_two_hosts_and_a_model_that_fits_one_chunk(lab, finish, shares, workers):
    settings = {"hosts": 2, "workers.count": workers, "batch.shares": shares, "reducer.budget": 1}
    finish(lab.probe(BRIEF | settings | {"reducer.chunk_size": "1MiB"}))


def test_the_trainer_on_several_hosts_with_a_small_budget(lab, finish):
    finish(lab.trainer({"hosts": 3, "reducer.chunk_size": "1KiB", "reducer.budget": 1}))


@plain_only
def test_32_hosts(lab, finish):
    job = lab.probe({"steps": 5, "hosts": 32, "workers.count": 1, "batch.shares": 30})
    finish(job)
    assert len(job.last("plan")["hosts"]) == 32


@pytest.mark.parametrize(("hosts", "workers"), [(1, 3), (2, 2), (3, 1)])
def test_compression_does_not_depend_on_placement(lab, references, finish, hosts, workers):
    settings = {"hosts": hosts, "workers.count": workers, "reducer.compression": "bf16"}
    job = lab.probe(BRIEF | settings)
    finish(job)
    exact = references.reference(job.settings | {"reducer.compression": "none"}, job.command)
    assert job.summary["digest"] != exact.summary["digest"]


@pytest.mark.parametrize("size", [0, "25MiB"])
def test_any_bucket_size(lab, finish, size):
    finish(lab.trainer({"hosts": 2, "reducer.bucket_size": size}))


def test_ipv6(lab, finish):
    if "lo" not in Path("/proc/net/if_inet6").read_text().split():
        pytest.skip("the loopback device has no IPv6 address")
    head = lab.running_probe({"network.listen": "::1", "workers.count": 1})
    assert head.address().startswith("[::1]:")
    guest = lab.join(head)
    head.wait_for_workers(2)
    finish(head)
    guest.wait()


def test_two_jobs_at_once_never_meet(lab, finish):
    jobs = [lab.running_probe({"seed": seed}) for seed in (7, 8)]
    for job in jobs:
        finish(job)
        job.assert_undisturbed(workers=2)
    first, second = (read_tensors(job.checkpoint(STEPS)) for job in jobs)
    assert first["trace"] != second["trace"], "the seed decides the samples and the shares' seeds"


def test_unseeded_workers_all_start_from_one_state(lab):
    job = lab.probe(BRIEF | {"custom.unseeded": 1, "hosts": 2}).wait()
    assert len(job.events("plan")[0]["joiners"]) == 3
    job.assert_each_step_once(BRIEF["steps"])


def test_the_probe_notices_a_wrong_sum(lab):
    lab.probe({"custom.faults": "lie:4:begin"})
    lab.victim("lie:4:begin")
    lab.victim("violations")
    lab.close()
    assert "same_values(tensor, result" in lab.violations()
    (lab.folder / "violations").unlink()


def test_wrong_calls_are_refused_and_change_nothing(lab, references):
    job = lab.probe(BRIEF | {"custom.misuse": 1}).wait()
    tensors = read_tensors(job.checkpoint(BRIEF["steps"]))
    del tensors["misused"]
    reference = references.reference(job.settings, job.command)
    assert tensors == read_tensors(reference.checkpoint(BRIEF["steps"]))
    assert job.summary["evaluated_step"] == BRIEF["steps"]


def read_epochs(lab):
    """Each epoch's samples in order. A share that was computed again must have had the same."""
    shares = {}
    for line in (lab.folder / "ledger").read_text().splitlines():
        step, share, epoch, *samples = map(int, line.split())
        assert samples
        assert shares.setdefault((epoch, step, share), samples) == samples
    epochs = {}
    for (epoch, _, _), samples in sorted(shares.items()):
        epochs.setdefault(epoch, []).extend(samples)
    return list(epochs.values())


LEDGER = {"custom.ledger": 1, "steps": 0, "epochs": 3, "workers.count": 3}


@pytest.mark.parametrize("samples", [640, 603], ids=["short last batch", "fewer than shares left"])
def test_every_sample_is_trained_once_an_epoch_whoever_dies(lab, finish, samples):
    job = lab.probe(LEDGER | {"custom.samples": samples, "custom.faults": "kill:10:gradient"})
    finish(job)
    assert job.events("swap", reason="has died")
    epochs = read_epochs(lab)
    assert [sorted(epoch) for epoch in epochs] == [list(range(samples))] * 3
    assert len({tuple(epoch) for epoch in [*epochs, range(samples)]}) == 4


def test_in_order_and_without_the_short_last_batch(lab, finish):
    order = {"custom.samples": 640, "batch.shuffle": False, "batch.drop_last": True}
    finish(lab.probe(LEDGER | order))
    assert read_epochs(lab) == [list(range(600))] * 3


@pytest.mark.skipif(SANITIZED, reason="AddressSanitizer has its own allocator")
@plain_only
@pytest.mark.parametrize("hosts", [1, 2])
def test_steady_steps_allocate_nothing(lab, hosts):
    job = lab.probe({"hosts": hosts}).wait()
    for worker in job.last("plan")["workers"]:
        assert re.search(r"allocations: [1-9]\d* to warm up, 0 since", job.log(worker))


def test_the_probe_outside_a_job_is_told_how_to_start():
    result = reknit(executable=PROBE)
    assert result.returncode == 2
    assert "reknit run JOB.yaml -- COMMAND" in result.stderr


@plain_only
def test_the_example_job_learns_fashion_mnist(lab):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("the package dataset-fashion-mnist is not installed")
    result = reknit("run", ROOT / "config" / "job.yaml", "--dir", lab.folder / "run")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy ([\d.]+)", result.stdout)[1]) >= 0.88
