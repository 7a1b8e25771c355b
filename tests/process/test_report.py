"""reknit report: its files are parsed as a browser and a CI server would parse them."""

import json
import os
import re
import signal
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from harness import DEADLINE_S, REKNIT, reknit

START = 1_800_000_000
HOSTILE = "</script><!--<script>]]>&amp;\"'<img src=x onerror=alert(1)>{{script}}\u2028\t\n"


class History:
    """Writes the lines of a made-up job. Each takes the given time, and a step 1 s by default."""

    def __init__(self, workers=("worker-0-0", "worker-0-1")):
        self.time = self.step = self.generation = 0
        self.tag, self.lines = 1, []
        self.add("history", 0, format=1)
        self.swap(0)
        self.plan(1, workers)

    def add(self, event, seconds, **fields):
        self.time += seconds
        self.lines.append(json.dumps({"event": event, "time": START + self.time, **fields}) + "\n")

    def swap(self, seconds, reason="a reason", jump=1):
        self.generation += jump
        self.add("swap", seconds, generation=self.generation, reason=reason)

    def plan(self, seconds, workers, hosts=("host-0",), joiners=(), benched=()):
        lists = {"workers": workers, "hosts": hosts, "joiners": joiners, "benched": benched}
        self.add("plan", seconds, generation=self.generation, **lists)

    def train(self, losses, seconds=1, name="loss"):
        for loss in losses:
            self.step += 1
            stamp = {"step": self.step, "generation": self.generation, "tag": self.tag}
            self.add("commit", seconds, **stamp, metrics={name: loss})
        return self

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "history.jsonl").write_text("".join(self.lines))
        return folder


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.data = [], None
        self.text = (folder / "report.html").read_text(encoding="utf-8")
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.tags and self.tags[-1][1].get("id") == "data" and self.data is None:
            assert "<" not in text
            self.data = json.loads(text)

    def lane(self, name):
        lanes = self.data["lanes"]
        changes = {lane["name"]: lane["changes"] for lane in lanes["processes"]}
        changes["job"] = lanes["job"]
        return [(time, lanes["states"][state]) for time, state in changes[name]]


def draw(folder):
    done = subprocess.run([REKNIT, "report", folder], capture_output=True, timeout=DEADLINE_S)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout == os.fsencode(folder / "report.html") + b"\n"
    return Page(folder)


def save_verdict(folder, **fields):
    verdict = {"format": 1, "name": "a drill", "passed": True, "checks": [], "faults": []}
    (folder / "report.json").write_text(json.dumps(verdict | fields))
    return folder


def test_a_real_job_is_drawn_while_it_runs_and_afterwards(lab, finish):
    job = lab.running_probe()
    job.signal(signal.SIGKILL, "worker-0-1")
    transferred = job.wait_for("transferred")
    job.wait_for("commit")
    assert draw(job.directory).data["run"]["end"] is None
    finish(job)

    (plan,) = job.events("plan", generation=transferred["generation"])
    assert (plan["joiners"], plan["after_step"]) == (["worker-0-1"], transferred["after_step"])
    page = draw(job.directory)
    states = [state for _, state in page.lane("worker-0-1")]
    assert states == ["member", "gone", "joining", "member", "absent"]
    assert [state for _, state in page.lane("worker-0-0")] == ["member", "absent"]
    transfer_ms = sum(fault["recovery"]["transfer_ms"] for fault in page.data["faults"]["shown"])
    assert transfer_ms == pytest.approx(1000 * (transferred["time"] - plan["time"]), abs=0.002)
    assert page.data["run"]["step"] == job.summary["steps"]
    assert not (job.directory / "junit.xml").exists()


