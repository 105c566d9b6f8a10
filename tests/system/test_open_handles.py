"""Handles that stay open while nodes stop, return, and change their members or their secret."""

import time

import pytest

import harness
from clusters import Cluster, secret_file
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

KEYS = [f"key{number}" for number in range(60)]
ITEMS = dict.fromkeys(KEYS, b"value")
KNOWN_DOWN = 0.3  # For a little less than this, a node that has failed is not asked again.


def key_of(client, node):
    return next(key for key in KEYS if client.node_of(key) == node)


def address_of(cluster, how):
    node = cluster.nodes["a"]
    return {"registry": cluster.address, "tcp": node.tcp, "socket": node.socket}[how]


def restart_with(cluster, members):
    for node in cluster.nodes.values():
        if node.process:
            node.stop()
    for name in members:
        cluster.nodes[name].settings["cluster.members"] = list(members)
        cluster.nodes[name].start()
    harness.wait_until(lambda: cluster.states() == dict.fromkeys(members, "up"), "every node")


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_node_that_is_gone_is_called_down_and_no_setting_is_blamed(make_kvd, memcached, how):
    cluster = Cluster(make_kvd, [memcached], "ab")
    with pykvd.Client(cluster.address) as client:
        client.put_many(ITEMS)
        key = key_of(client, "b")
        getattr(cluster.nodes["b"], how)()
        texts = [cluster.ctl("get", key, status=3).stderr.decode()]
        client.nodes()
        for call in (lambda: client.get(key), lambda: client.put(key, b"")):
            with pytest.raises(pykvd.Unavailable, match="^node b is down: ") as caught:
                call()
            texts.append(str(caught.value))
    for text in texts:
        assert "node b is down: " in text and "start" in text
        assert not any(word in text for word in ("effect", "registry.servers", "cluster.name",
                                                 "listen"))


def test_a_full_store_names_its_node(make_kvd, memcached):
    cluster = Cluster(make_kvd, [memcached], "ab", settings={"memory": "16M"})
    with pykvd.Client(cluster.address) as client:
        with pytest.raises(pykvd.Full, match="^node b: the store is full"):
            client.put(key_of(client, "b"), bytes(20 << 20))


def test_an_idle_handle_uses_a_node_that_is_back_at_its_first_call(make_kvd, memcached):
    cluster = Cluster(make_kvd, [memcached], "ab")
    with pykvd.Client(cluster.address) as client:
        client.put_many(ITEMS)
        key = key_of(client, "b")
        cluster.nodes["b"].stop()
        # The second of these fails at once, and leaves a dial whose result nobody takes.
        for pause in (0.1, KNOWN_DOWN):
            with pytest.raises(pykvd.Unavailable):
                client.get(key)
            time.sleep(pause)
        cluster.nodes["b"].start()
        cluster.wait_until_whole()
        assert client.get(key) is None


@pytest.mark.parametrize("how", ["registry", "tcp", "socket"])
def test_an_open_handle_follows_a_change_of_members(make_kvd, memcached, how):
    cluster = Cluster(make_kvd, [memcached], start=False)
    restart_with(cluster, "ab")
    with pykvd.Client(address_of(cluster, how)) as client:
        client.put_many(ITEMS)
        for members in ("abc", "ac", "a", "ab"):
            restart_with(cluster, members)
            client.put_many(ITEMS)
            assert [node.name for node in client.nodes()] == list(members)
            cluster.ctl("exists", *KEYS)


def test_calls_to_every_node_follow_a_change_of_members(make_kvd, memcached):
    cluster = Cluster(make_kvd, [memcached], start=False)
    restart_with(cluster, "ab")
    with pykvd.Client(cluster.address) as client:
        client.ping()
        for members in ("abc", "bc", "a"):
            restart_with(cluster, members)
            assert client.stats()["workers"] == len(members)


@pytest.mark.parametrize("how", ["registry", "tcp"])
def test_a_denied_handle_reads_its_secret_file_again(make_kvd, memcached, tmp_path, monkeypatch,
                                                     how):
    cluster = Cluster(make_kvd, [memcached], "ab", secret=secret_file(tmp_path))
    secret_file(tmp_path, name="clients")
    monkeypatch.chdir(tmp_path)
    with pykvd.Client(address_of(cluster, how), secret_file="clients") as client:
        client.put_many(ITEMS)
        monkeypatch.chdir("/")
        secret_file(tmp_path, b"the secret that came next")
        restart_with(cluster, "ab")
        with pytest.raises(pykvd.Denied):
            client.get(key_of(client, "a"))

        secret_file(tmp_path, b"the secret that came next", "clients")
        time.sleep(KNOWN_DOWN)
        client.put_many(ITEMS)


def test_a_secret_that_is_still_good_outlasts_a_change_of_its_file(make_kvd, tmp_path):
    daemon = make_kvd({"listen": harness.free_endpoint(),
                       "auth.secret_file": secret_file(tmp_path)})
    with pykvd.Client(daemon.tcp, secret_file=secret_file(tmp_path, name="clients")) as client:
        secret_file(tmp_path, b"the secret that came next", "clients")
        daemon.restart()
        assert client.get("key") is None
