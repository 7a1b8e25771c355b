"""`make install` and `pip install .`. The other ways to use pip are in tests/install."""

import json
import os
import re
import shutil
import sys

import pytest

from harness import BUILD, ROOT, reknit
from installing import (
    PROGRAMS,
    RELEASE,
    assert_package_works,
    assert_runs_a_job,
    attempt,
    copy_checkout,
    files_in,
    libraries_of,
    new_environment,
    pip,
    run,
)

pytestmark = pytest.mark.plain_only

MODULES = {f"lib/{path.name}" for path in BUILD.glob("lib/libreknit-*.so")}
# The build's own name for its folder is the one in its lists of dependencies.
MAKE = [
    "make",
    "-C",
    ROOT,
    f"BUILD={os.path.relpath(BUILD, ROOT)}",
    *([] if MODULES else ["NVCC="]),
]
COMMANDS = re.findall(r"^  ([a-z]+) ", reknit("--help").stdout, re.MULTILINE)


def public_names():
    header = (ROOT / "services/worker/reknit.h").read_text()
    return set(re.findall(r"\b(reknit_\w+)\(", re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)))


def last_block(language):
    manual = (ROOT / "docs/install.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)[-1]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run(*MAKE, "install", f"PREFIX={folder}")
    return folder


def test_a_staged_tree_is_whole_and_runs_and_can_be_removed(tmp_path):
    stage = tmp_path / "a stage"
    places = [f"DESTDIR={stage}", "PREFIX=/opt/re knit"]
    tree = stage / "opt/re knit"
    (tree / "lib").mkdir(parents=True)
    (tree / "lib/libother.so").touch()
    for _ in "first", "over it":
        run(*MAKE, "install", *places)

    assert files_in(tree) == MODULES | {
        *(f"bin/{name}" for name in PROGRAMS),
        *(f"lib/libreknit.so{ending}" for ending in ("", ".0", f".{RELEASE}")),
        *("include/reknit.h", "include/reknit_policy.h"),
        *("lib/pkgconfig/reknit.pc", "lib/libother.so"),
    }
    described = ["pkg-config", "--with-path", tree / "lib/pkgconfig", "reknit"]
    assert run(*described, "--cflags").strip() == r"-I/opt/re\ knit/include"
    assert run(*described, "--modversion").strip() == RELEASE
    assert_runs_a_job(tree, tmp_path)

    run(*MAKE, "uninstall", *places)
    assert files_in(stage) == {"opt/re knit/lib/libother.so"}


@pytest.mark.parametrize("target", ["install", "uninstall"])
def test_a_relative_prefix_is_refused(target, tmp_path):
    done = attempt(*MAKE, target, f"DESTDIR={tmp_path}/", "PREFIX=~/local")
    assert done.returncode != 0 and "PREFIX must be an absolute path" in done.stderr
    assert not files_in(tmp_path)


def test_the_library_exports_the_public_names_and_no_others(prefix):
    symbols = run(
        "nm", "--dynamic", "--defined-only", "--format=posix", prefix / "lib/libreknit.so"
    )
    assert "reknit_open" in public_names()
    assert {line.split()[0] for line in symbols.splitlines()} == public_names()


def test_every_program_and_command_has_help_and_a_version(prefix):
    assert {"run", "status", "drill", "bench"} <= set(COMMANDS)
    for program, *words in [[name] for name in PROGRAMS] + [["reknit", c] for c in COMMANDS]:
        command = [prefix / "bin" / program, *words]
        assert run(*command, "--help").startswith(f"Usage: {' '.join([program, *words])} ")
        assert run(*command, "--version").split()[1:] == [RELEASE]


def test_the_manuals_trainer_builds_with_pkg_config_and_survives_its_drill(prefix, tmp_path):
    source = last_block("c")
    assert source == (ROOT / "examples/line.c").read_text() and source.count("\n") <= 40
    (tmp_path / "line.c").write_text(source)
    run(
        *("sh", "-ec", last_block("sh")),
        cwd=tmp_path,
        PATH=f"{prefix}/bin:{os.environ['PATH']}",
        PKG_CONFIG_PATH=prefix / "lib/pkgconfig",
        XDG_CACHE_HOME=tmp_path,
    )
    assert libraries_of(tmp_path / "line")["libreknit.so.0"].parent == prefix / "lib"
    assert json.loads((tmp_path / "drilled/report.json").read_text())["passed"]


def test_a_program_linked_against_the_first_release_still_runs(lab, tmp_path):
    """That library had the soname libreknit.so."""
    (tmp_path / "old.c").write_text("".join(f"void {n}(void) {{}}\n" for n in public_names()))
    run("cc", "-shared", "-Wl,-soname,libreknit.so", "old.c", "-o", "old.so", cwd=tmp_path)
    sources = [f"-I{ROOT}/services/worker", ROOT / "examples/line.c"]
    run("cc", *sources, "old.so", f"-Wl,-rpath,{BUILD}/lib", "-o", "line", cwd=tmp_path)
    job = lab.start({"steps": 200}, [tmp_path / "line"]).wait()
    assert job.summary["slope"] == pytest.approx(3, abs=0.01)


def test_pip_installs_the_checkout_and_leaves_it_alone(tmp_path):
    checkout, environment = copy_checkout(tmp_path), new_environment(tmp_path)
    sources = files_in(checkout)
    run(*pip(environment, "install", "."), cwd=checkout, NVCC="", CFLAGS="-O0")
    assert files_in(checkout) == sources
    shutil.rmtree(checkout)
    assert_package_works(environment, tmp_path)

    run(*pip(environment, "uninstall", "--yes", "reknit"))
    assert not list(environment.rglob("*reknit*"))


def test_a_missing_system_library_is_named_with_its_cure(prefix, tmp_path):
    tree = shutil.copytree(prefix, tmp_path / "tree")
    shutil.copytree(BUILD / "python/reknit", tree / "python/reknit")
    reducer = tree / "bin/reknit-reducer"
    reducer.write_bytes(reducer.read_bytes().replace(b"libzmq.so.5", b"libnot.so.5"))

    done = attempt(sys.executable, "-c", "import reknit", PYTHONPATH=tree / "python")
    assert done.returncode != 0
    assert re.search(r"lacks libnot\.so\.5.*apt-get install libzmq5", done.stderr.splitlines()[-1])
