"""Addresses that list several hosts, for single nodes and fixed clusters."""

import socket

import pytest

import harness
from clusters import Cluster


@pytest.fixture
def node(make_kvd):
    return make_kvd({"listen": harness.free_endpoint(), "rdma.enable": False})


@pytest.fixture
def silent():
    """The endpoint of a port that takes connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("kind", ["tcp://", ""])
def test_dead_and_silent_hosts_are_passed_over(node, silent, kind):
    node.ctl("put", "key", "value")
    address = f"{kind}{harness.free_endpoint()},{silent},{node.settings['listen']}"
    # The silent host would outlast the test if it were given its share of this timeout.
    assert harness.kvctl(address, "--timeout", "1h", "get", "key").stdout == b"value"


def test_a_list_of_dead_hosts_says_so(silent):
    failed = harness.kvctl(f"tcp://{harness.free_endpoint()},{silent}", "--timeout", "300ms",
                           "ping", status=3)
    assert b"none of the 2 hosts" in failed.stderr


def test_any_member_of_a_list_leads_to_a_whole_fixed_cluster(make_kvd, memcached):
    cluster = Cluster(make_kvd, [memcached])
    address = "tcp://" + ",".join(node.settings["listen"] for node in cluster.nodes.values())
    harness.kvctl(address, "cluster", "wait")
    cluster.nodes["a"].stop()
    assert cluster.states(address) == {"a": "down", "b": "up", "c": "up"}
    failed = harness.kvctl(address, "--timeout", "300ms", "cluster", "wait", status=3)
    assert b"no progress" in failed.stderr


def test_the_doctor_takes_a_list(node):
    address = f"tcp://{harness.free_endpoint()},{node.settings['listen']}"
    assert b"answered in" in harness.kvctl(address, "doctor", status=None).stdout
