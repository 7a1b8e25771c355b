"""Containers as Compose and Kubernetes run them, on a network that reaches nothing else.

Each has a network namespace and an address of its own. The name `membership` is in a hosts file
that they share, and only while that container runs, as in Compose's DNS.
"""

import contextlib
import itertools
import json
import os
import shlex
import subprocess
import sys
import uuid

from harness import DEADLINE_S, Job, as_job_file, wait_until

PODMAN = shlex.split(os.environ["PODMAN"])
LIMITS = shlex.split(os.environ["PODMAN_LIMITS"])
USER = 10001
JOB_FILE = "/etc/reknit/job.yaml"
PORT, HTTP_PORT = 7400, 7401
NETWORK = {
    "network.listen": "0.0.0.0",
    "network.port": PORT,
    "network.secret_file": "/run/secrets/reknit/secret",
    "http.listen": "0.0.0.0",
    "http.port": HTTP_PORT,
}


def call(*command, check=True):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=DEADLINE_S
    )
    assert done.returncode == 0 or not check, f"{command}: {done.stderr}"
    return done


def project(folder, name, text, mode):
    """Writes one file as the kubelet does: into a new folder, to which `..data` is then swapped."""
    version = folder / f"..{uuid.uuid4().hex}"
    version.mkdir(parents=True)
    (version / name).write_text(text)
    os.chown(version / name, 0, USER)
    (version / name).chmod(mode)
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").rename(folder / "..data")
    if not (folder / name).is_symlink():
        (folder / name).symlink_to(f"..data/{name}")


class Container(Job):
    """A Job whose process is `podman run`, and whose folder is the container's volume."""

    def __init__(self, folder, arguments):
        self.folder, self.directory = folder, folder / "run"
        self.name = f"reknit-test-{uuid.uuid4().hex[:12]}"
        folder.mkdir(exist_ok=True)
        os.chown(folder, USER, USER)
        self.forget_history()
        self.mark()
        command = [*PODMAN, "run", *LIMITS, "--name", self.name, "--pull", "never"]
        command += ["--read-only", "--read-only-tmpfs=false", "--cap-drop", "ALL"]
        command += ["--security-opt", "no-new-privileges", "--volume", f"{folder}:/var/lib/reknit"]
        with open(folder / "stdout", "w") as out, open(folder / "stderr", "w") as err:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)], stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )

    def __exit__(self, *_):
        call(*PODMAN, "rm", "--force", "--time", 0, self.name, check=False)
        self.process.kill()
        self.process.wait()

    def execute(self, *command):
        return call(*PODMAN, "exec", self.name, *command).stdout

    def kill(self, signal):
        call(*PODMAN, "kill", "--signal", signal, self.name)
        return self

    def is_healthy(self):
        return call(*PODMAN, "healthcheck", "run", self.name, check=False).returncode == 0

    def status(self):
        return json.loads(self.execute("reknit", "status", "run", "--json"))

    def living(self):
        """The kernel ends a container's processes with its first."""
        return []

    def wait_for_line(self, text):
        def look():
            running = self.process.poll() is None
            assert text in self.stdout or running, f"it ended with no {text!r}: {self.stderr}"
            return text in self.stdout

        wait_until(look, text)


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.containers = folder, []
        self.prefix = f"reknit-{uuid.uuid4().hex[:8]}"
        self.numbers = itertools.count(1)
        self.switch = self.add_namespace("switch")
        call("ip", "-n", self.switch, "link", "add", "switch", "up", "type", "bridge")
        self.observer, _ = self.add_machine(next(self.numbers))
        self.name_membership(None)
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        project(folder / "secret", "secret", "what the hosts of this job share\n", 0o440)

    def add_namespace(self, name):
        namespace = f"{self.prefix}-{name}"
        call("ip", "netns", "add", namespace)
        self.callback(call, "ip", "netns", "delete", namespace)
        call("ip", "-n", namespace, "link", "set", "lo", "up")
        return namespace

    def add_machine(self, number):
        """Returns its namespace and its address."""
        namespace, address, port = self.add_namespace(number), f"10.0.0.{number}", f"port{number}"
        peer = ["peer", "name", "eth0", "netns", namespace]
        call("ip", "-n", self.switch, "link", "add", port, "type", "veth", *peer)
        call("ip", "-n", self.switch, "link", "set", port, "master", "switch", "up")
        call("ip", "-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
        call("ip", "-n", namespace, "link", "set", "eth0", "up")
        return namespace, address

    def name_membership(self, address):
        entry = f"{address} membership\n" if address else ""
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{entry}")

    def ask(self, container, path):
        """The status of an HTTP request from another machine, as the kubelet makes it."""
        script = (
            "import http.client, sys; c = http.client.HTTPConnection(sys.argv[1]);"
            "c.request('GET', sys.argv[2]); print(c.getresponse().status)"
        )
        command = [sys.executable, "-c", script, f"{container.ip}:{HTTP_PORT}", path]
        return int(call("ip", "netns", "exec", self.observer, *command).stdout)

    def configure(self, settings):
        project(self.folder / "job", "job.yaml", as_job_file(settings), 0o644)

    def start(self, *arguments, image="cpu", options=(), volume=None):
        """With no arguments it runs the image's own command."""
        number = next(self.numbers)
        namespace, address = self.add_machine(number)
        mounts = {
            "job": "/etc/reknit",
            "secret": "/run/secrets/reknit",
            "hosts": "/etc/hosts",
            "resolv.conf": "/etc/resolv.conf",
        }
        options = [*options, "--network", f"ns:/run/netns/{namespace}", "--no-hosts"]
        options += [f"--volume={self.folder / name}:{path}:ro" for name, path in mounts.items()]
        folder = self.folder / (volume or f"volume-{number}")
        container = Container(folder, [*options, f"localhost/reknit-test:{image}", *arguments])
        container.ip = address
        self.containers.append(self.enter_context(container))
        return container

    def start_membership(self, *flags):
        flags = ["--only", "membership", *flags]
        container = self.start("run", JOB_FILE, "--dir", "run", *flags, volume="membership")
        self.name_membership(container.ip)
        return container

    def join(self, service, *command, **options):
        flags = ["--only", service, "--join", f"membership:{PORT}"]
        return self.start("run", JOB_FILE, "--dir", "run", *flags, "--", *command, **options)
