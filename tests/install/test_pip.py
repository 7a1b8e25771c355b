"""Every way to install with pip but the plainest, which tests/process has. Each compiles reknit."""

import platform
import shutil
import sys
import tarfile
import zipfile

import pytest

from installing import (
    PROGRAMS,
    RELEASE,
    assert_package_works,
    assert_runs_a_job,
    attempt,
    copy_checkout,
    libraries_of,
    new_environment,
    pip,
    run,
)

QUICKLY = {"NVCC": "", "CFLAGS": "-O0"}
FIND_COMMAND = "from reknit._paths import COMMAND; print(COMMAND)"


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path)


@pytest.fixture
def environment(tmp_path):
    return new_environment(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built with every default, so with CUDA where there is nvcc."""
    folder = tmp_path_factory.mktemp("wheel")
    checkout = copy_checkout(folder)
    run(
        "env", "-u", "NVCC", sys.executable, "-m", "pip", "wheel", "--no-deps", checkout, cwd=folder
    )
    shutil.rmtree(checkout)
    (built,) = folder.glob("*.whl")
    return built


def test_a_wheel_serves_any_python_and_installs_with_no_network(wheel, environment, tmp_path):
    assert wheel.name == f"reknit-{RELEASE}-py3-none-linux_{platform.machine()}.whl"
    run(*pip(environment, "install", "--no-index", wheel))
    assert_package_works(environment, tmp_path)


def test_a_wheel_holds_the_cuda_modules(wheel):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not on PATH")
    modules = {f"reknit-{RELEASE}.data/data/lib/libreknit-{n}.so" for n in ("cuda", "trainer-cuda")}
    with zipfile.ZipFile(wheel) as archive:
        assert modules <= set(archive.namelist())


def test_a_wheel_installs_under_another_prefix(wheel, environment, tmp_path):
    prefix = tmp_path / "a prefix"
    run(*pip(environment, "install", "--prefix", prefix, wheel))
    (packages,) = prefix.glob("lib*/python*/site-packages")
    found = run(environment / "bin/python", "-c", FIND_COMMAND, PYTHONPATH=packages)
    assert found == f"{prefix}/bin/reknit\n"
    assert_runs_a_job(prefix, tmp_path)


def test_an_installation_with_target_says_what_is_wrong(wheel, environment, tmp_path):
    run(*pip(environment, "install", "--target", tmp_path / "target", wheel))
    done = attempt(environment / "bin/python", "-c", FIND_COMMAND, PYTHONPATH=tmp_path / "target")
    assert done.returncode != 0 and "without --target" in done.stderr


def test_an_sdist_installs_and_holds_no_stray_file(checkout, environment, tmp_path):
    (checkout / "secret").touch()
    builder = new_environment(tmp_path / "builder")
    run(*pip(builder, "install", "build"))
    run(builder / "bin/python", "-m", "build", "--sdist", "--outdir", tmp_path, checkout)
    shutil.rmtree(checkout)
    sdist = tmp_path / f"reknit-{RELEASE}.tar.gz"
    with tarfile.open(sdist) as archive:
        assert not {"build", "secret"} & {name.split("/")[1] for name in archive.getnames()}
    run(*pip(environment, "install", "--no-cache-dir", sdist), **QUICKLY)
    assert_package_works(environment, tmp_path)


def test_a_git_address_installs(checkout, environment, tmp_path):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]:
        run(*git, *arguments)
    run(*pip(environment, "install", f"git+{checkout.as_uri()}"), **QUICKLY)
    shutil.rmtree(checkout)
    assert_package_works(environment, tmp_path)


def test_an_editable_installation_follows_the_checkout(checkout, environment, tmp_path):
    run(*pip(environment, "install", "--editable", checkout), **QUICKLY)
    assert_package_works(environment, tmp_path)
    (checkout / "services/worker/python/reknit/added.py").write_text("print('found')\n")
    assert run(environment / "bin/python", "-m", "reknit.added") == "found\n"


def test_a_bundled_wheel_takes_only_the_runtime_from_the_system(checkout, environment, tmp_path):
    variables = [f"BUILD={tmp_path}", f"WHEEL_PYTHON={sys.executable}"]
    run("make", "wheel-bundled", *variables, cwd=checkout, **QUICKLY)
    (bundled,) = tmp_path.glob("dist/*-py3-none-manylinux_*.whl")
    run(*pip(environment, "install", "--no-index", bundled))
    assert_package_works(environment, tmp_path)

    runtime = {"libc", "libm", "libmvec", "libpthread", "libresolv", "libgcc_s", "libstdc++"}
    for name in "lib/libreknit.so.0", *(f"bin/{program}" for program in PROGRAMS):
        found = libraries_of(environment / name)
        outside = {n.split(".")[0] for n, path in found.items() if environment not in path.parents}
        assert outside < {n.split(".")[0] for n in found}, name
        assert outside <= runtime, name


def test_a_missing_library_stops_the_build_with_its_cure(checkout, environment, tmp_path):
    done = attempt(*pip(environment, "install", checkout), PKG_CONFIG_LIBDIR=tmp_path)
    (cure,) = [line for line in done.stderr.splitlines() if "apt-get install" in line]
    assert done.returncode != 0 and "libzmq3-dev" in cure
    assert "Traceback" not in done.stderr and "pkg-config search path" not in done.stderr
