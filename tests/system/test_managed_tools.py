"""kvctl, kvbench and Python on a managed cluster."""

import json
import signal

import pytest

import harness
from python_package import pykvd

KEYS = 300


@pytest.fixture
def cluster(make_managed):
    cluster = make_managed().start()
    with cluster.client() as client:
        client.put_many({b"key-%d" % number: b"value" for number in range(KEYS)})
    return cluster


def shown(cluster):
    return json.loads(cluster.ctl("cluster", "--json", status=None).stdout)


def test_a_healthy_cluster_has_each_slot_and_key_once(cluster):
    whole = shown(cluster)
    assert whole["healthy"] and whole["risks"] == [] and whole["slots_moving"] == 0
    assert sum(member["primaries"] for member in whole["members"]) == whole["slots"]
    assert sum(member["copies"] for member in whole["members"]) == 2 * whole["slots"]
    harness.wait_until(lambda: sum(member["keys"] for member in shown(cluster)["members"]) == KEYS,
                       "each key to be counted once")
    assert cluster.ctl("cluster").stdout.startswith(b"cluster default: healthy, 3 of 3 up")

    with cluster.client() as client:
        described = client.cluster()
    assert (described.replicas, described.slots_degraded) == (2, 0)
    assert ([(member.name, member.primaries, member.error) for member in described.members]
            == [(member["name"], member["primaries"], None) for member in whole["members"]])

    report = cluster.ctl("doctor", status=None).stdout.decode()
    for topic in ("etcd", "node links", "advertise"):
        assert f"ok    {topic}" in report


def test_the_tools_work_with_a_member_dead(cluster):
    cluster["a"].kill()
    keys = cluster.ctl("keys").stdout.split()
    assert sorted(keys) == sorted(b"key-%d" % number for number in range(KEYS))
    assert cluster.ctl("cluster", status=3).stdout.startswith(b"AT RISK: ")
    whole = shown(cluster)
    assert not whole["healthy"] and whole["slots_degraded"] > 0 and whole["slots_leaderless"] == 0
    assert json.loads(cluster.ctl("stats", "--json", status=3).stdout)["nodes_down"] == 1
    assert b"no progress" in cluster.ctl("--timeout", "300ms", "cluster", "wait", status=3).stderr
    assert cluster.ctl("clear", "--yes").stdout == b"%d\n" % KEYS

    run = harness.kvbench(cluster.tcp, "-q", "--secret-file", cluster.secret, "--verify",
                          "--keys", "1000", "--ops", "5000", "--reads", "50")
    assert [run[name] for name in ("errors", "unknown", "misses")] == [0, 0, 0]


def test_a_hung_member_is_shown_as_down(cluster):
    cluster["a"].signal(signal.SIGSTOP)
    try:
        states = {member["name"]: member["state"] for member in shown(cluster)["members"]}
    finally:
        cluster["a"].kill()
    assert states == {"a": "down", "b": "up", "c": "up"}


def test_the_doctor_finds_that_etcd_is_down(cluster, etcd):
    etcd.kill()
    harness.wait_until(lambda: b"FAIL  etcd" in cluster.ctl("doctor", status=None).stdout,
                       "the doctor to find it")


def test_a_handle_keeps_shared_memory_to_its_own_node(cluster):
    with cluster.client(str(cluster["b"].socket)) as client:
        assert ({node.name: node.transport for node in client.nodes()}
                == {"a": "tcp", "b": "shm", "c": "tcp"})


def test_a_single_node_has_no_map(make_kvd):
    with pykvd.Client(str(make_kvd().socket)) as client, pytest.raises(pykvd.Unsupported):
        client.cluster()
