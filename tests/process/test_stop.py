"""Stopping a run: `reknit stop`, SIGTERM to every process, and a terminal that closes."""

import contextlib
import os
import pty
import re
import subprocess
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGKILL, SIGSTOP, SIGTERM

import pytest

from harness import BUILD, DEADLINE_S, ENDLESS, REKNIT, as_job_file, reknit, wait_until
from lab import SHORT_LEASE

NO_PERIODIC_CHECKPOINTS = ENDLESS | {"checkpoint.every": 0}
# The shell has a second command, so it stays as the trainer's parent.
SHELL_WRAPPER = ["sh", "-c", '"$0"; exit']


def send_signal(pids, signal):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal)


def assert_last_commit_is_saved(job):
    steps = [commit["step"] for commit in job.events("commit")]
    assert job.checkpoint_steps()[-1] == max(steps) == len(steps)


def test_stop_command_waits_for_checkpoint_and_job_resumes(lab, finish):
    job = lab.running_probe()
    result = reknit("stop", job.directory)
    assert not job.status()["running"]
    assert_last_commit_is_saved(job.wait())
    expected = f"Ended: stopped with step {job.checkpoint_steps()[-1]} in a checkpoint\n"
    assert (result.returncode, result.stdout) == (0, expected)

    result = reknit("stop", job.directory)
    assert result.returncode == 2 and "no job is running" in result.stderr
    finish(lab.resume(job))


def test_stop_command_reports_run_that_is_killed_while_stopping(lab):
    job = lab.running_probe()
    job.signal(SIGSTOP, "membership")
    with subprocess.Popen([REKNIT, "stop", job.directory], stderr=subprocess.PIPE) as command:
        wait_until(lambda: "Stopping" in job.stdout, "the stop request")
        job.process.kill()
        assert b"the run was killed" in command.communicate(timeout=DEADLINE_S)[1]
    assert command.returncode == 1


def test_stop_command_ends_run_that_stays(lab):
    job = lab.probe({"steps": 5}, flags=["--stay"])
    wait_until(lambda: "Staying" in job.stdout, "the job to finish")
    assert reknit("stop", job.directory).returncode == 0
    job.wait()


def test_stop_fails_and_counts_steps_of_dead_workers(lab):
    script = f'test -e {lab.folder}/killed && exec sleep 600; exec "$0"'
    job = lab.running_probe(SHORT_LEASE | NO_PERIODIC_CHECKPOINTS, launcher=["sh", "-c", script])
    (lab.folder / "killed").touch()
    job.signal(SIGKILL, "worker-0-0", "worker-0-1")
    result = reknit("stop", job.directory)
    last_step = job.last("commit")["step"]
    assert result.returncode == 1
    assert f"{last_step} committed steps were lost (1 to {last_step})" in result.stderr
    assert job.wait(1).stderr == result.stderr


def test_stop_counts_steps_that_were_rolled_back_before_it(lab):
    marker = lab.folder / "hang:10:begin"
    marker.touch()  # a fault does not happen while its marker exists
    settings = {"workers.count": 1, "custom.faults": marker.name}
    job = lab.probe(SHORT_LEASE | NO_PERIODIC_CHECKPOINTS | settings)
    job.wait_for("commit", step=100)
    # From now on a worker blocks in step 10, so the job cannot repeat the lost steps.
    marker.unlink()
    job.signal(SIGKILL, "worker-0-0")
    worker = lab.victim("hang:10:begin")
    job.process.terminate()
    job.wait_for("swap", reason="asked to stop")
    job.signal(SIGCONT, worker)
    job.wait(1)
    highest_step = max(commit["step"] for commit in job.events("commit"))
    assert job.checkpoint_steps() == [9]
    assert f"{highest_step - 9} committed steps were lost (10 to {highest_step})" in job.stderr


@pytest.mark.parametrize("first", ["run", "membership", "buffers", "reducer", "worker"])
def test_sigterm_to_every_process_saves_last_commit(lab, first):
    """The built-in trainer installs no handler."""
    job = lab.trainer(NO_PERIODIC_CHECKPOINTS | {"hosts": 2})
    job.wait_for_workers(4)
    first_pids = [job.process.pid] if first == "run" else list(job.processes(first).values())
    send_signal([*first_pids, *set(job.living()) - set(first_pids)], SIGTERM)
    assert_last_commit_is_saved(job.wait())


def test_sigterm_and_sighup_to_every_process_save_state_of_wrapped_trainers(lab):
    job = lab.running_probe({"checkpoint.every": 0}, launcher=SHELL_WRAPPER)
    (membership,) = job.signal(SIGSTOP, "membership")
    shells, pids = job.processes("worker").values(), job.living()
    send_signal(pids, SIGTERM)
    send_signal(pids, SIGHUP)
    wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in shells), "shells to exit")
    os.kill(membership, SIGCONT)
    assert_last_commit_is_saved(job.wait())


def test_repeated_sigterm_does_not_abort_checkpoint(lab):
    job = lab.running_probe()
    (membership,) = job.signal(SIGSTOP, "membership")
    job.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(0.2)
    job.process.terminate()
    os.kill(membership, SIGCONT)
    assert_last_commit_is_saved(job.wait())


@pytest.fixture
def terminal():
    """Yields the master side of a pseudoterminal, and a wrapper that makes it a job's terminal."""
    master, slave = pty.openpty()
    # A session leader acquires the first terminal that it opens.
    wrapper = ["sh", "-c", 'exec "$@" <>"$0" >&0', os.ttyname(slave)]
    with open(master, "rb", buffering=0) as master_file, open(slave, "rb"):
        yield master_file, wrapper


def test_closed_terminal_neither_reloads_nor_stops_job(lab, terminal):
    master, wrapper = terminal
    job = lab.running_probe(ENDLESS, wrapper=wrapper)
    job.file.write_text(as_job_file(job.settings | {"custom.boost": 2}))
    job.process.send_signal(SIGHUP)  # as a shell does, before the terminal is detached
    master.close()
    job.process.send_signal(SIGHUP)
    job.wait_for_workers(2)
    # The run polls for this request together with pending signals.
    assert reknit("stop", job.directory).returncode == 0
    assert_last_commit_is_saved(job.wait())
    assert not job.events("reload") and not (job.directory / "logs/reload.log").exists()


def test_sighup_reloads_job_whose_terminal_is_open(lab, terminal):
    job = lab.running_probe(ENDLESS, wrapper=terminal[1])
    job.process.send_signal(SIGHUP)
    job.wait_for("reload")


def test_trainer_keeps_its_own_sigterm_disposition(lab):
    ignore_sigterm = ["sh", "-c", 'trap "" TERM; exec "$0"', BUILD / "bin" / "reknit-trainer"]
    job = lab.trainer(ENDLESS, command=ignore_sigterm)
    job.wait_for_workers(2)
    status = Path(f"/proc/{job.processes()['worker-0-0']}/status").read_text()
    ignored_mask = int(re.search(r"SigIgn:\s*(\w+)", status)[1], 16)
    assert ignored_mask >> (SIGTERM - 1) & 1
