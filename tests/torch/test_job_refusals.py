"""What cannot be right is refused, or at least named."""

import pytest

from harness import wait_until

REFUSALS = {
    "sync_batch_norm": "1 is a SyncBatchNorm",
    "iterable_dataset": "Stream is a stream that cannot seek",
    "generator_as_data": "generator is a stream that cannot seek",
    "data_loader": "not a DataLoader",
    "stream_behind_function": "two different batches for one share",
    "stream_in_loader_processes": "two different batches for one share",
    "optimizer_not_given": "the AdamW was not given to reknit.Job",
    "scheduler_not_given": "the StepLR was not given to reknit.Job",
    "scaler_not_given": "the GradScaler was not given to reknit.Job",
    "average_not_given": "Linear.weight changes in the loop, and its module was not given",
    "generator_not_given": "the generator noise is drawn from",
    "tensor_not_given": "a tensor of shape [3] that is in none of the job's modules",
    "parameter_replaced": "0.bias was replaced after training began",
    "layer_added": "4.weight was added after training began",
    "type_changed": "1.running_mean has been removed, or has changed its type or device",
    "buffer_grown": "table was declared with shape [2], and has been resized",
    "buffer_shrunk": "table was declared with shape [2], and has been resized",
    "collective_in_share": "use `reknit launch`, or reknit.DistributedDataParallel with",
    "second_backward_fails": "raised after it had added to the gradient of 3.",
    "graph_in_update": "even after backward(create_graph=True)",
    "unfrozen_alias": "5.weight and 4.weight are two parameters over the same memory",
    "lazy_module": "4.weight is lazy",
    "step_in_share": "optimizer.step() comes before the commit",
    "break_in_share": "step 1 was left before its commit",
    "backward_in_update": "backward belongs inside `for batch in step`",
    "parameter_in_share": "0.weight was changed in a share",
    "data_in_share": "0.weight was changed in a share",
    "data_assigned_in_share": "0.weight was changed in a share",
    "parameter_in_head": "0.weight was changed before the shares",
    "forward_in_head": "1.num_batches_tracked was changed before the shares",
    "state_tensor_in_head": "state/counts was changed before the shares",
    "optimizer_reset_in_head": "optimizer.state was changed before the shares",
    "scheduler_in_share": "optimizer was changed in a share",
    "state_in_share": "job.state was changed in a share",
    "weight_after_backward": "weigh a share before its first gradient",
    "needs_pickle": "state/folder is a PosixPath, which only pickle could save",
    "parameter_in_once": "0.weight was changed in job.evaluate or job.once",
    "parameter_in_once_before_evaluate": "0.weight was changed in job.evaluate or job.once",
    "state_in_once": "job.state was changed in job.evaluate or job.once",
    "evaluate_in_share": "comes after a step's inner loop",
    "evaluate_in_once": "was called in job.evaluate or job.once",
    "accumulation_across_steps": "step 1 ended without optimizer.step() or zero_grad()",
    "late_accumulation": "step 5 ended without optimizer.step() or zero_grad()",
    "late_average_not_given": "its module was not given to reknit.Job",
    "second_pass": "a script has one job.steps loop",
    "second_loop": "a script has one job.steps loop",
}
WARNINGS = {
    "counter_in_module": "0.calls changes in a share",
    "counter_in_script": "global_step seems to count steps",
    "skipped_update": "a step ended without optimizer.step()",
}


@pytest.mark.parametrize("mistake", REFUSALS)
def test_a_mistake_is_refused_by_name(scripts, mistake):
    assert REFUSALS[mistake] in scripts.refusal(f"mistakes.py {mistake}")


@pytest.mark.parametrize("mistake", WARNINGS)
def test_what_may_be_meant_earns_one_warning(scripts, mistake):
    job = scripts.finish(f"mistakes.py {mistake}", 1)
    assert (job.stdout + job.stderr).count(WARNINGS[mistake]) == 1


def test_a_joiner_whose_load_casts_never_takes_part(scripts):
    job = scripts.start_disturbed("mistakes.py load_that_casts", 2)
    wait_until(lambda: "rounded/value is not what it was" in job.describe(), "the refusal")


def test_a_joiner_with_other_threads_is_turned_away(scripts):
    job = scripts.start_disturbed("stories.py other_threads", 2)
    reason = job.wait_for("refused")["reason"]
    assert "1 threads" in reason and "2 threads" in reason


def test_an_update_that_differs_between_workers_stops_the_job(scripts):
    job = scripts.start("stories.py local_loss", 2).wait(1)
    assert job.events("diverged")
