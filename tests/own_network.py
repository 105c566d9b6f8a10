"""Hosts in network namespaces of a test's own, which nothing outside can reach."""

import contextlib
import functools
import os
import subprocess
import sys

import pytest

import harness

INSIDE = "KVD_TEST_OWN_NETWORK"
# A user namespace has only one user, and an image needs its own beside root.
UNSHARE = ["unshare", *([] if os.environ.get("KVD_IMAGE") else ["--map-root-user"]), "--net",
           "--mount"]
HUB = "192.0.2.254"
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def _sh(script, wrapper=(), check=True):
    return subprocess.run([*wrapper, "sh", "-ec", script], env={"PATH": PATH}, text=True,
                          stderr=None if check else subprocess.PIPE, check=check)


def in_own_network(test):
    """Has another pytest run the test, which must take tmp_path, where it may call network()."""
    @functools.wraps(test)
    def outer(**fixtures):
        if os.environ.get(INSIDE):
            return test(**fixtures)
        probe = _sh("ip link add name hub type bridge; ip link add name one type veth peer name "
                    "two; nft add table inet probe", UNSHARE, check=False)
        if probe.returncode:
            pytest.skip(f"this user gets no namespace with veth and nftables: {probe.stderr}")
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        inner = subprocess.run([*UNSHARE, sys.executable, "-B", "-m", "pytest", "-q",
                                f"--basetemp={fixtures['tmp_path']}/inner", name], text=True,
                               cwd=harness.ROOT, capture_output=True,
                               env={**os.environ, INSIDE: "1"})
        print(inner.stdout, inner.stderr)
        if inner.returncode == 0 and "1 skipped" in inner.stdout:
            pytest.skip(inner.stdout.splitlines()[-2])
        errors = [line for line in inner.stdout.splitlines() if line.startswith(("E ", "tests/"))]
        assert inner.returncode == 0 and "1 passed" in inner.stdout, "\n".join(errors)

    return outer


class Host:
    """.wrapper is a command that execs another one on this host."""

    def __init__(self, holder, number):
        self.address = f"192.0.2.{number}"
        self.wrapper = ["nsenter", "--net", "--target", str(holder.pid)]
        _sh(f"ip link add name port{number} type veth peer name eth0 netns {holder.pid}; "
            f"ip link set port{number} master hub up")
        _sh(f"ip address add {self.address}/24 dev eth0; ip link set eth0 up; ip link set lo up",
            self.wrapper)

    def cut_off(self, addresses):
        """Drops all packets to and from these addresses, with no word to either end."""
        listed = ",".join(addresses)
        _sh(f"""nft 'table inet cut {{
            chain in {{ type filter hook input priority 0; ip saddr {{ {listed} }} drop; }}
            chain out {{ type filter hook postrouting priority 0; ip daddr {{ {listed} }} drop; }}
        }}'""", self.wrapper)

    def reconnect(self):
        _sh("nft delete table inet cut", self.wrapper)


def add_hub_address(address):
    """Another address of the test's own, so that a host can be cut off from one service alone."""
    _sh(f"ip address add {address}/24 dev hub")
    return address


@contextlib.contextmanager
def small_disk(directory, size):
    """A file system that only this test sees, and that it can fill."""
    assert os.environ.get(INSIDE), "the test needs @in_own_network"
    directory.mkdir()
    _sh(f"mount -t tmpfs -o size={size} small '{directory}'")
    try:
        yield directory
    finally:
        _sh(f"umount --lazy '{directory}'")


@contextlib.contextmanager
def network(count):
    """Gives that many Hosts on a bridge, where the test itself has the address HUB."""
    assert os.environ.get(INSIDE), "the test needs @in_own_network"
    _sh(f"ip link set lo up; ip link add name hub type bridge; ip address add {HUB}/24 dev hub; "
        "ip link set hub up")
    with contextlib.ExitStack() as stack:
        # Each holds its namespace until its input closes.
        holders = [stack.enter_context(subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE,
            stdout=subprocess.PIPE)) for _ in range(count)]
        for holder in holders:
            holder.stdout.readline()
        yield [Host(holder, number) for number, holder in enumerate(holders, 1)]
