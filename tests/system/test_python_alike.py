"""What the blocking client and the asyncio client must do alike. Each test runs on both."""

import asyncio
import datetime
import inspect
import os
import struct
import time
from collections.abc import AsyncIterator

import pytest

import behaviour_suite
import harness
import memcached_client
import relay
from clusters import Cluster
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

KEYS = [f"key{number}" for number in range(40)]


class Awaited:
    """An AsyncClient, or its iterator of keys, behind blocking calls."""

    def __init__(self, target, loop):
        self.target, self.loop = target, loop

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            result = getattr(self.target, name)(*arguments, **keywords)
            if isinstance(result, AsyncIterator):
                return Awaited(result, self.loop)
            return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

        return call

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.loop.run_until_complete(self.target.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(params=["Client", "AsyncClient"])
def connect(request):
    def connect(address, timeout=60, **more):
        client = getattr(pykvd, request.param)(address, timeout=timeout, **more)
        clients.append(client if request.param == "Client" else Awaited(client, loop))
        return clients[-1]

    clients, loop = [], asyncio.new_event_loop()
    yield connect
    for client in clients:
        client.close()
    loop.close()


@pytest.fixture
def client(connect, kvd):
    return connect(kvd.socket)


@pytest.fixture
def cluster(make_kvd, memcached):
    cluster = Cluster(make_kvd, [memcached])
    cluster.wait_until_whole()
    return cluster


def kinds(results):
    return [type(result) for result in results]


def test_the_clients_and_a_batch_take_the_same_arguments():
    def calls(kind):
        return {name: inspect.signature(call).parameters
                for name, call in inspect.getmembers(kind, callable) if not name.startswith("_")}

    blocking, asynchronous = calls(pykvd.Client), calls(pykvd.AsyncClient)
    del asynchronous["connect"]
    for polling in ("submit", "poll", "fileno"):  # The event loop does these for AsyncClient.
        del blocking[polling]
    assert blocking == asynchronous
    assert calls(pykvd.Batch) == {name: parameters for name, parameters in blocking.items()
                                  if "key" in parameters and name != "node_of"}


@pytest.mark.parametrize("size", [0, 100, 300_000])
def test_a_get_gives_the_info_of_its_value(client, size):
    value, buffer, expires_at = os.urandom(size), bytearray(size), 4_000_000_000.123
    version = client.put("key", value, flags=2**32 - 1, expires_at=expires_at)
    info = pykvd.Info(size, version, expires_at, 2**32 - 1)
    assert client.get_with_info("key") == (value, info) and client.stat("key") == info
    assert client.get_many_with_info(["none", "key"]) == [None, (value, info)]
    assert client.get_into_with_info("key", buffer) == (size, info) and buffer == value
    assert client.get_into_with_info("key", buffer, offset=size // 2) == (size // 2, info)
    assert client.get_with_info("none") is None is client.get_into_with_info("none", buffer)


def test_memcacheds_clients_see_the_flags(connect, make_kvd):
    kvd = memcached_client.serve(make_kvd)
    connect(kvd.socket).put("key", b"x", flags=77)
    with memcached_client.Client(kvd.port) as other:
        other.send(b"get key\r\n")
        assert other.read(b"END\r\n") == b"VALUE key 77 1\r\nx\r\n"


def test_touch_and_incr_take_times_and_know_versions(client):
    moment = datetime.datetime(2100, 1, 1, tzinfo=datetime.timezone.utc)
    number, version = client.incr_with_version("n", 5, expires_at=moment)
    assert number == 5 and client.stat("n") == (1, version, moment.timestamp(), 0)
    with pytest.raises(pykvd.VersionMismatch):
        client.touch("n", None, if_version=version + 1)
    assert client.touch("n", expires_at=4e9, if_version=version)
    assert client.stat("n") == (1, version, 4e9, 0)
    assert not client.touch("none", 1, if_version=version)
    client.put("past", b"", expires_at=time.time() - 60)
    assert not client.exists("past")


def test_batches_take_conditions(client):
    a, b = client.put_many({"a": b"1", "b": b"1"}, if_absent=True, flags=3, expires_at=4e9)
    with pytest.raises(pykvd.Exists) as caught:
        client.put_many({"b": b"2", "c": b"2"}, if_absent=True)
    assert caught.value.key == b"b" and client.get_many(["b", "c"]) == [b"1", b"2"]
    assert client.stat("b") == (1, b, 4e9, 3)

    results = client.put_many({"a": b"3", "b": b"3", "d": b"3"}, if_version=[a, b + 1, None],
                              keep_ttl=True, return_exceptions=True)
    assert kinds(results) == [int, pykvd.VersionMismatch, int]
    assert client.stat("a") == (1, results[0], 4e9, 0)
    assert kinds(client.put_many({"a": b"4", "e": b"4"}, if_present=True,
                                 return_exceptions=True)) == [int, pykvd.NotFound]
    stale, *others = client.delete_many(["a", "b", "e"], if_version={"b": b, "a": a, "e": a},
                                        return_exceptions=True)
    assert isinstance(stale, pykvd.VersionMismatch) and others == [True, False]


def test_a_batch_mixes_calls_and_can_run_again(client):
    buffer = bytearray(2)
    batch = (pykvd.Batch().put("key", b"abcd", if_absent=True).get_into("key", buffer, offset=1)
             .incr("n", 2).get("none").touch("key", 60).exists("key"))
    assert len(batch) == 6 and client.run(batch)[1:] == [2, 2, None, True, True]
    assert buffer == b"bc"
    with pytest.raises(pykvd.Exists):
        client.run(batch)
    refusal, *others = client.run(batch, return_exceptions=True)
    assert isinstance(refusal, pykvd.Exists) and others == [2, 6, None, True, True]
    assert client.run(pykvd.Batch()) == []


def test_a_returned_failure_does_not_hold_the_buffer(client):
    client.put("key", b"too long")
    buffer = bytearray(1)
    error, = client.get_many_into({"key": buffer}, return_exceptions=True)
    buffer.extend(bytes(error.needed - 1))
    assert client.get_into("key", buffer) == 8


def test_wrong_arguments_change_nothing(client):
    two = {"a": b"", "b": b""}
    for error, text, call in [
            (TypeError, "needs ttl or expires_at", lambda: client.touch("a")),
            (ValueError, "not both", lambda: client.put("a", b"", ttl=1, expires_at=4e9)),
            (ValueError, "not both", lambda: client.put("a", b"", keep_ttl=True, expires_at=4e9)),
            (ValueError, "above 0", lambda: client.put("a", b"", expires_at=0)),
            (OverflowError, "32 bits", lambda: client.put("a", b"", flags=2**32)),
            (OverflowError, "negative", lambda: client.put("a", b"", flags=-1)),
            (ValueError, "1 versions for 2", lambda: client.put_many(two, if_version=[None])),
            (ValueError, "lacks the key 'b'", lambda: client.put_many(two, if_version={"a": None})),
            (TypeError, "for each key", lambda: client.put_many(two, if_version=5)),
            (TypeError, "encode", lambda: client.run(pykvd.Batch().incr("a").put("b", "text"))),
            (pykvd.InvalidArgument, "no node 'z'", lambda: client.ping(node="z"))]:
        with pytest.raises(error, match=text):
            call()
    assert client.stats()["keys"] == 0


def test_listing_and_clearing(client):
    keys = {b"a/%d" % number for number in range(2500)}
    client.put_many(dict.fromkeys([*keys, b"b"], b""))
    assert sorted(client.keys("a/")) == sorted(keys)
    assert client.clear("a/") == len(keys) and list(client.keys()) == [b"b"]
    client.close()
    with pytest.raises(pykvd.InvalidArgument, match="closed"):
        client.ping()


def test_nodes_and_their_counters(connect, cluster):
    client = connect(cluster.address)
    client.put_many(dict.fromkeys(KEYS, b""))
    assert [(node.name, node.cluster, node.transport, node.workers, node.error)
            for node in client.nodes()] == [(name, "blue", "tcp", 1, None) for name in "abc"]
    assert client.nodes(ping=False) == client.nodes()
    owners = [client.node_of(key) for key in KEYS]
    assert [client.stats(node=name)["keys"] for name in "abc"] == [*map(owners.count, "abc")]
    counters = client.counters()
    assert counters["keys"] == (len(KEYS), "gauge") and counters["puts"] == (len(KEYS), "total")
    assert counters["uptime_seconds"].kind == "peak"
    assert counters["uptime_seconds"].value <= max(client.stats(node=name)["uptime_seconds"]
                                                   for name in "abc")


def test_a_node_says_why_it_is_reached_over_tcp(connect, make_kvd):
    kvd = make_kvd({"listen": harness.free_endpoint(), "rdma.enable": False})
    asked, = connect(kvd.tcp).nodes()
    chosen, = connect(kvd.settings["listen"]).nodes()
    assert (asked.transport, asked.fallback, asked.rails, asked.epoch) == ("tcp", "", 0, 0)
    assert chosen.transport == "tcp" and "rdma://" in chosen.fallback


def test_sessions_and_samples_show_another_clients_work(connect, kvd):
    client, others = connect(kvd.socket), [pykvd.Client(kvd.tcp) for _ in range(20)]
    assert client.sample("hot") == {}
    others[0].get_many(["hot", "cold", "hot"])
    assert client.sample("hot") == {b"hot": 2}
    over_tcp = [session for session in client.sessions() if session.transport == "tcp"]
    assert sorted(session.ops >= 3 for session in over_tcp) == [False] * 19 + [True]
    assert {(session.node, session.user, session.is_member, session.address.split(":")[0])
            for session in over_tcp} == {(client.node_of("hot"), "", False, "127.0.0.1")}
    with pytest.raises(pykvd.InvalidArgument, match="no node 'z'"):
        client.sessions(node="z")


def test_a_managed_cluster_is_changed(connect, make_managed):
    cluster = make_managed(settings={"cluster.lease": "3s"}).start()
    client = connect(cluster.tcp, secret_file=cluster.secret)
    for wrong in (lambda: client.cluster_set_replicas(4), lambda: client.cluster_set_lease(0.01)):
        with pytest.raises(pykvd.InvalidArgument):
            wrong()
    with pytest.raises(OverflowError):
        client.cluster_set_replicas(2**32 + 1)
    with pytest.raises(pykvd.NotFound):
        client.cluster_remove("z")

    client.cluster_remove("c")
    assert cluster["c"].wait() == 0
    client.cluster_set_replicas(1)
    cluster.wait_until_healthy()
    client.cluster_set_lease(0.5)
    harness.wait_until(lambda: client.cluster().lease_ms == 500)
    assert client.cluster().replicas == 1 and client.nodes()[0].epoch > 0

    cluster["b"].kill()
    harness.wait_until(lambda: client.stats(node="a")["cluster_peers_down"], "b to be missed")
    with pytest.raises(pykvd.VersionMismatch):
        client.cluster_remove_dead("b")
    client.cluster_remove_dead("b", most_lost=client.cluster().members[1].sole_copies)
    harness.wait_until(lambda: [member.name for member in client.cluster().members] == ["a"])


def test_a_node_that_is_down_costs_only_its_own_keys(connect, cluster):
    client = connect(cluster.address)
    client.put_many(dict.fromkeys(KEYS, b"x"))
    keys = sorted(KEYS, key=client.node_of)
    owners = [client.node_of(key) for key in keys]
    cluster.nodes["b"].stop()
    harness.wait_until(lambda: isinstance(client.nodes()[1].error, pykvd.Unavailable))
    client.ping(node="c")

    with pytest.raises(pykvd.Unavailable):
        client.get_many(keys)
    for call, argument, kind in [
            (client.get_many, keys, bytes), (client.get_many_with_info, keys, tuple),
            (client.get_many_into, {key: bytearray(1) for key in keys}, int),
            (client.exists_many, keys, bool), (client.delete_many, keys, bool),
            (client.put_many, dict.fromkeys(keys, b"y"), int)]:
        results = call(argument, return_exceptions=True)
        assert kinds(results) == [pykvd.Unavailable if name == "b" else kind for name in owners]
        assert results[owners.index("b")].key == keys[owners.index("b")].encode()

    with pytest.raises(pykvd.Unavailable):
        client.count_prefix(keys)
    assert client.count_prefix(keys, stop_at_unavailable=True) == owners.count("a")
    with pytest.raises(pykvd.TooLarge):
        client.count_prefix(["k" * 513], stop_at_unavailable=True)

    scan = client.keys()
    assert {next(scan).decode() for _ in range(owners.count("a"))} == set(keys[:owners.count("a")])
    with pytest.raises(pykvd.Unavailable):
        next(scan)
    of_c = sorted(key.encode() for key in keys if client.node_of(key) == "c")
    assert sorted(client.keys(node="c")) == of_c
    assert sorted(client.keys(of_c[0], node="c")) == [k for k in of_c if k.startswith(of_c[0])]
    with pytest.raises(pykvd.Unavailable, match="node b is down"):
        next(client.keys(node="b"))
    with pytest.raises(pykvd.InvalidArgument, match="members are a, b, c"):
        next(client.keys(node="z"))

    with pytest.raises(pykvd.Unavailable) as caught:
        client.clear("")
    assert caught.value.deleted == sum(map(owners.count, "ac"))
    assert [client.stats(node=name)["keys"] for name in "ac"] == [0, 0]


def test_counting_can_stop_at_a_silent_node(connect, kvd):
    client = connect(kvd.socket, timeout=1)
    client.put("key", b"")
    behaviour_suite.pause(kvd)
    assert client.count_prefix(["key"], stop_at_unavailable=True) == 0


def test_lookups_find_what_is_there_and_count_the_leading_keys(client, kvd):
    client.put_many({"a": b"", "b": b"", "d": b""})
    assert client.lookup("a") and not client.lookup("c", lease=1)
    assert client.lookup_many("abcd"[n] for n in range(4)) == [True, True, False, True]
    assert client.lookup_prefix(["a", b"b", "c", "d"], lease=datetime.timedelta(seconds=2)) == 2
    assert client.lookup_prefix([]) == 0
    with pytest.raises(TypeError):
        client.lookup_prefix(["a", 1])
    with pytest.raises(pykvd.TooLarge):
        client.lookup_prefix(["a" * 513])
    found, refusal = client.lookup_many(["a", "a" * 513], return_exceptions=True)
    assert found is True and isinstance(refusal, pykvd.TooLarge) and refusal.key == b"a" * 513
    assert "512" in str(refusal) and client.lookup_many([]) == []
    kvd.kill()
    assert client.lookup_prefix(["a"]) == 0
    with pytest.raises(pykvd.Unavailable):
        client.lookup_many(["a"])


def test_no_key_behind_a_gap_gets_a_lease(connect, make_kvd):
    kvd = make_kvd({"when_full": "evict"})
    client = connect(kvd.socket)
    client.put_many(dict.fromkeys("abde", bytes(1 << 16)))
    assert client.lookup_prefix(list("abcde"), lease=30) == 2
    assert kvd.stats()["lookup_leases"] == 2


def test_a_listed_key_that_is_too_long_is_refused(connect, make_kvd):
    """The relay joins two keys into one, which fits the reply and no buffer for a key."""
    def join(data):
        return data.replace(struct.pack("<H", 300) + b"k", struct.pack("<H", 602) + b"k", 1)

    kvd = make_kvd({"listen": harness.free_endpoint(), "workers": 1})
    connect(kvd.socket).put_many({"k" * 300: b"", "k" * 299 + "2": b""})
    with relay.Relay(kvd.settings["listen"], relay.both_ways(downward=join)) as between:
        scan = connect("tcp://" + between.endpoint).keys()
        for _ in range(2):
            with pytest.raises(pykvd.Error, match="malformed list of keys"):
                next(scan)


@pytest.mark.parametrize("call", ["lookup_many", "lookup_prefix"])
def test_a_lease_keeps_a_key_through_a_flood(connect, make_kvd, call):
    client = connect(make_kvd({"memory": "32M", "workers": 1, "when_full": "evict"}).socket)
    value = bytes(1 << 18)
    client.put_many({"leased": value, "used": value})
    getattr(client, call)(["leased"], lease=30)
    getattr(client, call)(["used"])
    for number in range(1000):
        client.put(str(number), value)
        client.lookup_many([str(number)] * 3)
    assert client.exists_many(["leased", "used"]) == [True, False]
