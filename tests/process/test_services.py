"""Membership, buffers and hosts as runs of their own, as an orchestrator starts them."""

import json
import socket
from signal import SIGKILL, SIGTERM

import pytest

from harness import wait_until
from lab import SHORT_LEASE, STEPS
from test_http import ask, port_of


@pytest.fixture
def start(lab):
    """Starts one service. All have the same job file, and a directory of their own."""
    (lab.folder / "secret").write_text("what the hosts of this job share\n")
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        common = {
            "hosts": 2,
            "workers.count": 1,
            "network.port": reservation.getsockname()[1],
            "network.secret_file": lab.folder / "secret",
        }

        def start(service, *flags, settings=None, **options):
            flags = ["--only", service, *flags]
            return lab.probe(common | (settings or {}), flags=flags, **options)

        yield start


def wait_for_line(run, text):
    wait_until(lambda: text in run.stdout, text)


@pytest.mark.parametrize("order", ["host host buffers membership", "membership host host buffers"])
def test_services_start_in_any_order_and_end_with_the_job(start, finish, order):
    runs = []
    for service in order.split():
        runs.append(start(service, settings={"steps": 20}))
        if len(runs) < 4:
            wait_until(runs[-1].processes, f"{service} to run")
    membership = runs[order.split().index("membership")]
    finish(membership)
    membership.assert_undisturbed(workers=2)
    for run in runs:
        run.wait().assert_no_crash()
    assert [run for run in runs if run.checkpoint_steps()] == [membership]


def test_each_service_runs_only_its_own_processes(lab, start):
    lab.brake()
    runs = {service: start(service) for service in ("buffers", "host", "membership")}
    start("host")
    runs["membership"].wait_for_workers(2)
    roles = {name: [p["role"] for p in run.status()["processes"]] for name, run in runs.items()}
    assert roles == {
        "membership": ["membership", "reducer"],
        "buffers": ["buffers"],
        "host": ["reducer", "worker"],
    }


def test_gradients_do_not_pass_through_the_keeper(lab, start):
    def sent_bytes():
        hosts = json.loads(ask(port_of(membership), "/status")[-1])["hosts"]
        return {host["name"]: host["sent_bytes"] for host in hosts}

    lab.brake()
    membership, *_ = map(start, ["membership", "buffers", "host", "host"])
    membership.wait_for_workers(2)
    wait_until(lambda: sum(map(bool, sent_bytes().values())) >= 2, "the hosts to report")
    earlier = sent_bytes()
    wait_until(lambda: sent_bytes() != earlier, "another round of reports")
    assert sent_bytes()["keeper"] == 0


@pytest.mark.parametrize("signal", [SIGTERM, SIGKILL])
def test_the_others_wait_for_membership_to_come_back(lab, start, finish, signal):
    lab.brake()
    first, others = start("membership"), [start("buffers"), start("host"), start("host")]
    first.wait_for_workers(2)
    first.process.send_signal(signal)
    first.wait(0 if signal == SIGTERM else -SIGKILL)
    second = start("membership", folder=first.folder)
    second.wait_for_workers(2)
    finish(second)
    assert not second.events("resume")
    for run in others:
        run.wait().assert_no_crash()


def test_buffers_and_every_host_may_be_replaced(lab, start, finish):
    lab.brake()
    membership, buffers, *hosts = map(start, ["membership", "buffers", "host", "host"])
    membership.wait_for_workers(2)
    for run in [buffers, *hosts]:
        run.process.terminate()
        run.wait().assert_no_crash()
    assert membership.checkpoint_steps() == [membership.last("commit")["step"]]
    buffers = start("buffers")
    buffers.signal(SIGKILL, "buffers")
    host = start("host")
    finish(membership)
    host.wait()
    assert "buffers was killed by SIGKILL (restarting it)" in buffers.wait().stdout


def test_all_are_stopped_at_once_and_nothing_is_lost(lab, start):
    lab.brake()
    runs = [start(service) for service in ("buffers", "host", "host", "membership")]
    runs[-1].wait_for_workers(2)
    for run in runs:
        run.process.terminate()
    for run in runs:
        run.wait().assert_no_crash()
    assert runs[-1].checkpoint_steps() == [runs[-1].last("commit")["step"]]


@pytest.mark.parametrize("service", ["membership", "buffers", "host"])
def test_a_service_that_is_still_alone_stops_when_asked(start, service):
    run = start(service)
    wait_until(run.processes, f"{service} to run")
    run.process.terminate()
    assert "Ended: stopped" in run.wait().stdout


def test_buffers_with_the_wrong_secret_says_so(lab, start):
    start("membership")
    (lab.folder / "other").write_text("not the secret of this job\n")
    buffers = start("buffers", settings={"network.secret_file": lab.folder / "other"})
    assert "wrong secret" in buffers.wait(2).stderr


def test_buffers_that_comes_after_the_end_gives_up(start):
    impatient = SHORT_LEASE | {"workers.start_timeout": "0s", "membership.stall": "500ms"}
    assert "membership has not answered" in start("buffers", settings=impatient).wait(1).stderr


def test_all_fail_with_the_job_even_with_stay(start):
    poison = {"hosts": 1, "workers.crash_limit": 1, "custom.poison_step": 3}
    services = ("buffers", "host", "membership")
    for run in [start(service, "--stay", settings=SHORT_LEASE | poison) for service in services]:
        assert "share 0 of step 3 has killed" in run.wait(1).stderr


def test_with_stay_a_finished_job_waits_for_a_signal_and_tells_latecomers(start):
    services = ("membership", "buffers", "host", "host")
    runs = [start(service, "--stay", settings=SHORT_LEASE) for service in services]
    for run in runs:
        wait_for_line(run, "Staying")
    assert runs[0].summary["steps"] == STEPS
    for service in ("buffers", "host"):
        assert "Finished" in start(service).wait().stdout
    wait_until(lambda: not runs[-1].processes(), "the host's processes to end")
    for run in runs:
        assert run.process.poll() is None
        run.process.terminate()
    for run in runs:
        run.wait()


def test_a_job_starts_with_workers_min_after_the_timeout(start, finish):
    """Only membership has the short timeout, so the workers may take any time to attach."""
    all_but_one = ["sh", "-c", 'test "$REKNIT_RUN_ORDINAL" = 0 && exec sleep 600; exec "$0"']
    settings = {"steps": 40, "hosts": 1, "workers.count": 3, "workers.min": 2}
    start("buffers", settings=settings)
    start("host", settings=settings, launcher=all_but_one)
    membership = start("membership", settings=settings | {"workers.start_timeout": "1s"})
    finish(membership)
    assert len(membership.events("plan")[0]["workers"]) == 2
