"""Two network namespaces, and a link of a limited rate between them.

They have no names. Only this process's descriptors hold them, so they go however it ends.
"""

import concurrent.futures
import contextlib
import ctypes
import os
from dataclasses import dataclass

from frame.running import run

CLONE_NEWNET = 0x40000000


def system_call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def in_a_thread(function):
    """A namespace belongs to a thread, so the caller's stays as it is."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@dataclass(frozen=True)
class Namespace:
    path: str
    interface: str
    address: str

    def prefix(self):
        return ["nsenter", f"--net={self.path}"]

    def enter(self):
        with open(self.path) as file:
            system_call("setns", file.fileno(), CLONE_NEWNET)

    def call(self, function):
        def inside():
            self.enter()
            return function()

        return in_a_thread(inside)

    def run(self, command):
        run([*self.prefix(), *command.split()])


def open_new():
    system_call("unshare", CLONE_NEWNET)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextlib.contextmanager
def linked_pair(bits_per_s):
    """Raises PermissionError if this user may not make namespaces."""
    with contextlib.ExitStack() as stack:
        pair = []
        for number in 1, 2:
            descriptor = in_a_thread(open_new)
            stack.callback(os.close, descriptor)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
            pair.append(Namespace(path, f"veth{number}", f"10.0.0.{number}"))
        near, far = pair
        near.run(f"ip link add {near.interface} type veth peer {far.interface} netns {far.path}")
        for end in pair:
            end.run("ip link set lo up")
            end.run(f"ip address add {end.address}/24 dev {end.interface}")
            end.run(f"ip link set {end.interface} up")
            limit = f"tbf rate {bits_per_s}bit burst 128kb latency 50ms"
            end.run(f"tc qdisc add dev {end.interface} root {limit}")
        yield tuple(pair)
