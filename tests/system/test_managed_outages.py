"""A managed cluster without its etcd, and after every node has gone."""

import itertools
import signal

import pytest

import harness
from etcd_server import Authority
from harness import LONG
from managed import Load, Managed
from python_package import pykvd


@pytest.mark.unsanitized
@pytest.mark.parametrize("how", ["killed", "hung"])
def test_clients_do_not_notice_that_etcd_is_down(make_managed, etcd, how):
    cluster = make_managed().start()
    with Load(cluster) as load:
        etcd.kill() if how == "killed" else etcd.signal(signal.SIGSTOP)
        harness.wait_until(lambda: cluster.stats_of("a")["etcd_down"], "the node to notice")
        load.run_for(60 if LONG else 1)
        load.check_all()
        assert not load.errors and etcd.url in cluster["a"].log()

        if how == "hung":
            cluster["b"].stop()
            etcd.signal(signal.SIGCONT)
        else:
            etcd.start()
            cluster["b"].kill()
        load.advance()
        assert cluster.stats_of("a")["etcd_failures"] > 0


@pytest.mark.unsanitized
def test_a_put_that_waits_for_a_lease_shows_no_progress(make_managed, etcd):
    """A client asks for a newer map only while its node is silent."""
    cluster = make_managed().start("ab")
    with cluster.client(cluster["a"].socket, timeout=2) as client:
        key = next(key for key in map(str, range(1000)) if client.node_of(key) == "a")
        client.put(key, b"1")
        etcd.kill()
        cluster["b"].kill()
        cluster["a"].wait_for_log("node b does not answer")
        before = cluster.stats_of("a")["frames_out"]
        with pytest.raises(pykvd.Timeout):
            client.put(key, b"2")
    assert cluster.stats_of("a")["frames_out"] - before < 500


@pytest.mark.unsanitized
def test_all_nodes_killed_at_once_come_back_with_everything(make_managed):
    cluster = make_managed(sync="always").start()
    orders = list(itertools.permutations("abc")) if LONG else ["cab", "bac"]
    with Load(cluster, allowed=(pykvd.Unavailable,)) as load:
        for order in orders:
            for node in cluster.nodes.values():
                node.signal(signal.SIGSTOP)
            for node in cluster.nodes.values():
                node.kill()
            for name in order:
                cluster[name].start()
            cluster.wait_until_healthy()
            load.check_all()
            load.advance()


@pytest.mark.parametrize("nodes",
                         ["running", pytest.param("stopped", marks=pytest.mark.unsanitized)])
def test_the_nodes_write_the_map_back_into_an_empty_etcd(make_managed, etcd, nodes):
    cluster = make_managed(sync="second").start()
    with Load(cluster) as load:
        pass
    if nodes == "stopped":
        for node in cluster.nodes.values():
            node.stop()
    etcd.lose_data()
    etcd.start()
    if nodes == "stopped":
        cluster.start()
    harness.wait_until(etcd.get, "the map to return")
    cluster["a"].kill()
    load.check_all()


@pytest.mark.unsanitized
def test_the_nodes_replace_an_old_map_that_etcd_was_restored_to(make_managed, etcd):
    cluster = make_managed().start("ab")
    old = etcd.get()
    with Load(cluster) as load:
        cluster.start("c")
        etcd.put(old)
        harness.wait_until(lambda: etcd.get() != old, "the map to return")
        cluster["a"].kill()
        load.advance()


def test_an_etcd_with_tls_and_users(make_kvd, make_etcd, tmp_path):
    etcd = make_etcd(authority=Authority(tmp_path))
    etcd.require_users()
    cluster = Managed(make_kvd, etcd, tmp_path).start("ab")
    with Load(cluster) as load:
        cluster["a"].kill()
        load.advance()

    (tmp_path / "wrong").write_text("not the password")
    said = cluster.make("c", {"cluster.etcd_password_file": tmp_path / "wrong"}).refused()
    assert "correct cluster.etcd_user or cluster.etcd_password_file" in said
    assert "not the password" not in said
    assert "set cluster.etcd_ca" in cluster.make("c", {"cluster.etcd_ca": None}).refused()
