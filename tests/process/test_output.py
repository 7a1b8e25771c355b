"""What `reknit run` shows of its workers' output, and what becomes of their logs."""

import json
import os
import pty
import re
import subprocess
import sys
from signal import SIGKILL

import pytest

from harness import REKNIT, as_job_file, wait_until
from lab import PROBE, PROBE_JOB, STEPS

HEADING = "Traceback (most recent call last):"


def shell(script):
    """A launcher in which "$0" is the trainer, whose own output is thrown away."""
    return ["sh", "-c", script.replace('"$0"', '"$0" >/dev/null 2>&1')]


def lines_with(job, part):
    return [line for line in job.stdout.splitlines() if part in line]


GREETER = shell('echo "hello from $RANK"; "$0"; printf "bye from $RANK"')


@pytest.mark.parametrize(
    ("echo", "expected"),
    [
        ("one", ["bye from 0", "hello from 0"]),
        ("all", [f"worker-0-{n} | {word} from {n}" for n in (0, 1) for word in ("bye", "hello")]),
        ("none", []),
    ],
)
@pytest.mark.plain_only
def test_whose_output_is_shown(lab, echo, expected):
    job = lab.probe({"log.echo": echo}, launcher=GREETER).wait()
    assert sorted(lines_with(job, " from ")) == expected
    assert job.log("worker-0-1") == "hello from 1\nbye from 1"


@pytest.mark.plain_only
def test_the_worker_that_has_run_longest_takes_over(lab):
    job = lab.running_probe(launcher=GREETER)
    wait_until(lambda: "hello" in job.stdout, "the greeting")
    job.signal(SIGKILL, "worker-0-0")
    job.wait_for("recovered")
    job.wait_for_workers(2)
    lab.release()
    assert lines_with(job.wait(), "bye") == ["bye from 1"]
    assert lines_with(job, "hello from 0") == ["hello from 0"]


@pytest.mark.plain_only
def test_bars_and_binary_become_plain_lines(lab):
    script = r'printf "10%%\r50%%\r100%%\r\n\033[2J\033[31mred\033[0m\n\0\377\a\n"; exec "$0"'
    assert "\n100%\nred\n???\n" in "\n" + lab.probe(launcher=shell(script)).wait().stdout


def start_by_hand(lab, settings, launcher, output):
    file = lab.folder / "job.yaml"
    file.write_text(as_job_file(PROBE_JOB | {"custom.folder": lab.folder} | settings))
    command = [REKNIT, "run", file, "--dir", lab.folder / "run", "--", *launcher, PROBE]
    run = subprocess.Popen(command, stdout=output, env=os.environ | {"TERM": "xterm"})
    lab.callback(run.wait)
    lab.callback(run.kill)
    os.close(output)
    return run


def read_to_end(descriptor):
    pieces = []
    try:
        while piece := os.read(descriptor, 1 << 16):
            pieces.append(piece)
    except OSError:  # how a terminal says that its last writer has gone
        pass
    os.close(descriptor)
    return b"".join(pieces).decode()


@pytest.mark.parametrize("open_ends", [os.pipe, pty.openpty])
def test_a_flood_that_nobody_reads_stalls_nothing_and_its_end_is_shown(lab, open_ends):
    """The first life of a worker floods and dies, and the job needs its replacement."""
    flood = f'mkdir {lab.folder}/flooded && {{ seq 1500000; kill -9 $$; }}; "$0"; echo last words'
    reader, writer = open_ends()
    slow_end = f"; test $RANK = 1 || until test -e {lab.folder}/read; do sleep 0.01; done"
    settings = {"workers.min": 2, "log.max_size": "64KiB", "log.echo": "all"}
    run = start_by_hand(lab, settings, shell(f"{flood}{slow_end}"), writer)
    wait_until((lab.folder / "run" / "summary.json").exists, "the job to finish")
    (lab.folder / "read").touch()
    shown = read_to_end(reader)
    assert run.wait() == 0
    assert "| 1500000" in shown and shown.count("last words") == 2 and "left out here" in shown
    assert sum(log.stat().st_size for log in lab.folder.glob("run/logs/*")) < 8 * 65536


def test_no_line_is_lost_to_a_rotation(lab):
    log = f"{lab.folder}/job*/run/logs/$REKNIT_RUN_WORKER.log"
    script = f'seq 1500; while test $(cat {log} | wc -c) -gt 4096; do sleep 0.01; done; "$0"'
    job = lab.probe({"log.max_size": "4KiB"}, launcher=shell(f"{script}; seq 1501 1600")).wait()
    numbers = [str(number) for number in range(1, 1601)]
    assert [line for line in job.stdout.splitlines() if line.isdigit()] == numbers
    older = (job.directory / "logs" / "worker-0-1.log.1").read_text()
    assert len(older) >= 4096 and (older + job.log("worker-0-1")).split() == numbers


