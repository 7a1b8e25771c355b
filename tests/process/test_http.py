"""What an operator sees of a running job: over HTTP, and with `reknit status`."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from signal import SIGCONT, SIGKILL
from urllib.parse import urlsplit

import pytest

from harness import BUILD, DEADLINE_S, ENDLESS, REKNIT, reknit, wait_until
from lab import COMMON, STEPS

METERED = BUILD / "tests" / "metered-trainer"
ODD_NAME = 'a "b" \\ {c}, </script> é'


def port_of(job):
    url = wait_until(lambda: (job.status().get("job") or {}).get("url"), "the URL")
    return urlsplit(url).port


def ask(port, path, method="GET", host="127.0.0.1", **headers):
    """The status code and the body."""
    with contextlib.closing(http.client.HTTPConnection(host, port, DEADLINE_S)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(port):
    """Values by series, as it is written, without `reknit_`."""
    samples = re.findall(r"^reknit_(.*) (\S+)$", ask(port, "/metrics")[1], re.MULTILINE)
    return {series: float(value) for series, value in samples}


def scrape_until(port, condition):
    return wait_until(lambda: condition(seen := scrape(port)) and seen, "the metrics to change")


def by_worker(seen, family):
    pattern = re.compile(rf'worker_{family}{{host="host-\d",worker="(.*)"}}')
    return {found[1]: value for key, value in seen.items() if (found := pattern.fullmatch(key))}


@pytest.fixture
def metered(lab):
    def start(settings):
        job = lab.start(COMMON | ENDLESS | {"batch.shares": 4} | settings, [METERED])
        return job, port_of(job)

    return start


def test_metrics_and_status_follow_a_job_through_a_fault(metered):
    job, port = metered({"hosts": 2, "name": ODD_NAME, "custom.metric": ODD_NAME})
    seen = scrape_until(port, lambda s: s.get('host_sent_bytes_total{host="host-1"}'))
    assert f"http://127.0.0.1:{port}/" in job.stdout
    assert (seen["members"], seen['state{state="training"}'], seen["recoveries_total"]) == (4, 1, 0)
    assert seen["gradient_bytes"] == 16384 and seen["target_steps"] == ENDLESS["steps"]
    assert seen["reduced_bytes_total"] == 16384 * seen["step"] == 16384 * seen["commits_total"]

    job.signal(SIGKILL, "worker-1-0")
    recovery = job.wait_for("recovered")
    seen = scrape_until(port, lambda s: s["recoveries_total"] and s["steps_per_second"])
    assert seen["last_recovery_seconds"] == pytest.approx(recovery["recovery_ms"] / 1000)
    assert job.events("swap", generation=seen["generation"]) and seen["swaps_total"] >= 2
    escaped = ODD_NAME.replace("\\", "\\\\").replace('"', '\\"')
    assert seen[f'trainer_metric{{name="{escaped}"}}'] == 7

    status = json.loads(ask(port, "/status")[1])
    assert status["name"] == ODD_NAME and status["step"] >= recovery["step"]
    assert status["metrics"] == {"loss": 0.25, "broken": None, ODD_NAME: 7}
    assert [host["name"] for host in status["hosts"]] == ["host-0", "host-1"]

    code, page = ask(port, "/")
    data = json.loads(re.search('<script id="data"[^>]*>(.*?)</script>', page)[1])
    assert code == 200 and data["live"] and data["run"]["step"] >= recovery["step"]
    assert any("worker-1-0" in fault["reason"] for fault in data["faults"]["shown"])


@pytest.mark.skipif(not shutil.which("promtool"), reason="`make test-metrics` brings promtool")
def test_promtool_accepts_the_metrics(metered):
    def check(text):
        command = ["promtool", "check", "metrics"]
        return subprocess.run(command, input=text, text=True, capture_output=True)

    _, port = metered({"hosts": 2, "name": ODD_NAME, "custom.metric": ODD_NAME})
    texts = [ask(port, "/metrics")[1]]
    scrape_until(port, lambda s: by_worker(s, "lag_seconds") and s["step"])
    texts.append(ask(port, "/metrics")[1])
    for result in map(check, texts):
        assert result.returncode == 0, result.stdout + result.stderr
    assert check(texts[1].replace('\\"', '"')).returncode != 0


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.plain_only
def test_lag_singles_out_a_straggler(lab, finish, hosts):
    """The straggler's step time grows without bound. The others' excludes waiting for it."""
    fault = "hang:20:begin"
    job = lab.probe({"hosts": hosts, "workers.count": 4 // hosts, "custom.faults": fault})
    straggler = lab.victim(fault).strip()

    def has_one_straggler(seen):
        times = by_worker(seen, "step_seconds")
        return len(times) == 4 and times.pop(straggler) > 10 * max(times.values())

    seen = scrape_until(port_of(job), has_one_straggler)
    times = by_worker(seen, "step_seconds")
    expected_lags = {name: time - min(times.values()) for name, time in times.items()}
    assert by_worker(seen, "lag_seconds") == pytest.approx(expected_lags, abs=1e-5)

    def table_ranks_straggler_last():
        table = reknit("status", job.directory).stdout
        lags = dict(re.findall(r"^worker +\d+ +(\S+) +2 +[\d.]+ +([\d.]+)$", table, re.M))
        return len(lags) == 4 and float(lags.pop(straggler)) > max(map(float, lags.values()))

    wait_until(table_ranks_straggler_last, "the lag in the status table")
    job.signal(SIGCONT, straggler)
    finish(job)


@pytest.mark.plain_only
def test_a_job_without_enough_workers_is_alive_and_not_ready(metered):
    job, port = metered({"workers.min": 2, "workers.restart": False})
    wait_until(lambda: ask(port, "/readyz") == (200, "training\n"), "readiness")
    job.signal(SIGKILL, "worker-0-0")
    wait_until(lambda: ask(port, "/readyz") == (503, "paused\n"), "the pause")
    assert ask(port, "/healthz") == (200, "ok\n")
    wait_until(lambda: "paused: " in reknit("status", job.directory).stdout, "the table")


@pytest.mark.plain_only
def test_each_job_has_a_port_and_keeps_it(lab, metered):
    (job, port), (_, other_port) = metered({}), metered({})
    assert port != other_port
    job.wait_for("commit")
    job.signal(SIGKILL, "membership")
    wait_until(lambda: job.stdout.count(f":{port}/") == 2, "the same URL again")
    assert ask(port, "/healthz")[0] == 200

    line = lab.probe({"http.port": port}).wait(2).stderr
    assert "http.port" in line and f"{port}: Address already in use" in line


@pytest.mark.plain_only
def test_a_port_that_is_taken_meanwhile_does_not_end_the_job(lab, metered):
    job, port = metered({})
    job.stop()
    with socket.create_server(("127.0.0.1", port)):
        again = lab.resume(job, {"http.port": port})
        again.wait_for("commit")
        wait_until(lambda: "without HTTP for now" in again.stdout, "the notice")
    wait_until(lambda: f":{port}/" in again.stdout, "the port to be taken back")
    assert ask(port, "/healthz")[0] == 200


@pytest.mark.plain_only
def test_it_can_be_turned_off(lab):
    job = lab.running_probe({"http.enabled": False})
    assert wait_until(lambda: job.status()["job"], "the status")["url"] is None
    assert "http:" not in job.stdout


def test_it_is_read_only_and_answers_no_foreign_name(metered):
    _, port = metered({})
    assert {ask(port, "/status", method)[0] for method in ("POST", "PUT", "DELETE")} == {405}
    assert {ask(port, path)[0] for path in ("/secret", "/../secret", "/status/")} == {404}
    assert ask(port, "/", "HEAD") == (200, "")
    for name in ("localhost", "LOCALHOST:9000", "[::1]:80", "127.0.0.1"):
        assert ask(port, "/status", Host=name)[0] == 200
    for name in ("example.org", f"localhost.example.org:{port}", "127.0.0.1.example.org"):
        assert {ask(port, path, Host=name)[0] for path in ("/", "/status", "/metrics")} == {403}


def ask_as_nobody(port, path):
    """A socket belongs to whoever made it."""
    program = (
        "import http.client as h, encodings.idna, os; os.setuid(65534);"
        f"c = h.HTTPConnection('127.0.0.1', {port}); c.request('GET', '{path}');"
        "print(c.getresponse().status)"
    )
    return int(subprocess.check_output([sys.executable, "-S", "-c", program]))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
@pytest.mark.parametrize(("other_users", "code"), [(False, 403), (True, 200)])
@pytest.mark.plain_only
def test_other_users_get_only_the_probes_unless_allowed(metered, other_users, code):
    _, port = metered({"http.other_users": other_users})
    assert [ask_as_nobody(port, path) for path in ("/healthz", "/status")] == [200, code]


def test_idle_and_bad_connections_stop_neither_probes_nor_the_job(lab, finish):
    job = lab.running_probe()
    port = port_of(job)
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", port), DEADLINE_S
        idle = [stack.enter_context(socket.create_connection(*address)) for _ in range(200)]
        idle[-1].sendall(b"GET / HTTP/1.1\r\nHost: local")
        idle[-2].sendall(b"\0\xff" * 50 + b"\r\n\r\n")
        for asker in idle[-20:-2]:
            asker.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert ask(port, "/healthz")[0] == 200
        assert idle[0].recv(1) == b""
        finish(job)
    job.assert_undisturbed(workers=2)


def test_status_checks_and_watches(lab):
    assert reknit("status", lab.folder / "nowhere", "--check").returncode == 1
    job = lab.running_probe()
    assert reknit("status", job.directory, "--check").returncode == 0
    command = [REKNIT, "status", job.directory, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        try:
            assert json.loads(watch.stdout.readline())["running"]
        finally:
            lab.release()
        last = json.loads(watch.stdout.readlines()[-1])
    assert (watch.returncode, last["running"], last["step"]) == (0, False, STEPS)
    assert reknit("status", job.wait().directory, "--check").returncode == 1
    assert job.summary["digest"] in reknit("status", job.directory).stdout