def test_lanes_follow_a_partition_a_return_and_a_departure(tmp_path):
    workers, hosts = ["worker-0-0", "worker-10-0", "worker-2-0"], ["host-0", "host-10", "host-2"]
    history = History(workers)
    history.swap(1)
    history.plan(1, workers[:2], hosts[:2], benched=["host-2"])
    history.swap(1)
    history.add("left", 1, name="worker-10-0")
    history.add("pause", 1)
    history.plan(1, workers[::2], hosts, joiners=["worker-2-0"])
    history.add("transferred", 1, generation=history.generation)
    page = draw(history.train([1]).save(tmp_path))

    names = [lane["name"] for lane in page.data["lanes"]["processes"]]
    assert names[2:] == ["host-0", "worker-0-0", "host-2", "worker-2-0", "host-10", "worker-10-0"]
    assert page.lane("host-2") == [(3, "benched"), (7, "member")]
    assert page.lane("worker-2-0") == [(1, "member"), (3, "benched"), (7, "joining"), (8, "member")]
    assert page.lane("worker-10-0") == [(1, "member"), (5, "left")]
    assert page.lane("job")[-3:] == [(4, "swapping"), (6, "paused"), (7, "member")]


@pytest.mark.parametrize("jump", [1, 100])
def test_a_new_tag_is_a_new_membership(tmp_path, jump):
    history = History().train([1])
    history.tag = 2
    history.swap(3, jump=jump)
    history.plan(1, ["worker-0-0"])
    page = draw(history.train([1, 1]).save(tmp_path))
    assert page.lane("membership") == [(0, "member"), (2, "gone"), (5, "member")]
    meanwhile = [(2, "unknown")] if jump > 1 else []
    assert page.lane("worker-0-1") == [(1, "member"), *meanwhile, (6, "gone")]
    (interruption,) = page.data["faults"]["shown"]
    assert interruption["reason"] == ("a reason" if jump == 1 else "membership was replaced")


def test_goodput_counts_lost_steps_and_not_a_night_off(tmp_path):
    history = History().train([9] * 5)
    assert draw(history.save(tmp_path)).data["pace"] == {
        "thinned_commits": 0,
        "usual_step_ms": 1000,
        "goodput": 1,
    }

    history.swap(1, "everything died")
    history.step = 3
    history.add("resume", 0, step=3, steps_lost=2)
    history.plan(1, ["worker-0-0"])
    history.train([1] * 4).add("stopped", 1)
    history.swap(50_000, jump=99)
    history.plan(1, ["worker-0-0"])
    data = draw(history.train([1] * 3).save(tmp_path)).data
    assert data["pace"]["goodput"] == pytest.approx(8 / 12)
    (interruption,) = data["faults"]["shown"]
    assert interruption["reason"] == "everything died"
    assert interruption["recovery"]["redo_ms"] == 3000
    assert data["metric"]["run"] == [[step, 9 if step <= 3 else 1] for step in range(1, 11)]


def test_a_long_run_keeps_its_extremes_and_its_first_difference(tmp_path):
    losses = [1.0] * 30_001
    History().train(losses).save(tmp_path / "reference")
    losses[10_006], losses[12_344], losses[20_000], losses[20_001] = 1 + 2**-52, 50, -7, None
    stalled = History().train(losses[:776]).train(losses[776:777], seconds=60)
    stalled.train(losses[777:]).save(tmp_path / "run")
    data = draw(save_verdict(tmp_path)).data
    assert [777, 776] in data["progress"] and [837, 777] in data["progress"]
    metric = data["metric"]
    assert (metric["first_difference"], metric["not_finite"]) == (10_007, 1)
    assert all(
        point in metric["run"] for point in ([1, 1], [12_345, 50], [20_001, -7], [30_001, 1])
    )
    assert len(metric["run"]) <= 6002


def test_a_page_is_bounded_and_keeps_the_worst(tmp_path):
    history = History().train([1])
    for i in range(5000):
        history.swap(900 if i == 4321 else 1)
        history.add("lost", 0, name=f"worker-{i % 400}-0" if i % 2 else "host-0")
        history.plan(1, [])
        history.train([1])
    page = draw(history.save(tmp_path))
    faults, lanes, swaps = (page.data[key] for key in ("faults", "lanes", "swaps"))
    assert (faults["count"], len(faults["shown"])) == (5000, 2000)
    assert max(fault["recovery"]["detect_ms"] for fault in faults["shown"]) == 900_000
    assert (swaps["count"], swaps["shown"][-1]["generation"]) == (5001, 5001)
    assert len(swaps["shown"]) <= 4000
    assert len(page.lane("host-0")) < 48_000 / len(lanes["processes"]) + 3
    assert page.lane("host-0")[-2][1] == "gone" and page.lane("host-0")[-1][1] == "member"
    assert len(page.text) < 1_000_000


