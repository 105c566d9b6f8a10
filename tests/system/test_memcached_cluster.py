"""The memcached front on a member of a fixed or a managed cluster serves all the cluster's keys.

An exchange ends with a read of one fixed key. In the fixed cluster that key is not b's, so b is the
member that these tests stop or kill.
"""

import concurrent.futures
import re
import signal
import struct
import threading

import pymemcache
import pytest

import harness
import memcached_binary as binary
import test_memcached_binary_differential as binary_script
import test_memcached_differential as text_script
from clusters import Cluster, secret_file
from memcached_client import Client, exchange, found, store
from test_memcached import check_one_client_wins_each_recache
from test_memcached_tools import tool

ROUNDS = 10
KEYS = [b"key-%d" % number for number in range(300)]


def give_front(node):
    node.port = harness.free_port()
    node.settings["memcached.listen"] = f"127.0.0.1:{node.port}"
    return node


@pytest.fixture
def fixed(make_kvd, memcached, tmp_path):
    cluster = Cluster(make_kvd, [memcached], secret=secret_file(tmp_path), start=False)
    cluster.nodes["a"].settings["workers"] = 2
    for node in cluster.nodes.values():
        give_front(node).start()
    cluster.wait_until_whole()
    return cluster


def start_managed(make_managed, settings=None):
    cluster = make_managed(settings=settings)
    for name in "abc":
        give_front(cluster.add(name))
    return cluster.start()


def value_of(key):
    """Sizes that fit in a get's share of a round, that need more, and that take the bulk path."""
    size = [10, 10, 600, 10, 4096, 10, 10, 4097, 10, 70_000][int(key.split(b"-")[1]) % 10]
    return (key * size)[:size]


def fill(node):
    stored = exchange(node, *(store(key, value_of(key)) for key in KEYS))
    assert stored == b"STORED\r\n" * len(KEYS)


def get_all(node):
    return exchange(node, b"get %s\r\n" % b" ".join(KEYS))


def keys_of(cluster, name):
    return cluster.ctl("keys", "--node", name).stdout.split()


def check_same_as_memcached(node, memcached):
    for module, client in (text_script, Client), (binary_script, binary.Client):
        script = module.Script(1)
        with client(memcached.port) as theirs, client(node.port) as ours:
            servers = module.Server(theirs), module.Server(ours)
            for number in range(ROUNDS):
                commands = script.round()
                expected, got = (server.play(commands, script.split) for server in servers)
                assert got == expected, f"round {number} of {module.__name__}"
        for server in memcached, node:
            assert exchange(server, b"flush_all\r\n") == b"OK\r\n"


def check_all_members_serve_all_keys(cluster):
    a, b, c = cluster.nodes.values()
    fill(a)
    assert all(keys_of(cluster, name) for name in "abc")
    assert get_all(b) == b"".join(found(key, value_of(key)) for key in KEYS) + b"END\r\n"
    listing = exchange(c, b"lru_crawler metadump all\r\n")
    assert sorted(re.findall(rb"key=(\S+) .* size=(\d+)", listing)) == sorted(
        (key, b"%d" % len(value_of(key))) for key in KEYS)
    assert exchange(c, b"stats cachedump 1 70\r\n").count(b"ITEM") == 70

    assert exchange(b, b"flush_all 1000\r\n", b"mg key-1\r\n") == b"OK\r\nHD\r\n"
    assert exchange(b, b"flush_all\r\n") == b"OK\r\n"
    assert get_all(a) == b"END\r\n"
    fill(c)
    assert exchange(a, b"flush_all 1\r\n") == b"OK\r\n"
    harness.wait_until(lambda: not cluster.ctl("keys").stdout, "the delayed flush_all")


def check_updates_are_atomic(cluster):
    count = 30
    nodes = [*cluster.nodes.values()] * 2
    exchange(nodes[0], store(b"sum", b"0"), store(b"log", bytes(4050)))
    commands = (b"incr sum 1 noreply\r\n" + store(b"log", b"x", b"append")) * count
    with concurrent.futures.ThreadPoolExecutor(len(nodes)) as pool:
        answers = list(pool.map(lambda node: exchange(node, commands), nodes))
    assert answers == [b"STORED\r\n" * count] * len(nodes)
    total = count * len(nodes)
    assert exchange(nodes[1], b"get sum log\r\n") == (
        found(b"sum", b"%d" % total) + found(b"log", bytes(4050) + b"x" * total) + b"END\r\n")


def test_every_member_of_a_fixed_cluster_serves_all_keys(fixed):
    check_all_members_serve_all_keys(fixed)
    check_updates_are_atomic(fixed)


def test_one_client_of_a_member_wins_each_recache(fixed):
    check_one_client_wins_each_recache(fixed.nodes["a"])


def test_a_member_without_keys_shows_the_slab_class_that_lists_the_clusters(fixed):
    exchange(fixed.nodes["a"], store(b"only", b"x"))
    for node in fixed.nodes.values():
        assert b"STAT items:1:number " in exchange(node, b"stats items\r\n")
        assert b"STAT active_slabs 1\r\n" in exchange(node, b"stats slabs\r\n")
        assert b"ITEM only " in exchange(node, b"stats cachedump 1 0\r\n")


def test_clients_that_fill_sessions_max_do_not_keep_out_the_members_own_front(fixed):
    a = fixed.nodes["a"]
    a.settings["sessions.max"] = 1
    a.restart()
    fill(a)


