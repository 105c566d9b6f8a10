"""A node whose TCP clients are cut off without a word."""

import contextlib
import os

import pytest

import harness
import raw_client as wire
from clusters import SECRET, secret_file
from own_network import HUB, in_own_network, network
from python_package import pykvd

GET, FEATURE_CARRY = 1, 1 << 3
SIZE = 200_000
PATIENCE = 45  # docs/limits.md promises about 30 seconds.


def held_by(node):
    stats = node.stats()
    return {name: stats[name] for name in ("sessions_tcp", "sessions_memory", "lanes")}


def sockets_of(node):
    """Counts its TCP sockets, those that only the kernel still keeps included."""
    with open(f"/proc/{node.pid}/net/tcp") as table:
        return len(table.readlines()) - 1


@pytest.mark.skipif(not harness.LONG, reason="it waits for half a minute; set KVD_LONG=1")
@in_own_network
def test_their_sessions_are_given_back(make_kvd, tmp_path):
    secret = secret_file(tmp_path)
    with network(1) as (host,), contextlib.ExitStack() as stack:
        node = make_kvd({"listen": f"{host.address}:7611", "rdma.enable": False, "workers": 1,
                         "auth.secret_file": secret}, wrapper=host.wrapper)

        def descriptors():
            return len(os.listdir(f"/proc/{node.pid}/fd"))

        before = descriptors(), sockets_of(node), held_by(node)
        for address in (node.tcp, node.tls):
            idle = stack.enter_context(pykvd.Client(address, secret_file=secret))
            idle.put(b"key", bytes(SIZE))
        reader = wire.RawClient.to(node).log_in(SECRET, features=FEATURE_CARRY)
        stack.enter_context(reader.link)
        gets = wire.op(GET, b"key", options=wire.CARRY, number=SIZE) * 100
        reader.link.sendall(wire.frame(gets, wire.WHOLE, 1, 0, reader.session))
        assert reader.link.recv(1)
        assert held_by(node)["sessions_tcp"] == 3

        host.cut_off([HUB])
        harness.wait_until(lambda: descriptors() <= before[0], "the sessions' end", PATIENCE)
        harness.wait_until(lambda: (descriptors(), sockets_of(node), held_by(node)) == before)
        host.reconnect()
        node.stop()