def test_a_terminal_shows_an_unfinished_line_above_the_bar_and_ends_clean(lab):
    reader, writer = pty.openpty()
    lab.brake()
    run = start_by_hand(lab, {}, shell(r'printf "\rloading 50%%"; "$0"; echo "\rdone"'), writer)
    shown = ""
    while not re.search(r"loading 50%\S*\r\n\S*\[[#-]{16}\] step \d+/200", shown):
        shown += os.read(reader, 4096).decode()
    lab.release()
    shown += read_to_end(reader)
    assert run.wait() == 0
    rows = [""]
    for piece in re.split(r"(\r\n|\r\x1b\[K|\x1b\[A)", re.sub(r"\x1b\[\?7[lh]", "", shown)):
        if piece == "\x1b[A":
            assert not rows.pop()
        elif piece == "\r\n":
            rows.append("")
        else:
            rows[-1] = "" if piece == "\r\x1b[K" else rows[-1] + piece
    assert rows[-3] == "done" and rows[-2].startswith("Finished") and not rows[-1]
    assert not [row for row in rows if "loading" in row or "/200" in row]


def test_json_lines(lab):
    job = lab.running_probe({"log.format": "json"}, launcher=shell(r'echo "a \"b\""; exec "$0"'))
    wait_until(lambda: '"steps_per_second"' in job.stdout, "progress")
    lab.release()
    lines = [json.loads(line) for line in job.wait().stdout.splitlines()]
    assert {"source": "worker-0-0", "message": 'a "b"'} in [
        {"source": line["source"], "message": line["message"]} for line in lines
    ]
    assert lines[-1]["summary"] == job.summary and job.summary["steps"] == STEPS
    logged = [json.loads(line) for line in job.log("membership").splitlines()]
    assert {line["source"] for line in logged} == {"membership"}
    failure = lab.start({"log.format": "json"}, ["false"]).wait(1).stderr
    assert "status 1" in json.loads(failure)["message"]


# ---- Tracebacks

CHAINED = """
import os, sys
def load(): return {}[os.getpid()]
def report(*exception):
    sys.__excepthook__(*exception)
    print(f"reknit: {os.environ['REKNIT_RUN_WORKER']} failed in share 0 of step 1: bad")
    print("\\r 80%")
sys.excepthook = report
try:
    load()
except KeyError as cause:
    raise ValueError(f"first line from {os.getpid()}\\nsecond line") from cause
"""


def crasher(lab, program):
    """A launcher whose workers run the program in place of the trainer while `broken` exists."""
    (lab.folder / "program.py").write_text(program)
    python = f"{sys.executable} -S {lab.folder}/program.py"
    return shell(f'test -e {lab.folder}/broken || exec "$0"; exec {python}')


@pytest.mark.parametrize(
    ("echo", "victims"),
    [("one", [0, 1]), ("one", [1]), ("all", [0, 1]), ("none", [0])],
)
@pytest.mark.plain_only
def test_a_traceback_is_shown_whole_and_once(lab, echo, victims):
    job = lab.running_probe({"log.echo": echo, "workers.count": 3}, launcher=crasher(lab, CHAINED))
    (lab.folder / "broken").touch()
    names = [f"worker-0-{victim}" for victim in victims]
    job.signal(SIGKILL, *names)
    wait_until(lambda: all(job.log(name).count("reknit: ") >= 2 for name in names), "crashes")
    (lab.folder / "broken").unlink()
    lab.release()
    job.wait()
    assert job.stdout.count(HEADING) == 2 and "step 1: bad (restarting it)" in job.stdout
    for part in ("in load", "KeyError", "direct cause", "ValueError: first line", "\nsecond line"):
        assert job.stdout.replace(" | ", "\n").count(part) == 1, part


def test_a_traceback_before_the_first_step_is_bounded(lab):
    (lab.folder / "broken").touch()
    program = "raise ValueError('line\\n' * 20000 + 'the end')"
    job = lab.probe({"log.echo": "none", "workers.count": 1}, launcher=crasher(lab, program))
    shown = job.wait(1).stdout
    assert shown.count(HEADING) == 1 and "\nthe end\n" in shown and len(shown) < 40000


@pytest.mark.plain_only
def test_a_caught_traceback_is_ordinary_output(lab):
    program = "import traceback\nfor _ in 'ab':\n try: 1 / 0\n except: traceback.print_exc()"
    launcher = shell(f'{sys.executable} -S -c "{program}"; echo goes on; exec "$0"')
    shown = lab.probe(launcher=launcher).wait().stdout
    assert shown.count("ZeroDivisionError") == 2 and shown.count("goes on") == 1
