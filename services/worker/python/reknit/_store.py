"""The TCPStore through which PyTorch's own backends connect. Rank 0 hosts it."""

import contextlib
import functools
import ipaddress
import json
import socket
from collections import Counter
from datetime import timedelta

from ._group import Group
from ._torch_internals import PrefixStore, Store, TCPStore


def get_listen_address(members: Group) -> str:
    return members.me.setting("network.listen") or "127.0.0.1"


def get_advertised_address(members: Group) -> str:
    return members.me.setting("network.advertise") or get_listen_address(members)


def is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"


def _start_server(address: str, port: int) -> TCPStore:
    """TCPStore would listen on every interface, so it is given a socket that is already bound."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    host, port = listener.getsockname()[:2]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class SharedStore:
    """Every rank constructs it at the same point. It lives as long as the process.

    The server listens before any rank has its address, so no client has to retry.
    """

    def __init__(self, members: Group) -> None:
        self._use_counts: Counter[str] = Counter()
        self._server, own_endpoint = None, None
        listen_address = get_listen_address(members)
        if members.rank == 0:
            self._server = _start_server(listen_address, 0)
            own_endpoint = [get_advertised_address(members), self._server.port]
        result = members.meet("the address of the TCPStore", json.dumps(own_endpoint).encode())
        self._host, self._port = endpoint = json.loads(result.data[0])
        if own_endpoint and endpoint != own_endpoint:
            # This process replaces rank 0, and the other ranks have its predecessor's address.
            try:
                self._server = _start_server(listen_address, self._port)
                is_reachable = own_endpoint[0] == self._host
            except OSError:
                is_reachable = False
            if not is_reachable:
                members.require_full_restart(f"a TCPStore at {self._host}:{self._port}")

    @functools.cached_property
    def _client(self) -> TCPStore:
        return self._server or TCPStore(self._host, self._port)

    def reserve_prefix(self, name: str) -> str:
        """Returns a new key prefix. A group's name recurs after destroy_process_group."""
        self._use_counts[name] += 1
        return f"{name}/{self._use_counts[name]}"

    def connect(self, prefix: str, timeout: timedelta) -> Store:
        self._client.set_timeout(timeout)
        return PrefixStore(prefix, self._client)


@functools.cache
def get_shared_store(members: Group) -> SharedStore:
    return SharedStore(members)
