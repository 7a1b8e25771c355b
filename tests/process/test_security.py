"""What a job shows to the rest of its machine."""

import contextlib
import os
import socket
import stat
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness import wait_until

LISTENING = "0A"
LOOPBACK = "0100007F"
# ZMTP 3.0's signature and version. A peer answers with its own, and then names its mechanism.
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00"


def listeners(pid):
    """The (address, port) of each TCP socket on which the process listens."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(descriptor))
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == LISTENING and f"socket:[{row[9]}]" in held:
                address, port = row[1].split(":")
                yield address, int(port, 16)


def service_ports(job):
    """Checks that only services listen, on loopback, and once each apart from HTTP."""
    url = wait_until(lambda: job.status()["job"], "the status")["url"]
    ports, http = {}, (LOOPBACK, urlsplit(url).port)
    for name, pid in (job.processes() | {"supervisor": job.process.pid}).items():
        if name.startswith(("worker", "supervisor")):
            assert not list(listeners(pid))
        else:
            ((address, ports[name]),) = set(listeners(pid)) - {http}
            assert address.removeprefix("0000000000000000FFFF0000") == LOOPBACK
    return ports


def mechanism(port):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as peer:
        peer.sendall(GREETING)
        return peer.makefile("rb").read(32)[12:].rstrip(b"\0").decode()


@pytest.mark.parametrize("encrypted", [True, False])
def test_every_port_is_on_loopback_and_asks_who_is_there(lab, finish, encrypted):
    job = lab.running_probe({"hosts": 2, "network.encrypt_tensors": encrypted})
    assert {name: mechanism(port) for name, port in service_ports(job).items()} == {
        "membership": "CURVE",
        "buffers": "PLAIN",
        "host-0": "PLAIN",
        "host-1": "PLAIN",
    }
    finish(job)


def test_a_stray_client_does_not_disturb_the_job(lab, finish):
    job = lab.running_probe({"hosts": 2})
    no_security = (GREETING + b"NULL").ljust(64, b"\0")
    for port in service_ports(job).values():
        for words in (b"", b"GET / HTTP/1.1\r\n\r\n", no_security):
            peer = lab.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
            peer.sendall(words)
    wait_until(lambda: "refused a peer" in job.log("membership"), "the refusal to be logged")
    finish(job)
    job.assert_undisturbed(workers=4)


def test_the_secret_stays_in_its_file(lab, finish):
    head = lab.running_probe({"hosts": 2})
    guest = lab.join(head)
    head.wait_for_workers(6)
    file = head.directory / "secret"
    secret = file.read_bytes().strip()
    assert len(secret) >= 32
    for pid in head.living() + guest.living():
        for part in ("cmdline", "environ"):
            assert secret not in Path(f"/proc/{pid}/{part}").read_bytes()
    assert secret.decode() not in str(head.status())
    finish(head)
    guest.wait()
    files = (path for path in lab.folder.rglob("*") if path.is_file())
    assert [path for path in files if secret in path.read_bytes()] == [file]
    assert (lab.probe({"steps": 1}).wait().directory / "secret").read_bytes().strip() != secret


def test_the_run_directory_is_private_whatever_the_umask(lab):
    job = lab.probe({"steps": 5}, wrapper=["sh", "-c", 'umask 0; exec "$@"', "sh"]).wait()
    assert job.checkpoint_steps()
    for path in [job.directory, *job.directory.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
