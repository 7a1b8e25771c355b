"""Writes stored results as Markdown."""

import math
import statistics

INTRODUCTION = """\
# Benchmarks

`make bench` measures all of this and writes this page; `make bench BENCH_FLAGS=--help` lists the
options. Unless a method says otherwise, contenders take turns for several rounds, so that a busy
moment falls on all alike; peers run in the best configuration that the benchmark finds for them;
and reknit has its defaults. A figure is the median of the samples in
[benchmarks.json](benchmarks.json). A *lead* says how many times better reknit did than a peer. A
row with a lead below 1 is marked **lost**, and one that falls short of a target **missed**. The
[last section](#every-lead) plots them all."""
PLOT = "![reknit's lead over each peer, row by row](benchmarks.svg)"


def number(value):
    """Three significant digits, or all those before the point."""
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def cell(value):
    if isinstance(value, list):
        value = statistics.median(value)
    return value.replace("|", "\\|") if isinstance(value, str) else number(value)


def paragraphs(*texts):
    return "\n\n".join(filter(None, texts))


def keys_of(dicts):
    return list(dict.fromkeys(key for keys in dicts for key in keys))


def grid(records):
    """Takes a dict for each line. The columns are all their keys, and figures align right."""
    if not records:
        return ""
    headings = keys_of(records)
    rule = [
        "---" if all(isinstance(record.get(heading, ""), str) for record in records) else "--:"
        for heading in headings
    ]
    lines = [[cell(record.get(heading, "")) for heading in headings] for record in records]
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, rule, *lines])


def verdict(row):
    marks = ["**lost**"] if any(lead < 1 for lead in row["leads"].values()) else []
    if row["targets"]:
        marks.append("met" if all(target["met"] for target in row["targets"]) else "**missed**")
    return ", ".join(marks)


def table_text(table):
    rows = table["rows"]
    headings = keys_of(row["cells"] for row in rows)
    peers = keys_of(row["leads"] for row in rows)
    records = [
        {"Case": row["case"]}
        | {heading: row["cells"].get(heading, "") for heading in headings}
        | {f"Lead over {peer}": row["leads"].get(peer, "") for peer in peers}
        | ({"Verdict": verdict(row)} if any(map(verdict, rows)) else {})
        for row in rows
    ]
    return paragraphs(f"### {table['title']}", grid(records), table["note"])


def rows_of(suites):
    return [row for suite in suites.values() for table in suite["tables"] for row in table["rows"]]


def goal_record(goal, judged):
    sign = 1 if judged[0][1]["more_is_better"] else -1
    case, worst = min(judged, key=lambda pair: sign * pair[1]["value"])
    met = sum(target["met"] for _, target in judged)
    return {
        "Target": goal,
        "Verdict": "met" if met == len(judged) else "**missed**",
        "Rows that meet it": f"{met} of {len(judged)}",
        "Worst": worst["value"],
        "In the row": case,
    }


def peer_record(peer, rows):
    leads = [row["leads"][peer] for row in rows if peer in row["leads"]]
    return {
        "Peer": peer,
        "Rows lost": f"{sum(lead < 1 for lead in leads)} of {len(leads)}",
        "Least lead": min(leads),
        "Median lead": leads,
        "Greatest lead": max(leads),
    }


def summary(suites):
    rows, goals = rows_of(suites), {}
    for row in rows:
        for target in row["targets"]:
            goals.setdefault(target["goal"], []).append((row["case"], target))
    return paragraphs(
        grid([goal_record(goal, judged) for goal, judged in goals.items()]),
        grid([peer_record(peer, rows) for peer in keys_of(row["leads"] for row in rows)]),
    )


def setting(suites):
    groups = {}
    for name, suite in suites.items():
        groups.setdefault((suite["hardware"], suite["peers"]), []).append(f"`{name}`")
    lines = [
        f"{', '.join(names) + ': ' if len(groups) > 1 else ''}{hardware}. {peers}."
        for (hardware, peers), names in groups.items()
    ]
    return paragraphs(*lines)


def suite_text(name, suite):
    title, _, method = suite["method"].partition("\n")
    origin = (
        f"`make bench BENCH_FLAGS={name}`, on {suite['date']} at commit {suite['commit']}. "
        f"It took {suite['seconds']} s."
    )
    tables = map(table_text, suite["tables"])
    return paragraphs(f"## {title.rstrip('.')}", method.strip(), *tables, origin)


def page(suites):
    sections = [suite_text(*suite) for suite in suites.items()]
    front = [INTRODUCTION, "## Hardware and peers", setting(suites), "## Summary", summary(suites)]
    return paragraphs(*front, *sections, "## Every lead", PLOT) + "\n"
