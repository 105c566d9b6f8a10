"""Planned changes to a managed cluster, under a load that checks every read."""

import json
import signal
import socket
import urllib.error
import urllib.request

import pytest

import harness
from managed import Load
from python_package import pykvd

# Far above any pause of a busy machine, so that only the planned changes move slots.
PATIENT = {"cluster.lease": "3s"}
QUICK = {"cluster.lease": "300ms"}


def view_of(cluster):
    return json.loads(cluster.ctl("cluster", "--json", status=None).stdout)


def fill(cluster, count=8000, size=100):
    values = {f"filler-{number}": bytes(size) for number in range(count)}
    with cluster.client() as client:
        client.put_many(values)
    return values


def copied_bytes(cluster):
    return json.loads(cluster.ctl("stats", "--json").stdout)["replication_copied_bytes"]


def assert_even(cluster, names):
    members = view_of(cluster)["members"]
    assert sorted(member["name"] for member in members) == sorted(names)
    keys = [member["keys"] for member in members]
    assert max(keys) <= 1.1 * min(keys)


def test_a_rolling_restart_growth_and_a_removal_give_no_error(make_managed):
    cluster = make_managed(sync="second", settings=PATIENT).start()
    fill(cluster, 20000)
    with cluster.client() as idle, Load(cluster) as load:
        idle.put_many({f"idle-{number}": b"old" for number in range(20)})
        for name in "abc":
            cluster[name].stop()
            assert "the other nodes have all of this node's slots" in cluster[name].log()
            load.advance()
            cluster[name].settings.update({"workers": 3, "memory": "96M"})
            cluster[name].start().wait_for_log("in sync with the cluster")
        cluster.start("d")
        assert_even(cluster, "abcd")

        cluster.ctl("cluster", "remove", "a")
        assert cluster["a"].wait() == 0
        load.advance()
        assert_even(cluster, "bcd")
        idle.put_many({f"idle-{number}": b"new" for number in range(20)})
    assert not load.errors
    assert json.loads(cluster.ctl("stats", "--json").stdout)["cluster_failovers"] == 0

    cluster["a"].start(wait=False)
    assert cluster["a"].wait() == 1
    assert "removed from the cluster; to join as a new member, empty it" in cluster["a"].log()


@pytest.mark.unsanitized
def test_growth_copies_only_the_new_nodes_share(make_managed):
    cluster = make_managed().start()
    size = sum(len(key) + len(value) for key, value in fill(cluster).items())
    before = copied_bytes(cluster)
    cluster.start("d")
    assert 0.9 <= (copied_bytes(cluster) - before) / (2 * size / 4) <= 1.1


def test_the_copies_and_the_lease_change_under_load(make_managed):
    cluster = make_managed(settings={"cluster.replicas": 1, **PATIENT}).start()
    with Load(cluster) as load:
        for replicas, lease in (3, "5s"), (2, "2s"):
            cluster.ctl("cluster", "replicas", replicas)
            cluster.ctl("cluster", "lease", lease)
            load.advance()
            view = view_of(cluster)
            assert view["lease_ms"] == int(lease[0]) * 1000
            assert sum(member["copies"] for member in view["members"]) == replicas * view["slots"]
    assert not load.errors


@pytest.mark.unsanitized
def test_a_change_that_cannot_work_is_refused_and_changes_nothing(make_managed):
    cluster = make_managed(settings={"memory": "32M"}).start()
    fill(cluster, 9000, 4000)
    for args, status, words in [
            (["remove", "c"], 3, "more memory, and has"),
            (["replicas", "3"], 3, "more memory, and has"),
            (["remove", "nobody"], 3, 'no member "nobody"'),
            (["remove", "c", "--force", "--yes"], 3, "remove it without --force"),
            (["remove"], 2, "remove NODE"),
            (["replicas", "4"], 2, "from 1 to 3"),
            (["replicas", "two"], 2, 'from 1 to 3, the primary included, and not "two"'),
            (["add", "d"], 2, "it joins when it starts"),
            (["lease", "500"], 2, "a bare number is seconds"),
            (["wait", "--force"], 2, "only with kvctl cluster remove")]:
        result = cluster.ctl("cluster", *args, status=None)
        assert (result.returncode, words in result.stderr.decode()) == (status, True), result

    small = cluster.make("small", {"memory": "16M"}).start(wait=False)
    assert small.wait() == 1 and "raise memory" in small.log()
    view = view_of(cluster)
    assert view["replicas"] == 2
    assert [member["membership"] for member in view["members"]] == ["active"] * 3


