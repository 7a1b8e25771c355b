"""A worker with one share has pages for one slot and the result, until it is given more."""

SCRIPT = """
import os, pathlib, signal, torch, reknit

def copies():
    links = pathlib.Path("/proc/self/fd").iterdir()
    slots = next(link for link in links if "reknit-slots" in str(link.readlink()))
    return slots.stat().st_blocks * 512 // model.weight.nbytes

reknit.init()
model, seen = torch.nn.Linear(1024, 1024, bias=False), []
for step in reknit.Job(model).steps(lambda *_: torch.ones(1024), shares=2, steps=3):
    for x in step:
        if step.number == 3 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        model(x).sum().backward()
    seen.append(copies())
    last = model.weight.grad.numpy()
    model.zero_grad()
print("copies:", *seen, copies(), "last:", last.min())
"""


def test_slots_follow_the_shares_and_go_after_the_last_step(lab, python, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    job = lab.start({"workers.count": 2, "workers.restart": False}, [*python, script]).wait()
    assert "copies: 2 2 3 1 last: 1.0" in job.stdout + job.stderr
