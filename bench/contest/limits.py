"""The time that the machine needs for just the traffic of an allreduce."""

import contextlib
import dataclasses
import socket

from contest.case import KIB, Contender
from frame.machine import CORES
from frame.running import BUILD, Program, run

MEMORY_COPY = BUILD / "bench" / "memory-copy"
TCP_STREAMS = BUILD / "bench" / "tcp-streams"
COPY_S, STREAM_S = 0.1, 0.25
# glibc's memcpy bypasses the caches above a threshold.
COPIES = {
    "through the caches": {"threshold": 1 << 40},
    "past the caches": {"threshold": 1 << 15},
}
BLOCKS = {f"{kib} KiB": {"block": kib * KIB} for kib in (64, 128, 1024)}


def copy_ms(case, _steps, threshold):
    moved = case.ranks * (case.shares + 1) * case.size
    tunables = f"glibc.malloc.hugetlb=1:glibc.cpu.x86_non_temporal_threshold={threshold}"
    return float(run([MEMORY_COPY, moved // 2, CORES, COPY_S], {"GLIBC_TUNABLES": tunables}))


def memory():
    return Contender(copy_ms, lambda _: COPIES)


def sent_by_a_host(case):
    return 2 * (case.hosts - 1) / case.hosts * case.size


def connect(case, host, stack):
    """The descriptors at the two ends of a connection from a host to the next."""
    if case.namespaces:
        near, far = case.namespaces[host], case.namespaces[(host + 1) % case.hosts]
        sender, listener, address = near.call(socket.socket), far.call(socket.socket), far.address
    else:
        sender, listener, address = socket.socket(), socket.socket(), "127.0.0.1"
    stack.enter_context(sender).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener:
        listener.bind((address, 0))
        listener.listen()
        sender.connect(listener.getsockname())
        return sender.fileno(), stack.enter_context(listener.accept()[0]).fileno()


def stream_ms(case, _steps, block):
    with contextlib.ExitStack() as stack:
        ends = [end for host in range(case.hosts) for end in connect(case, host, stack)]
        program = stack.enter_context(Program([TCP_STREAMS, block, STREAM_S, *ends], {}, ends))
        return sent_by_a_host(case) / float(program.finish())


def tcp():
    """Its rate depends only on the hosts."""
    return Contender(
        stream_ms, lambda _: BLOCKS, lambda c: dataclasses.replace(c, size=KIB, workers=1)
    )
