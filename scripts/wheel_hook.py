"""Puts the C programs and libreknit in the wheel.

They are installed in the environment's bin/ and lib/, as `make install` lays them out. So `reknit`
is the program itself, with no launcher before it, and nothing depends on Python's version.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUNDLE = "lib/reknit"
# Unlike a runpath, an rpath also serves the libraries that a library needs.
FIND_BUNDLE = f"-Wl,--disable-new-dtags,-rpath,'$$ORIGIN/../{BUNDLE}'"
# Every system has these, and a process that loads PyTorch must use the system's.
SYSTEM_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|gcc_s|stdc\+\+))\.so")


def make(root, *arguments, **options):
    """True if it succeeds. A make that started pip has no say in this one."""
    environment = {"CFLAGS": "-O2", **os.environ, "MAKEFLAGS": "", "SANITIZE": ""}
    command = ["make", "--silent", f"--jobs={len(os.sched_getaffinity(0))}", *arguments]
    return subprocess.run(command, cwd=root, env=environment, **options).returncode == 0


def require_packages(root, scratch):
    if shutil.which("make") and make(root, "packages", f"BUILD={scratch}", capture_output=True):
        return
    names = re.search(r'^build="([^"]*)"', Path(root, "scripts/packages.sh").read_text(), re.M)[1]
    sys.exit(
        "reknit is compiled from C, and a tool or a library is missing. On Debian or Ubuntu, run: "
        f"sudo apt-get install {' '.join(names.split())}"
    )


def build(root, scratch, bundled):
    """Returns the folder that holds bin/ and lib/."""
    # A warning that is new in the user's compiler must not fail the installation.
    variables = [f"BUILD={scratch}/build", f"PREFIX={scratch}/prefix", "DESTDIR=", "WARNINGS="]
    if bundled:
        variables.append(f"LDFLAGS={os.environ.get('LDFLAGS', '')} {FIND_BUNDLE}")
    if not make(root, "install-runtime", *variables):
        sys.exit("reknit did not compile. If nvcc failed, `NVCC= pip install` leaves CUDA out.")
    return Path(scratch, "prefix")


def bundle_libraries(prefix):
    """Copies what the programs load. CUDA's libraries, which only the modules load, stay out."""
    programs = sorted(prefix.glob("bin/*"))
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    (prefix / BUNDLE).mkdir()
    for name, path in set(re.findall(r"(\S+) => (/.*) \(0x", listing)):
        if not SYSTEM_LIBRARY.search(name) and not name.startswith("libreknit"):
            shutil.copyfile(path, prefix / BUNDLE / name)


def platform_tag(bundled):
    glibc = platform.libc_ver()[1].replace(".", "_")
    return f"{f'manylinux_{glibc}' if bundled else 'linux'}_{platform.machine()}"


class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        if sys.platform != "linux":
            sys.exit("reknit runs only on Linux.")
        bundled = bool(os.environ.get("REKNIT_WHEEL_BUNDLED"))
        self.scratch = tempfile.TemporaryDirectory(prefix="reknit-wheel-")
        require_packages(self.root, self.scratch.name)
        prefix = build(self.root, self.scratch.name, bundled)
        if bundled:
            bundle_libraries(prefix)

        build_data["shared_scripts"] = {str(path): path.name for path in prefix.glob("bin/*")}
        build_data["shared_data"] = {
            str(path): str(path.relative_to(prefix)) for path in prefix.glob("lib/**/*.so*")
        }
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag(bundled)}"

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
