"""How a script's own end becomes the job's."""

import pytest

SCRIPT = """
import sys, torch, reknit
reknit.init()
model = torch.nn.Linear(2, 1)
for step in reknit.Job(model).steps(lambda *_: torch.ones(2), shares=1, steps=2):
    for x in step:
        model(x).sum().backward()
"""
STOCK_SCRIPT = """
import sys, torch, reknit
torch.distributed.init_process_group("reknit")
wrapped = reknit.DistributedDataParallel(torch.nn.Linear(2, 1))
for _ in range(2):
    eval(sys.argv[1])(torch.ones(2)).sum().backward()
"""
CAUGHT = "try:\n    sys.exit(3)\nexcept SystemExit:\n    pass\n"


def run(lab, python, tmp_path, ending):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT + ending)
    return lab.start({"workers.count": 1, "workers.restart": False}, [*python, script])


@pytest.mark.parametrize("ending", ["", "sys.exit()", "sys.exit(0)", CAUGHT])
def test_a_script_that_ends_well_finishes_the_job(lab, python, tmp_path, ending):
    assert run(lab, python, tmp_path, ending).wait().summary["steps"] == 2


@pytest.mark.parametrize("ending", ["sys.exit(3)", "sys.exit('no')", "1 / 0"])
def test_a_script_that_fails_at_its_end_leaves_the_job_to_resume(lab, python, tmp_path, ending):
    job = run(lab, python, tmp_path, ending).wait(1)
    assert not job.last("done")
    assert job.checkpoint_steps() == [2]


@pytest.mark.parametrize(("model", "warnings"), [("wrapped", 0), ("wrapped.module", 1)])
def test_training_around_the_wrapper_earns_a_warning(lab, python, tmp_path, model, warnings):
    script = tmp_path / "script.py"
    script.write_text(STOCK_SCRIPT)
    job = lab.start({"workers.count": 1}, [*python, script, model]).wait()
    assert (job.stdout + job.stderr).count("the job takes no step") == warnings
