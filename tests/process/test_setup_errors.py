"""Installations and machines on which a job cannot run: each error must name its cause."""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import uuid

import pytest

from harness import BUILD, DEADLINE_S, ENDLESS

# A length prefix, and an Envelope of wire version 3.
OLD_ENVELOPE = struct.pack("=I", 11) + b"\x08\x03\x11" + bytes(8)
# Attaches, and then waits as a library of that version would.
OLD_LIBRARY = rf"""
import os, signal, socket
channel = socket.socket(socket.AF_UNIX)
while channel.connect_ex("\0" + os.environ["REKNIT_RUN_CHANNEL"]):
    os.sched_yield()
channel.sendall({OLD_ENVELOPE!r})
signal.pause()
"""

UNSUPPORTED_LOCKS = r"""
#include <errno.h>
int fcntl(int descriptor, int command, ...) { return errno = ENOSYS, -1; }
"""


def test_library_of_other_wire_version_is_rejected(lab):
    job = lab.start({"workers.count": 1}, [sys.executable, "-c", OLD_LIBRARY]).wait(2)
    assert "worker-0-0 was rejected: the trainer's libreknit has wire version 3" in job.stderr
    assert "(restarting it)" not in job.stdout


def test_library_that_lacks_a_setting_is_reported_as_older(lab):
    script = 'REKNIT_RUN_SETTINGS="workers: {later_key: 1}" exec "$0"'
    job = lab.probe(launcher=["sh", "-c", script]).wait(1)
    assert "its libreknit is older than `reknit run`" in job.stderr


@pytest.mark.parametrize("exit_status", [0, 1])
def test_rejected_joiner_is_not_restarted_whatever_its_exit_status(lab, exit_status):
    launcher = ["sh", "-c", f'"$0"; exit {exit_status}']
    job = lab.running_probe(ENDLESS | {"workers.count": 1}, launcher=launcher)
    joiner = lab.join(job, {"custom.ballast_bytes": 64}).wait(2)
    (refusal,) = job.events("refused")
    assert f"was rejected: {refusal['reason']}" in joiner.stderr


@pytest.mark.plain_only
def test_low_descriptor_limit_is_named(lab):
    settings = {"hosts": 4, "membership.lease": "2s", "membership.stall": "2s"}
    job = lab.trainer(ENDLESS | settings, wrapper=["prlimit", "--nofile=54"]).wait(1)
    assert "limit 54" in job.stderr and "ulimit -Hn" in job.stderr


@pytest.mark.plain_only
def test_file_system_without_locks_names_remedy(lab):
    library = lab.folder / "unsupported_locks.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=UNSUPPORTED_LOCKS, text=True, check=True)
    job = lab.trainer(wrapper=["env", f"LD_PRELOAD={library}"]).wait(2)
    assert "does not support locks" in job.stderr and "--dir" in job.stderr


def test_library_fails_if_reducer_has_other_wire_version():
    channel_name = f"reknit-test-{uuid.uuid4()}"
    variables = {"CHANNEL": channel_name, "SETTINGS": "steps: 1", "WORKER": "w", "ORDINAL": "0"}
    environment = os.environ | {f"REKNIT_RUN_{key}": value for key, value in variables.items()}
    with socket.socket(socket.AF_UNIX) as reducer, contextlib.ExitStack() as stack:
        reducer.bind(f"\0{channel_name}")
        reducer.listen()
        reducer.settimeout(DEADLINE_S)
        command = [BUILD / "bin" / "reknit-trainer"]
        trainer = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        stack.callback(trainer.kill)
        stack.enter_context(reducer.accept()[0]).sendall(OLD_ENVELOPE)
        assert "`reknit run` has version 3" in trainer.communicate(timeout=DEADLINE_S)[1]