def test_of_too_many_processes_the_troubled_ones_are_shown(tmp_path):
    history = History([f"worker-0-{i}" for i in range(1000)])
    history.add("lost", 1, name="worker-0-999")
    page = draw(history.save(tmp_path))
    assert (page.data["lanes"]["count"], len(page.data["lanes"]["processes"])) == (1003, 302)
    assert page.lane("worker-0-999") == [(1, "member"), (2, "gone")]


def test_junit_has_a_case_for_each_check(tmp_path):
    checks = [{"name": s[0], "status": s, "detail": s} for s in ("passed", "failed", "skipped")]
    page = draw(save_verdict(tmp_path, checks=checks, replay="reknit drill d.yaml", seconds=1.5))
    assert page.data["verdict"]["checks"] == checks
    (suite,) = ElementTree.parse(tmp_path / "junit.xml").getroot()
    counts = {"tests": "3", "failures": "1", "errors": "0", "skipped": "1"}
    assert suite.attrib == {"name": "a drill", "time": "1.500", **counts}
    cases = [(case.get("name"), *(child.tag for child in case)) for case in suite]
    assert cases == [("p", "system-out"), ("f", "failure"), ("s", "skipped")]
    assert suite.find("*/failure").text == "failed\nTo replay it: reknit drill d.yaml"


def test_names_stay_text(tmp_path):
    name, shown = HOSTILE + "\0\x1b", HOSTILE + "\ufffd\ufffd"
    plain = draw(History().save(tmp_path / "plain"))
    check = {"name": name, "status": "failed", "detail": name}
    fault = {"time": START + 1, "do": name, "target": name}
    save_verdict(tmp_path, name=name, replay=name, checks=[check], faults=[fault])
    History([HOSTILE + "\x1b\x1b"]).train([1], name=HOSTILE).save(tmp_path / "run")
    page = draw(tmp_path)

    assert page.tags == plain.tags
    assert page.data["verdict"]["name"] == page.data["verdict"]["checks"][0]["detail"] == shown
    assert page.data["faults"]["shown"] == [{"time": 1, "do": shown, "target": shown}]
    assert page.data["metric"]["name"] == HOSTILE
    assert page.lane(shown) == [(1, "member")]
    (case,) = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert case.attrib == {"classname": shown, "name": shown}
    assert (case[0].get("message"), case[0].text) == (shown, f"{shown}\nTo replay it: {shown}")


def test_bytes_that_are_not_utf8_cost_no_commit(tmp_path):
    folder = History().train([3], name="caf?").save(tmp_path / os.fsdecode(b"<r\xff>"))
    file = folder / "history.jsonl"
    file.write_bytes(file.read_bytes().replace(b"caf?", b"caf\xe9"))
    data = draw(folder).data
    assert (data["run"]["name"], data["run"]["damaged_lines"]) == ("<r\ufffd>", 0)
    assert (data["metric"]["name"], data["metric"]["run"]) == ("caf\ufffd", [[1, 3]])


def test_the_page_fetches_nothing_and_never_parses_text_as_markup(tmp_path):
    page = draw(History().save(tmp_path))
    assert not [tag for tag, attributes in page.tags if {"src", "href"} & attributes.keys()]
    assert "default-src 'none'" in page.text
    assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", page.text)


def test_a_drill_under_way_is_drawn_beside_its_reference(tmp_path):
    History().train([3, 2, 1]).save(tmp_path / "reference")
    History().train([3]).save(tmp_path / "run")
    data = draw(tmp_path).data
    assert data["verdict"] is None
    assert (len(data["metric"]["reference"]), data["metric"]["first_difference"]) == (3, 0)


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("other", "", "holds neither a run's history.jsonl nor a drill"),
        ("history.jsonl", '{"event":"history","time":1,"format":2}\n', "is of format 2"),
        ("report.json", '{"format": 2}', "is of format 2"),
        ("report.json", '{"format": 1}', "is not a report that reknit wrote"),
        ("report.json", '{"format', "cannot read"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, file, text, complaint):
    (tmp_path / file).write_text(text)
    done = reknit("report", tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert complaint in done.stderr
    assert os.listdir(tmp_path) == [file]
