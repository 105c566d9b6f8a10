"""Joining a managed cluster, and the starts that must be refused with no data touched."""

import json
import shutil
import signal

import pytest

import harness
from clusters import Records, secret_file
from etcd_server import MAP_KEY


def files(node):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns)
            for path in node.settings["storage.dir"].iterdir()}


@pytest.fixture
def stopped(make_managed):
    """A cluster of the node "a", which holds a key and has stopped."""
    cluster = make_managed(sync="second", settings={"cluster.replicas": 1}).start("a")
    cluster.ctl("put", "key", "value")
    cluster["a"].stop()
    return cluster


def refused(cluster, settings, *words):
    """Starts "a" with other settings, which must change neither its files nor the map."""
    before = files(cluster["a"]), cluster.etcd.get()
    said = cluster.make("a", settings).refused()
    assert all(word in said for word in words), said
    assert (files(cluster["a"]), cluster.etcd.get()) == before


def still_serves(cluster):
    assert cluster.start("a").ctl("get", "key").stdout == b"value"


def test_a_start_waits_for_etcd_and_says_so(stopped, etcd):
    node = stopped["a"]
    before = files(node)
    etcd.kill()
    node.start(wait=False).wait_for_log("start etcd, or correct cluster.etcd")
    assert etcd.url in node.log()
    node.stop()
    assert files(node) == before and "ready to serve" not in node.log()

    node.start(wait=False).wait_for_log("waiting to join")
    etcd.start()
    node.wait_for_log("ready to serve")
    assert stopped.ctl("get", "key").stdout == b"value"


def test_a_foreign_or_damaged_map_is_refused(stopped, etcd):
    good = etcd.get()
    middle = len(good) // 2
    for bad in (b"", b"someone else's value", good[:middle],
                good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1:]):
        etcd.put(bad)
        refused(stopped, {}, MAP_KEY, "; ")
    etcd.put(good)
    still_serves(stopped)


def test_a_wrong_secret_is_refused(stopped, tmp_path):
    for secret in secret_file(tmp_path, b"not the cluster's secret", "wrong"), None:
        refused(stopped, {"auth.secret_file": secret}, MAP_KEY, "auth.secret_file")
    still_serves(stopped)


def test_another_clusters_directory_is_refused(stopped):
    stopped.make("other", {"cluster.name": "other"}).start()
    refused(stopped, {"cluster.name": "other"}, "another cluster", "storage.dir")
    still_serves(stopped)


def test_a_single_nodes_data_cannot_join_a_cluster_that_exists(stopped):
    alone = stopped.make("b", {"cluster.etcd": None, "cluster.replicas": None}).start()
    alone.ctl("put", "own", "value")
    alone.stop()
    before = files(alone)
    assert "storage.dir" in stopped.make("b").refused()
    assert files(alone) == before


def test_a_single_node_that_was_never_written_to_can_join(stopped):
    stopped.make("b", {"cluster.etcd": None, "cluster.replicas": None}).start().stop()
    assert stopped.start("ab").ctl("get", "key").stdout == b"value"


def test_a_members_directory_is_not_served_without_its_cluster(stopped):
    single = {"cluster.etcd": None, "cluster.replicas": None}
    refused(stopped, single, "belongs to a managed cluster", "set cluster.etcd", "remove the file")
    node = stopped.make("a", single)
    assert b"set cluster.etcd" in harness.run("kvd", *node.arguments(), "--check", status=2).stderr

    (node.settings["storage.dir"] / "cluster").write_text("a file of the user's own")
    assert node.start().ctl("get", "key").stdout == b"value"


def test_a_damaged_note_is_refused(stopped):
    note = stopped["a"].settings["storage.dir"] / "cluster"
    note.write_bytes(note.read_bytes()[:-1])
    refused(stopped, {}, "cluster in storage.dir is damaged", "empty storage.dir")


def test_a_salvaged_copy_is_not_trusted_as_complete(stopped):
    said = harness.run("kvd", *stopped["a"].arguments(), "--salvage").stderr
    assert b"as after a crash" in said
    still_serves(stopped)
    assert "no complete copy" in stopped["a"].log()


def test_a_second_node_with_a_running_ones_name_is_refused(stopped, tmp_path):
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    still_serves(stopped)
    for directory in "new", "copy":
        said = stopped.make("a", {"storage.dir": tmp_path / directory}).refused()
        assert stopped["a"].settings["listen"] in said and "cluster.node" in said
    assert stopped.ctl("get", "key").stdout == b"value"


@pytest.mark.unsanitized
def test_a_hung_node_whose_name_was_taken_exits_when_it_wakes(make_managed):
    cluster = make_managed().start("ab")
    cluster.ctl("put", "key", "value")
    old = cluster["b"]
    old.signal(signal.SIGSTOP)
    cluster.add("b").start()
    old.signal(signal.SIGCONT)
    assert old.wait() == 1 and "cluster.node" in old.log()
    assert cluster.ctl("get", "key").stdout == b"value"


def test_clients_find_it_by_name_at_the_advertised_addresses(make_managed, memcached):
    cluster = make_managed(settings={"registry.servers": memcached.endpoint})
    told = f"127.0.0.2:{harness.free_port()}"
    cluster.add("a", {"listen": f"{harness.free_endpoint()},{told}", "advertise": told}).start()
    record = Records(memcached).get("kvd:default:node:a")
    assert b"127.0.0.2" in record and b"127.0.0.1" not in record
    address = f"registry://{memcached.endpoint}/default"
    values = {f"key{number}": b"value" for number in range(100)}
    with cluster.client(address) as early:
        early.put_many(values)
        cluster.start("b")
        shown = harness.kvctl(cluster["b"].tcp, "--secret-file", cluster.secret,
                              "cluster", "--json")
        assert json.loads(shown.stdout)["members"][0]["address"] == f"tcp://{told}"

        cluster["a"].kill()
        assert early.get_many(values) == list(values.values())
    harness.wait_until(lambda: harness.kvctl(address, "--secret-file", cluster.secret, "exists",
                                             *values, status=None).returncode == 0, "a new client")
    assert "disagrees" not in cluster["a"].log() + cluster["b"].log()
