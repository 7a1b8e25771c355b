"""The cache of drills' references stays within its bounds."""

import json
import os

from harness import reknit


def test_what_has_gone_unused_for_longest_is_pruned(tmp_path):
    cache = tmp_path / "cache" / "reknit" / "references"
    old = [cache / name for name in ["draft-abcdef", *(f"{n:016x}" for n in range(70))]]
    for age, entry in enumerate(reversed([cache / "notes", *old])):
        entry.mkdir(parents=True)
        with open(entry / "history.jsonl", "w") as file:
            file.truncate(300 << 20 if age < 2 else 0)
        os.utime(entry, (0, 1000 - age))
    faults = [{"at": {"step": 3}, "do": "kill", "target": "worker"}]
    (tmp_path / "drill.yaml").write_text(json.dumps({"job": {"steps": 8}, "faults": faults}))
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    result = reknit("drill", "drill.yaml", cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [entry for entry in old if entry.exists()] == [*old[-64:-2], old[-1]]
    assert len(list(cache.glob("*/summary.json"))) == 1 and (cache / "notes").exists()