def test_a_managed_cluster_answers_as_one_memcached_through_any_member(make_managed, memcached):
    # The lease is long, so that a busy machine causes no failover.
    cluster = start_managed(make_managed, {"cluster.lease": "3s"})
    check_same_as_memcached(cluster["b"], memcached)
    check_all_members_serve_all_keys(cluster)
    check_updates_are_atomic(cluster)
    for protocol in "-a", "-b":
        assert "All tests passed" in tool("memccapable", protocol, "-t", 30, "-h", "127.0.0.1",
                                          "-p", cluster["a"].port)


def test_a_hung_member_delays_only_the_connections_that_ask_for_its_keys(fixed):
    a, b, c = fixed.nodes.values()
    fill(c)
    far, *others = keys_of(fixed, "b")
    near = keys_of(fixed, "a") + keys_of(fixed, "c")
    exchange(c, store(far, b"1"))
    b.signal(signal.SIGSTOP)
    with Client(c.port) as reader, Client(c.port) as updater, Client(c.port) as lister:
        reader.send(b"get %s %s\r\n" % (others[0], near[0]))
        updater.send(b"incr %s 1\r\n" % far)
        lister.send(b"stats cachedump 1 0\r\n")
        assert exchange(c, *(b"gat 0 %s\r\nget %s\r\n" % (key, key) for key in near)) == b"".join(
            (found(key, value_of(key)) + b"END\r\n") * 2 for key in near)
        b.signal(signal.SIGCONT)
        assert reader.exchange() == b"".join(
            found(key, value_of(key)) for key in (others[0], near[0])) + b"END\r\n"
        assert updater.exchange() == b"2\r\n"
        assert lister.exchange().count(b"ITEM") == len(KEYS)

        # The node must stop cleanly with all of these under way.
        b.signal(signal.SIGSTOP)
        reader.send(b"get %s\r\n" % far)
        updater.send(b"incr %s 1\r\n" % far)
        lister.send(b"flush_all\r\n")
        harness.wait_until(lambda: exchange(c, b"stats\r\n").count(b"cmd_flush 1"), "the flush")
        c.stop()


def test_a_dead_members_keys_give_errors_that_name_it(fixed):
    a, b, _ = fixed.nodes.values()
    fill(a)
    lost, near = keys_of(fixed, "b")[0], keys_of(fixed, "c")[0]
    hit = found(near, value_of(near))
    error = rb"SERVER_ERROR node b [^\r\n]+\r\n"
    b.kill()

    with Client(a.port) as client:
        # A get ends at the key that fails, and the commands behind it are answered.
        answer = client.exchange(b"get %s %s %s\r\n" % (near, lost, b" ".join(KEYS)),
                                 b"get %s\r\n" % near)
        assert re.fullmatch(re.escape(hit) + error + re.escape(hit) + b"END\r\n", answer)
        for command in (b"get %s\r\n", b"mg %s v q\r\n", b"incr %s 1\r\n", b"delete %s\r\n",
                        store(b"%s", b"x"), store(b"%s", bytes(5000))):
            assert re.fullmatch(error, client.exchange(command % lost)), command[:20]
    with binary.Client(a.port) as client:
        failed, served = client.exchange(binary.packet(binary.GETKQ, lost),
                                         binary.timed(binary.GATKQ, near, 0))
        assert failed.result > binary.NO_MEMORY and failed.value.startswith(b"node b ")
        assert (served.extras, served.value) == (struct.pack(">I", 0), value_of(near))
    assert re.search(rb"ERROR the listing is incomplete: node b .*<closed>\Z",
                     exchange(a, b"stats cachedump 1 0\r\n"), re.DOTALL)
    assert re.fullmatch(error + b"END\r\n", exchange(a, b"flush_all\r\nget %s\r\n" % near))

    b.start()
    harness.wait_until(lambda: exchange(a, store(lost, b"x")) == b"STORED\r\n", "b's return")


def test_pymemcache_carries_on_through_a_death_a_join_and_a_removal(make_managed):
    cluster = start_managed(make_managed)
    values = {key: value_of(key) for key in KEYS}
    rounds = []
    stopping = threading.Event()

    def connect():
        return pymemcache.Client(("127.0.0.1", cluster["b"].port), default_noreply=False,
                                 no_delay=True, timeout=harness.TIMEOUT)

    def write(client, key, value):
        """Only a write that was on its way to the dead member may fail."""
        try:
            client.set(key, value)
        except pymemcache.MemcacheServerError as error:
            assert b"may or may not have taken effect" in error.args[0]
            write(client, key, value)

    def load():
        client = connect()
        while not stopping.is_set():
            key = KEYS[len(rounds) % len(KEYS)]
            values[key] = b"%d" % len(rounds) + value_of(key)
            write(client, key, values[key])
            some = KEYS[len(rounds) % 13::13] + [key]
            assert client.get_many(some) == {key: values[key] for key in some}
            rounds.append(key)
        client.close()

    def advance():
        goal = len(rounds) + 30
        harness.wait_until(lambda: len(rounds) >= goal or running.done(), "the load to go on")

    fill(cluster["b"])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(load)
        try:
            advance()
            cluster["c"].kill()
            advance()
            give_front(cluster.add("d")).start()
            harness.wait_until(lambda: cluster.stats_of("d")["gets"] > 0 or running.done(),
                               "the front to read from the new member")
            cluster.ctl("cluster", "remove", "c", "--force", "--yes")
            advance()
        finally:
            stopping.set()
        running.result()
    assert get_all(cluster["d"]) == b"".join(map(found, KEYS, values.values())) + b"END\r\n"
