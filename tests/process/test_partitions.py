"""Hosts in network namespaces of their own, and nftables rules between them."""

import os
import secrets
import shutil
import subprocess
import time
from signal import SIGCONT

import pytest

from lab import SHORT_LEASE, STEPS

NUMBERS = {"head": 1, "a": 2, "b": 3, "c": 4}


def address(host):
    return f"10.0.0.{NUMBERS[host]}"


class Network:
    """A namespace for each host, joined by a bridge in the head's. None reaches anything else."""

    def __init__(self, lab):
        self.prefix = f"reknit-test-{secrets.token_hex(4)}"
        for host in NUMBERS:
            if subprocess.run(["ip", "netns", "add", self.name(host)]).returncode != 0:
                pytest.skip("network namespaces cannot be made here")
            lab.callback(subprocess.run, ["ip", "netns", "delete", self.name(host)], check=True)
            if host == "head":
                self.ip(host, "link add name wire type bridge")
            else:
                self.ip(
                    "head",
                    f"link add name to-{host} type veth peer name wire netns {self.name(host)}",
                    f"link set dev to-{host} master wire up",
                )
            self.ip(
                host,
                f"address add {address(host)}/24 dev wire",
                "link set dev wire up",
                "link set dev lo up",
            )

    def name(self, host):
        return f"{self.prefix}-{host}"

    def inside(self, host):
        return ["ip", "netns", "exec", self.name(host)]

    def ip(self, host, *commands):
        batch = ["ip", "-netns", self.name(host), "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True)

    def deafen(self, host, *senders):
        """The host drops whatever these send it. With none, it hears everyone again."""
        rules = "".join(f"ip saddr {address(sender)} drop; " for sender in senders)
        script = f"""flush ruleset
            table inet cut {{ chain in {{ type filter hook input priority 0; {rules} }}; }}"""
        subprocess.run([*self.inside(host), "nft", "-f", "-"], input=script, text=True, check=True)


# Who cannot hear whom, and the sets of fewest hosts whose benching leaves the others connected.
CUTS = {
    "two-way": ({"a": ["b"], "b": ["a"]}, [{"a"}, {"b"}]),
    "one-way": ({"a": ["b"]}, [{"a"}, {"b"}]),
    "one against two": ({"b": ["a", "c"]}, [{"b"}]),
    "triangle": ({"a": ["b", "c"], "b": ["c"]}, [{"a", "b"}, {"a", "c"}, {"b", "c"}]),
}


@pytest.fixture
def network(lab):
    if os.geteuid() != 0 or not shutil.which("ip") or not shutil.which("nft"):
        pytest.skip("partitions need root, ip (iproute2) and nft (nftables)")
    return Network(lab)


@pytest.fixture
def cluster(lab, network):
    settings = SHORT_LEASE | {"workers.count": 1, "network.listen": address("head")}
    head = lab.running_probe(settings, wrapper=network.inside("head"))
    guests = {
        host: lab.join(head, {"network.listen": "127.0.0.1"}, wrapper=network.inside(host))
        for host in "abc"
    }
    head.wait_for_workers(4)
    return network, head, guests


@pytest.mark.parametrize("cut", CUTS)
def test_the_fewest_hosts_sit_out_until_the_network_heals(cluster, finish, cut):
    network, head, guests = cluster
    deaf, best = CUTS[cut]
    hosts = {next(iter(guest.processes("reducer"))): host for host, guest in guests.items()}
    for host, senders in deaf.items():
        network.deafen(host, *senders)
    head.wait_for("swap", reason="cannot hear")
    plan = head.wait_for_workers(4 - len(best[0]), benched=lambda names: len(names) == len(best[0]))
    assert {hosts[name] for name in plan["benched"]} in best

    for host in deaf:
        network.deafen(host)
    head.wait_for_workers(4)
    finish(head)
    for guest in guests.values():
        guest.wait().assert_no_crash()


@pytest.mark.parametrize("deaf", ["a", "head"])
def test_a_host_that_is_cut_off_from_membership_comes_back(cluster, finish, deaf):
    network, head, guests = cluster
    (reducer,) = guests["a"].processes("reducer")
    network.deafen(deaf, *({"a", "head"} - {deaf}))
    head.wait_for("lost", name=reducer)
    head.wait_for_workers(3)
    network.deafen(deaf)
    head.wait_for_workers(4)
    finish(head)
    for guest in guests.values():
        guest.wait().assert_no_crash()


def test_the_news_of_the_end_outlasts_a_brief_outage(lab, network, finish):
    fault = f"hang:{STEPS}:evaluate"
    settings = {"custom.faults": fault, "network.listen": address("head")}
    head = lab.running_probe(settings, wrapper=network.inside("head"))
    server = lab.join(head, {"workers.count": 0}, wrapper=network.inside("a"))
    head.wait_for("plan", hosts=lambda names: len(names) == 2)
    lab.release()
    victim = lab.victim(fault)
    network.deafen("a", "head")
    head.signal(SIGCONT, victim)
    head.wait_for("done")
    time.sleep(0.3)  # The outage spans a heartbeat, and is far shorter than the lease.
    network.deafen("a")
    finish(head)
    server.wait()
