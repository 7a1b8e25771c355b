"""The page that `make bench` writes, from made-up results."""

import dataclasses

from harness import ROOT


def test_lost_rows_and_missed_targets_are_marked_and_counted(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from frame.page import page
    from frame.tables import Row, Table, at_least, at_most

    rows = [
        Row("won", {"ms": [9.0, 1.0, 2.0]}, {"Gloo": 2.0}, [at_least("twice", 2.0, 2)]),
        Row("a|b", {"ms": [1234.5]}, {"Gloo": 0.5}, [at_least("twice", 0.5, 2)]),
        Row("alone", {"MiB": 7}, targets=[at_most("small", 7, 8)]),
    ]
    suite = dict.fromkeys(["date", "commit", "hardware", "peers", "seconds", "method"], "?")
    suite["tables"] = [dataclasses.asdict(Table("Title", rows))]
    assert {
        "| twice | **missed** | 1 of 2 | 0.500 | a\\|b |",
        "| small | met | 1 of 1 | 7 | alone |",
        "| Gloo | 1 of 2 | 0.500 | 1.25 | 2.00 |",
        "| won | 2.00 |  | 2.00 | met |",
        "| a\\|b | 1,234 |  | 0.500 | **lost**, **missed** |",
        "| alone |  | 7 |  | met |",
    } <= set(page({"suite": suite}).splitlines())
