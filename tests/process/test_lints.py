"""The project's own linters can fail. `make lint` shows that they can pass."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.plain_only

SCRIPTS = Path(__file__).parents[2] / "scripts"


def complaint(script, root, name, text):
    (root / name).parent.mkdir(parents=True)
    (root / name).write_text(text)
    command = [sys.executable, SCRIPTS / script]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and done.stderr.startswith(name)
    return done.stderr


@pytest.mark.parametrize(
    ("file", "header", "cause"),
    [
        ("common/io/log.c", '"services/cli/commands.h"', "not in a layer below"),
        ("common/wire/wire.c", '"common/fold/fold.h"', "not in a layer below"),
        ("common/new/new.c", '"common/base/basics.h"', "not in a layer below"),
        ("services/drill/stage.c", '"services/cli/commands.h"', "only itself"),
        ("services/reducer/round.c", '"common/io/loop.h"', "no I/O"),
        ("services/worker/tasks.c", '"services/worker/agent.h"', "no I/O"),
        ("services/membership/swap.c", "<unistd.h>", "no clock"),
    ],
)
def test_an_include_that_points_the_wrong_way(tmp_path, file, header, cause):
    assert cause in complaint("lint_layers.py", tmp_path, file, f"#include {header}\n")


@pytest.mark.parametrize(
    ("link", "cause"), [("gone.md", "there is no gone.md"), ("#comment", "no heading #comment")]
)
def test_a_link_that_leads_nowhere(tmp_path, link, cause):
    text = f"# A `page`\n\n```sh\n# comment\n```\n\n[Here](#a-page), and [there]({link}).\n"
    assert complaint("lint_links.py", tmp_path, "docs/page.md", text).endswith(f"{cause}\n")
