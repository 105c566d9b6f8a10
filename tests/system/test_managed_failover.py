"""A managed cluster loses nodes under a load that checks every read."""

import json
import signal
import subprocess

import pytest

import behaviour_suite
import harness
from managed import SMALL, Load, Managed
from own_network import HUB, in_own_network, network
from python_package import pykvd

unsanitized = pytest.mark.unsanitized


def wait_for_failover(cluster, survivors):
    def taken_over():
        stats = [cluster.stats_of(name) for name in survivors]
        return sum(one["slots_primary"] for one in stats) == 4096 and \
            any(one["cluster_failovers"] for one in stats)

    harness.wait_until(taken_over, f"{survivors} to lead every slot")


@pytest.mark.parametrize("copies, sync, gpu", [
    (2, "second", False),
    pytest.param(3, "always", False, marks=unsanitized),
    pytest.param(2, None, True, marks=unsanitized),
])
def test_a_node_dies_with_its_disk(make_managed, copies, sync, gpu):
    settings = {"gpu.memory": "64M", "gpu.min_value": "8K"} if gpu else {}
    cluster = make_managed(sync=sync, settings={"cluster.replicas": copies, **settings},
                           env=behaviour_suite.stand_in() if gpu else None).start()
    with Load(cluster) as load:
        cluster.kill_with_disk("b")
        wait_for_failover(cluster, "ac")
        load.advance()
        load.check_all()

        # What it learns on its return is all that is left of some keys when the next one dies.
        cluster.start("b")
        assert (cluster.stats_of("b")["gpu_used"] > 0) == gpu
        cluster.kill_with_disk("a")
        load.advance()


@unsanitized
def test_writes_into_the_session_of_a_restarted_primary_are_repeated(make_managed):
    cluster = make_managed(sync="second").start("ab")
    env = harness.environment({"KVD_SERVER": cluster.tcp, "KVD_SECRET_FILE": cluster.secret})
    with cluster.client() as client, subprocess.Popen(
            [harness.BUILD / "tests/handle", "30000"], env=env, text=True, bufsize=1,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE) as handle:
        def ask(line):
            print(line, file=handle.stdin)
            return json.loads(handle.stdout.readline())

        # A handle with an operation under way does not look at its sessions before it sends more.
        ask("incr 1")
        ask("start 1")
        harness.wait_until(lambda: client.get("sum") == b"2", "the second write")
        cluster[client.node_of("sum")].restart()
        assert ask("incr 8")["ok"] == 9
        assert client.get("sum") == b"10"


@unsanitized
def test_with_one_copy_a_dead_nodes_keys_are_unavailable_until_it_returns(make_managed):
    cluster = make_managed(sync="always", settings={"cluster.replicas": 1}).start("ab")
    values = {f"key{number}": bytes([number]) * 100 * number for number in range(100)}
    with cluster.client() as client:
        client.put_many(values)
    with cluster.client(timeout=2) as client:
        assert all(client.exists_many(values))
        own = cluster.stats_of("b")["keys"]
        cluster["b"].kill()
        found = client.get_many(values, return_exceptions=True)
        assert 0 < own == sum(isinstance(value, pykvd.Unavailable) for value in found)
        assert sum(got == value for got, value in zip(found, values.values())) == 100 - own
    cluster.start("b")
    with cluster.client() as client:
        assert client.get_many(values) == list(values.values())


@pytest.mark.parametrize("copies", [2, pytest.param(3, marks=unsanitized)])
def test_a_node_hangs_and_wakes(make_managed, copies):
    cluster = make_managed(settings={"cluster.replicas": copies}).start()
    with Load(cluster) as load:
        behaviour_suite.pause(cluster["a"])
        wait_for_failover(cluster, "bc")
        load.advance()
        cluster["a"].signal(signal.SIGCONT)
        load.advance()
        cluster.wait_until_healthy()
        assert cluster.stats_of("a")["slots_primary"] > 0


@unsanitized
@pytest.mark.parametrize("reaches_clients_and_etcd", [False, True])
@in_own_network
def test_a_node_is_cut_off(make_kvd, make_etcd, tmp_path, reaches_clients_and_etcd):
    with network(3) as hosts:
        cluster = Managed(make_kvd, make_etcd(host=HUB), tmp_path, sync="second")
        for name, host in zip("abc", hosts):
            cluster.add(name, {"listen": f"{host.address}:7611"}, wrapper=host.wrapper)
        cluster.start()
        # Its socket is a file, so one handle still reaches the node when the network does not.
        with Load(cluster, addresses=[cluster.tcp, cluster["a"].socket]) as load:
            hosts[0].cut_off([host.address for host in hosts[1:]] +
                             ([] if reaches_clients_and_etcd else [HUB]))
            wait_for_failover(cluster, "bc")
            load.advance()
            hosts[0].reconnect()
            cluster.wait_until_healthy()
            load.advance()


@unsanitized
def test_a_node_whose_disk_hangs_gives_way(make_managed, tmp_path):
    flag = tmp_path / "hung"
    cluster = make_managed(sync="always")
    cluster.add("a").env = {"LD_PRELOAD": harness.BUILD / "tests/hung_disk.so", "HUNG_DISK": flag}
    cluster.start()
    with Load(cluster, SMALL) as load:
        flag.touch()
        try:
            wait_for_failover(cluster, "bc")
            load.advance()
        finally:
            flag.unlink()
        cluster.wait_until_healthy()


@unsanitized
def test_the_copies_of_a_node_that_stays_away_are_made_elsewhere(make_managed):
    cluster = make_managed(settings={"cluster.replace_after": "1s"}).start()
    with Load(cluster) as load:
        cluster["c"].kill()
        wait_for_failover(cluster, "ab")
        harness.wait_until(lambda: not any(cluster.stats_of(name)["slots_degraded"]
                                           for name in "ab"), "two copies of every slot")
        cluster["a"].kill()
        load.advance()


def test_a_single_node_founds_a_cluster_with_its_data_and_others_take_their_share(make_managed):
    cluster = make_managed(sync="second")
    values = {f"old{number}": b"%d" % number * number for number in range(2000)}
    alone = cluster.make("a", {"cluster.etcd": None}).start()
    with cluster.client(alone.socket) as client:
        client.put_many(values)
    alone.stop()

    cluster.add("a").start()
    with Load(cluster) as load:
        cluster.start("bc")
        assert all(cluster.stats_of(name)["slots_primary"] > 1000 for name in "abc")
        cluster["b"].stop()
        cluster.start("b")
        cluster.kill_with_disk("a")
        load.advance()
    with cluster.client() as client:
        assert client.get_many(values) == list(values.values())
        assert sorted(client.keys("old")) == sorted(map(str.encode, values))


@unsanitized
def test_the_load_notices_a_lost_write(make_managed):
    cluster = make_managed(settings={"cluster.replicas": 1}).start("a")
    with Load(cluster, SMALL) as load:
        pass
    cluster["a"].restart()
    with pytest.raises(AssertionError, match="gave None"):
        load.check_all()


@unsanitized
def test_a_whole_zone_dies(make_managed):
    cluster = make_managed()
    for name, zone in zip("abcd", ["east", "east", "west", "west"]):
        cluster.add(name, {"cluster.zone": zone})
    with Load(cluster.start("abcd"), SMALL) as load:
        cluster["a"].kill()
        cluster["b"].kill()
        load.advance()
