"""What the tests of `make install` and of pip share."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT, reknit

PROGRAMS = ["reknit", *(f"reknit-{n}" for n in ("buffers", "membership", "reducer", "trainer"))]
RELEASE = reknit("--version").stdout.split()[1]
SOURCES = ["Makefile", "README.md", "pyproject.toml", ".gitignore"]
SOURCE_FOLDERS = ["common", "make", "scripts", "services"]


def attempt(*command, cwd="/", **variables):
    """Runs it as a user would, with nothing that leads to the checkout or to the running make."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "PYTHONPATH"))}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def libraries_of(program):
    """Where the dynamic loader finds each."""
    found = re.findall(r"(\S+) => (/.*) \(0x", run("ldd", program))
    return {name: Path(path).resolve() for name, path in found}


def copy_checkout(folder):
    """With a build/ that would fail any build that read it."""
    checkout = folder / "a checkout"
    for name in SOURCE_FOLDERS:
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCES:
        shutil.copy(ROOT / name, checkout)
    (checkout / "build/obj").mkdir(parents=True)
    (checkout / "build/obj/stale.d").write_text("$(error build/ was read)\n")
    return checkout


def new_environment(folder):
    """Has nothing in it, not even pip."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    return folder / "venv"


def pip(environment, *arguments):
    return [sys.executable, "-m", "pip", "--python", environment / "bin/python", *arguments]


def assert_runs_a_job(prefix, folder):
    command = prefix / "bin/reknit"
    assert libraries_of(command)["libreknit.so.0"].parent == (prefix / "lib").resolve()
    (folder / "job.yaml").write_text("steps: 3\n")
    assert "Finished: steps 3" in run(command, "run", "job.yaml", cwd=folder)


def assert_package_works(environment, folder):
    python = environment / "bin/python"
    script = """if True:
        import importlib.metadata, importlib.resources, reknit._paths
        assert reknit.__version__ == importlib.metadata.version("reknit")
        assert importlib.resources.files("reknit").joinpath("py.typed").is_file()
        print(reknit.__version__, reknit._paths.COMMAND)"""
    assert run(python, "-c", script) == f"{RELEASE} {environment}/bin/reknit\n"
    assert run(python, "-m", "reknit", "--version") == f"reknit {RELEASE}\n"
    for name in PROGRAMS:
        assert (environment / "bin" / name).read_bytes().startswith(b"\x7fELF"), "a launcher"
    assert_runs_a_job(environment, folder)