def test_force_says_what_is_lost_and_frees_the_dead_nodes_slots(make_managed):
    cluster = make_managed(sync="always", settings={"cluster.replicas": 1, **QUICK}).start()
    values = fill(cluster, 600)
    dead = next(member for member in view_of(cluster)["members"] if member["name"] == "b")
    cluster["b"].kill()

    harness.wait_until(lambda: cluster.stats_of("a")["cluster_peers_down"], "b to be missed")
    result = cluster.ctl("cluster", "remove", "b", "--force", status=None)
    assert result.returncode == 2
    assert f"only whole copy of {dead['primaries']} of the 4096" in result.stderr.decode()
    with cluster.client() as client:
        member = next(member for member in client.cluster().members if member.name == "b")
    assert (member.state, member.sole_copies) == ("active", dead["primaries"])
    assert b"use --force" in cluster.ctl("cluster", "remove", "b", status=None).stderr

    cluster.ctl("cluster", "remove", "b", "--force", "--yes")
    cluster.wait_until_healthy()
    with cluster.client() as client:
        assert client.get_many(values).count(None) == dead["keys"]
        client.put_many(values)

    cluster["b"].start(wait=False)
    assert cluster["b"].wait() == 1 and "has been removed" in cluster["b"].log()


def test_a_node_that_stays_away_is_replaced_and_gets_a_share_when_it_returns(make_managed):
    cluster = make_managed(settings={"cluster.replace_after": "1s", **QUICK}).start()
    values = fill(cluster)
    cluster["c"].kill()
    cluster.wait_until_healthy()
    assert {member["name"]: (member["membership"], member["copies"])
            for member in view_of(cluster)["members"]} == {
                "a": ("active", 4096), "b": ("active", 4096), "c": ("away", 0)}
    with cluster.client() as client:
        assert {member.name: (member.state, member.sole_copies)
                for member in client.cluster().members} == {
                    "a": ("active", 0), "b": ("active", 0), "c": ("away", 0)}
    cluster.start("c")
    assert_even(cluster, "abc")
    with cluster.client() as client:
        assert client.get_many(values) == list(values.values())


def test_in_a_cache_with_one_copy_a_dead_nodes_keys_become_misses(make_managed):
    cluster = make_managed(sync="always", settings={"cluster.replicas": 1, "when_full": "evict"})
    cluster.start()
    values = fill(cluster, 600)
    lost = cluster.stats_of("b")["keys"]
    assert cluster.stats_of("a")["backup_keys"] == 0
    cluster["b"].kill()
    with cluster.client() as client:
        assert client.get_many(values).count(None) == lost
        client.put_many(dict.fromkeys(values, b"new"))
        cluster.start("b")
        assert set(client.get_many(values)) == {b"new"}


def readiness(endpoint):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(f"http://{endpoint}/readyz", timeout=harness.TIMEOUT).status
    except urllib.error.HTTPError as error:
        return error.code


def test_a_member_is_ready_only_once_it_is_in_sync(make_managed, tmp_path):
    cluster = make_managed(sync="always", settings=PATIENT).start("ab")
    cluster["b"].stop()
    cluster["a"].stop()
    assert "stops with its copies of 4096 slots still listed" in cluster["a"].log()

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(harness.TIMEOUT)
        metrics = cluster["b"].settings["metrics.listen"] = harness.free_endpoint()
        cluster["b"].env = {"NOTIFY_SOCKET": str(tmp_path / "notify")}
        cluster["b"].start()
        while b"not in sync" not in (message := systemd.recv(4096)):
            assert b"READY=1" not in message
        assert b"EXTEND_TIMEOUT" in message and readiness(metrics) == 503
        with cluster.client(timeout=0.5) as client, pytest.raises(pykvd.Error):
            client.get("key")

        cluster["a"].start()
        while b"READY=1" not in systemd.recv(4096):
            pass
        assert readiness(metrics) == 200
        assert next(member["copies"] for member in view_of(cluster)["members"]
                    if member["name"] == "b") == 4096


def test_a_stop_without_etcd_does_not_wait(make_managed, etcd):
    cluster = make_managed(settings=PATIENT).start("ab")
    etcd.kill()
    cluster["a"].signal(signal.SIGTERM)
    assert cluster["a"].wait() == 0
    assert "still listed, since etcd does not answer" in cluster["a"].log()
