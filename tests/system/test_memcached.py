"""The memcached protocol as applications use it."""

import functools
import json
import random
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pymemcache
import pymemcache.serde
import pytest

import harness
from memcached_client import Client, exchange, found, serve, store

END_OF_9999 = 253402300799


@pytest.fixture
def server(make_kvd):
    return serve(make_kvd)


@pytest.fixture
def client(server):
    with Client(server.port) as connected:
        yield connected


def in_parallel(server, count, work):
    """Runs work(client, number) on this many connections at once."""
    admitted = threading.Barrier(count, timeout=60)

    def run(number):
        with Client(server.port) as client:
            assert client.exchange() == b""
            admitted.wait()
            return work(client, number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_pymemcache(server):
    cache = pymemcache.Client(("127.0.0.1", server.port), serde=pymemcache.serde.pickle_serde,
                              default_noreply=False, timeout=harness.TIMEOUT)
    many = {f"key{i}": {"number": i, "text": "x" * (i * 30)} for i in range(300)}
    assert cache.set_many(many) == []
    assert cache.get_many([*many, "absent"]) == many
    assert not cache.add("key1", 1) and cache.replace("key1", b"b")
    assert cache.append("key1", b"c") and cache.prepend("key1", b"a")
    value, unique = cache.gets("key1")
    assert value == b"abc"
    assert cache.cas("key1", 10, unique) and not cache.cas("key1", 11, unique)
    assert (cache.incr("key1", 5), cache.decr("key1", 20), cache.get("key1")) == (15, 0, 0)
    assert cache.touch("key1", -1) and cache.get("key1") is None
    assert cache.delete("key2") and not cache.delete("key2")
    with pytest.raises(pymemcache.MemcacheServerError, match="too large"):
        cache.set("big", bytes(2 << 20))
    assert cache.stats()[b"get_hits"] == 302
    assert cache.stats("settings")[b"item_size_max"] == 1 << 20
    assert cache.flush_all() and cache.get("key3") is None
    cache.quit()


@pytest.mark.parametrize("size", [0, 10, 4096, 4097, 5 << 20])
def test_values_and_expiry_cross_between_protocols(make_kvd, size):
    server = serve(make_kvd, {"memcached.max_value": "8M"})
    value = random.Random(size).randbytes(size)

    start = time.time()
    assert exchange(server, store(b"ours", value, exptime=5000)) == b"STORED\r\n"
    assert server.ctl("get", "ours").stdout == value
    stat = json.loads(server.ctl("stat", "--json", "ours").stdout)
    assert start + 4999 < stat["expires_at_ms"] / 1000 < time.time() + 5001
    assert exchange(server, b"mg ours c\r\n") == b"HD c%d\r\n" % int(stat["version"])

    server.ctl("put", "theirs", "--ttl", "5000", input=value)
    assert exchange(server, b"get theirs\r\n") == found(b"theirs", value) + b"END\r\n"
    assert 4900 < int(exchange(server, b"mg theirs t\r\n")[4:]) <= 5000


def test_counters_cross_between_protocols(server, client):
    assert client.exchange(store(b"n", b"100") + b"decr n 1\r\n") == b"STORED\r\n99\r\n"
    assert server.ctl("incr", "n", 2).stdout == b"101\n"
    assert client.exchange(b"incr n 1\r\n") == b"102\r\n"


def test_keys_expire(client):
    client.exchange(store(b"brief", b"1", exptime=1) + store(b"kept", b"1", exptime=1000)
                    + store(b"dated", b"1", exptime=int(time.time()) + 1)
                    + store(b"counted", b"1") + b"ma counted T1\r\nincr counted 100\r\n")
    harness.wait_until(lambda: client.exchange(b"get brief kept dated counted\r\n")
                       == found(b"kept", b"1") + b"END\r\n")


@pytest.mark.parametrize("expiry", [2**31, 2**32 - 1, 2**32, 2**32 + 1, 2**63 - 1])
def test_expiry_after_2038_is_kept(server, client, expiry):
    old = store(b"k", b"1")
    commands = [store(b"k", b"1", name, expiry) for name in (b"set", b"add")] + [
        b"set k 0 %d 5000\r\n%s\r\n" % (expiry, bytes(5000)),
        old + store(b"k", b"1", b"replace", expiry)] + [text % expiry for text in (
            old + b"touch k %d\r\n", old + b"gat %d k\r\n", old + b"gats %d k\r\n",
            old + b"mg k T%d\r\n", old + b"md k I T%d\r\n", old + b"ma k T%d\r\n",
            b"ms k 1 T%d\r\n1\r\n", b"mg k N%d\r\n", b"ma k N%d\r\n")]
    for command in commands:
        client.exchange(b"delete k\r\n" + command)
        stat = json.loads(server.ctl("stat", "--json", "k").stdout)
        assert stat["expires_at_ms"] == min(expiry, END_OF_9999) * 1000, command[:60]
    assert abs(int(client.exchange(b"mg k t\r\n")[4:]) + time.time()
               - min(expiry, END_OF_9999)) < 100
    assert client.exchange(store(b"k", b"1", exptime=1000) + b"mg k R%d\r\n" % expiry) == (
        b"STORED\r\nHD W\r\n")


def test_every_negative_expiry_has_passed(client):
    for expiry in -1, -2**31 - 1, 1 - 2**32, -2**63:
        assert client.exchange(store(b"k", b"1", exptime=expiry) + b"get k\r\n") == (
            b"STORED\r\nEND\r\n")


def test_flush_that_is_due_after_2038_takes_nothing_now(client):
    client.exchange(store(b"k", b"1"))
    # The fourth is 2**64 ns away.
    for due in 2**31, 2**32, 2**63 - 1, int(time.time() + 2**64 / 1e9):
        assert client.exchange(b"flush_all %d\r\n" % due) == b"OK\r\n"
        time.sleep(0.05)
        assert client.exchange(b"mg k\r\n") == b"HD\r\n"


def test_first_word_of_the_version_is_the_protocols_level(client):
    own = harness.run("kvd", "--version").stdout.split()[1]
    assert client.exchange(b"version\r\n") == b"VERSION 1.6.18 kvd-%s\r\n" % own
    stats = client.stats()
    assert (stats["version"], stats["kvd_version"]) == ("1.6.18", own.decode())


def test_delayed_flush_takes_what_was_stored_until_then(client):
    keys = [b"key%d" % i for i in range(20)]
    start = time.monotonic()
    client.exchange(b"flush_all 2\r\n" + b"".join(store(key, b"1") for key in keys))
    harness.wait_until(lambda: client.exchange(b"get %s\r\n" % b" ".join(keys)) == b"END\r\n")
    assert time.monotonic() - start > 1.9


def test_later_flush_replaces_a_delayed_one(client):
    client.exchange(b"flush_all 1\r\nflush_all 1000\r\n" + store(b"a", b"1"))
    time.sleep(1.3)
    assert client.exchange(b"mg a\r\n") == b"HD\r\n"


def test_flush_takes_every_key(server, client):
    server.bench("--keys", 50000, "--duration", 0)
    assert client.exchange(b"flush_all\r\n") == b"OK\r\n"
    assert server.ctl("keys").stdout == b""


def test_hit_flag_follows_its_own_gets(client):
    assert client.exchange(store(b"a", b"1") + b"mg a h u\r\nmg a h\r\nmg a h\r\n"
                           + store(b"a", b"2") + b"mg a h\r\n").split(b"\r\n") == [
        b"STORED", b"HD h0", b"HD h0", b"HD h1", b"STORED", b"HD h0", b""]


def test_values_flags_and_marks_survive_a_restart(make_kvd, tmp_path):
    server = serve(make_kvd, {"storage.dir": tmp_path, "storage.sync": "always"})
    large = bytes(100000)
    exchange(server, b"ms a 1 F7\r\n1\r\nincr a 1\r\nmd a I\r\nmg a\r\n" + store(b"b", large))
    server.kill()
    assert exchange(server.start(), b"mg a f v\r\nget b\r\n") == (
        b"VA 1 f7 Z X\r\n2\r\n" + found(b"b", large) + b"END\r\n")


def test_full_store_refuses_and_keeps_the_old_value(make_kvd):
    server = serve(make_kvd, {"memory": "16M"})
    with Client(server.port) as client:
        client.exchange(store(b"kept", b"old"))
        replies = client.exchange(*(store(b"key%d" % i, bytes(1 << 20)) for i in range(20)))
        assert replies.endswith(b"SERVER_ERROR out of memory storing object\r\n")
        assert client.exchange(store(b"kept", bytes(1 << 20)) + b"get kept\r\n") == (
            b"SERVER_ERROR out of memory storing object\r\n" + found(b"kept", b"old") + b"END\r\n")


def test_cache_evicts(make_kvd):
    server = serve(make_kvd, {"memory": "16M", "when_full": "evict"})
    with Client(server.port) as client:
        assert client.exchange(*(store(b"key%d" % i, bytes(100000)) for i in range(400))) == (
            b"STORED\r\n" * 400)
        harness.wait_until(lambda: int(client.stats()["evictions"]) > 200)


def test_no_increment_is_lost(server, client):
    client.exchange(store(b"n", b"0"))
    replies = in_parallel(server, 8, lambda client, _: client.exchange(b"incr n 1\r\n" * 500))
    assert sorted(map(int, b"".join(replies).split())) == list(range(1, 4001))


def test_increments_mix_with_native_ones(server, client):
    client.exchange(store(b"n", b"0"))
    native = threading.Thread(target=lambda: [server.ctl("incr", "n") for _ in range(20)])
    native.start()
    count = 20
    while native.is_alive():
        count += len(client.exchange(b"incr n 1\r\n" * 100).split())
    assert client.exchange(b"incr n 0\r\n") == b"%d\r\n" % count


def test_no_append_is_lost(server, client):
    def parts(number):
        return [b"%d:%03d:%s," % (number, i, b"x" * 40) for i in range(100)]

    client.exchange(store(b"log", b""))
    in_parallel(server, 6, lambda client, number: client.exchange(
        *(store(b"log", part, b"append") for part in parts(number))))
    log = re.findall(rb"\d:\d+:x+,", client.exchange(b"get log\r\n"))
    for number in range(6):
        assert [part for part in log if part.startswith(b"%d:" % number)] == parts(number)


def test_cas_lets_one_writer_win(server, client):
    def count_up(client, _):
        wins = 0
        while wins < 50:
            _, _, unique, value = client.exchange(b"mg n c v\r\n").split()
            value = b"%d" % (int(value) + 1)
            wins += client.exchange(
                b"cas n 0 0 %d %s\r\n%s\r\n" % (len(value), unique[1:], value)) == b"STORED\r\n"

    client.exchange(store(b"n", b"0"))
    in_parallel(server, 4, count_up)
    assert client.exchange(b"get n\r\n") == found(b"n", b"200") + b"END\r\n"


def check_one_client_wins_each_recache(server):
    """The keys are missing at first, and then stale. The flag T makes a get an update."""
    keys = [b"key%d" % i for i in range(200)]

    def get_all(flags, client, number):
        gets = (b"mg %s %s\r\n" % (key, flags[number % len(flags)]) for key in keys)
        return client.exchange(b"".join(gets)).splitlines()

    for flags in [b"N100"], [b"N100"], [b"s", b"T100"], [b"h", b"T100", b"v"]:
        replies = in_parallel(server, 6, functools.partial(get_all, flags))
        heads = ([line for line in lines if line] for lines in replies)
        assert [sum(b"W" in line for line in lines) for lines in zip(*heads)] == [1] * len(keys)
        exchange(server, *(b"md %s I\r\n" % key for key in keys))


def test_one_client_wins_each_recache(server):
    check_one_client_wins_each_recache(server)


def test_append_gets_through_a_stream_of_sets(server, client):
    done = threading.Event()

    def work(client, number):
        while number > 0 and not done.is_set():
            client.exchange(b"set hot 0 0 1 noreply\r\nx\r\n" * 2000)
        try:
            return client.exchange(store(b"hot", bytes(5000), b"append") * 100)
        finally:
            done.set()

    client.exchange(store(b"hot", b"x"))
    assert in_parallel(server, 4, work)[0] == b"STORED\r\n" * 100


def test_writes_show_in_the_order_sent(server, client):
    """The keys lie at different workers, and a reader must never see a later write alone."""
    keys = [b"key%d" % i for i in range(8)]
    writes = b"".join(store(key, b"%d" % i) for i in range(300) for key in keys)
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(exchange, server, writes)
        while not writer.done():
            seen = [int(client.exchange(b"mg %s v\r\n" % key).split()[-1].replace(b"EN", b"-1"))
                    for key in reversed(keys)]
            assert seen == sorted(seen)
        assert writer.result() == b"STORED\r\n" * 2400


def test_a_get_that_creates_its_key_writes_before_a_later_set(make_kvd):
    with Client(serve(make_kvd, {"workers": 1}).port) as client:
        client.exchange(b"mg first N30\r\nms second 1\r\nx\r\n")
        first, second = re.findall(rb"c(\d+)", client.exchange(b"mg first c\r\nmg second c\r\n"))
    assert int(first) < int(second)


def test_reads_of_changing_sizes_are_whole_and_never_go_back(server, client):
    def value(i):
        return b"%04d" % i * (3000 if i % 2 else 1)

    def work(client, number):
        if number == 0:
            client.exchange(*(store(b"k", value(i)) for i in range(1, 600)))
            return
        values = client.exchange(b"mg k v\r\n" * 600).split(b"\r\n")[1::2]
        assert values == [value(i) for i in sorted(int(each[:4]) for each in values)]

    client.exchange(store(b"k", value(0)))
    in_parallel(server, 3, work)


def test_many_pipelines_share_the_smallest_rings(make_kvd):
    def work(client, number):
        values = {b"%d:%d" % (number, i): bytes([i]) * size
                  for i, size in enumerate([10, 4096, 3000, 4097] * 10)}
        stores = b"".join(store(key, value) for key, value in values.items())
        gets = b"get %s\r\n" % b" ".join(values)
        answers = b"".join(found(key, value) for key, value in values.items()) + b"END\r\n"
        assert client.exchange(stores + gets * 3) == b"STORED\r\n" * 40 + answers * 3

    # Rings are smallest where sessions.memory is nearly used up, or there are many workers.
    in_parallel(serve(make_kvd, {"sessions.memory": "2M", "workers": 4}), 12, work)


def test_a_value_that_fits_a_connections_buffer_needs_no_spare_session_memory(make_kvd, tmp_path):
    config = tmp_path / "kvd.conf"
    config.write_text("")
    server = serve(functools.partial(make_kvd, args=["-c", config]))
    value = b"v" * 5000
    with Client(server.port) as client:
        assert client.exchange() == b""
        config.write_text("sessions.memory = 256K")
        assert "not reloaded" not in server.reload()
        assert "sessions.memory" in server.ctl("stats", status=None).stderr.decode()
        assert client.exchange(store(b"k", value) + b"get k\r\n") == (
            b"STORED\r\n" + found(b"k", value) + b"END\r\n")


def test_stats_describe_the_server(server, client):
    client.exchange(store(b"a", b"12345") + b"get a\r\n")
    with Client(server.port) as other:
        other.exchange(b"get a\r\n")
        stats = client.stats()
        addresses = [value for name, value in client.stats(b"conns").items() if ":addr" in name]
        assert sorted(addresses) == sorted("tcp:%s:%d" % each.socket.getsockname()
                                           for each in (client, other))
    expected = {"pid": server.pid, "threads": 2, "limit_maxbytes": 64 << 20, "curr_items": 1,
                "total_items": 1, "bytes": 6, "get_hits": 2, "curr_connections": 2}
    assert {name: int(stats[name]) for name in expected} == expected
    assert client.stats(b"settings")["tcpport"] == str(server.port)
    assert client.stats(b"slabs")["1:used_chunks"] == "1"

    assert client.exchange(b"stats reset\r\n") == b"RESET\r\n"
    stats = client.stats()
    assert (stats["get_hits"], stats["total_items"], stats["curr_items"]) == ("0", "0", "1")


def test_too_little_memory_for_the_lanes_stops_the_start(make_kvd):
    """The first workers' lanes fit. glibc spoils freed memory, so that a use of them shows."""
    kvd = make_kvd({"memcached.listen": harness.free_endpoint(), "workers": 4,
                    "sessions.memory": "256K"}, env={"MALLOC_PERTURB_": 165}, start=False)
    assert ("memcached.listen: sessions.memory is too small for the lanes between 4 workers; "
            "raise it, or lower workers") in kvd.refused()


def test_connections_count_against_sessions_max(make_kvd):
    server = serve(make_kvd, {"sessions.max": 2})
    with Client(server.port) as first:
        with Client(server.port) as second:
            assert first.exchange(b"") == second.exchange(b"") == b""
            with Client(server.port) as third:
                assert third.read() == b"ERROR Too many open connections\r\n<closed>"
            server.ctl("ping", status=3)
        harness.wait_until(lambda: server.ctl("ping", status=None).returncode == 0)
        assert first.stats()["rejected_connections"] == "1"


def test_client_that_stops_sending_still_gets_its_answers(client):
    value = bytes(500000)
    client.send(store(b"a", value) + b"get a\r\n" * 20)
    client.socket.shutdown(socket.SHUT_WR)
    assert client.read() == b"STORED\r\n" + (found(b"a", value) + b"END\r\n") * 20 + b"<closed>"


def test_clients_that_never_read_or_finish_harm_no_other(make_kvd):
    server = serve(make_kvd, {"sessions.memory": "16M"})
    value = bytes(1 << 20)
    exchange(server, store(b"big", value))
    stalled = [Client(server.port) for _ in range(12)]
    try:
        for number, each in enumerate(stalled):
            each.exchange(b"")
            each.send(b"get big\r\n" * 1000 if number % 2 else b"set half 0 0 1000000\r\nabc")
        assert exchange(server, store(b"small", b"1")) == b"STORED\r\n"
        assert server.stats()["sessions_memory"] <= 16 << 20
        assert exchange(server, store(b"big", value) + b"get big\r\n") == (
            b"STORED\r\n" + found(b"big", value) + b"END\r\n")
        server.wait_for_log("it stalled in the middle of a large request")
    finally:
        for each in stalled:
            each.socket.close()
    harness.wait_until(lambda: server.stats()["sessions_memcached"] == 0)
    harness.wait_until(lambda: server.stats()["pins"] == 0)


def test_a_wait_for_memory_does_not_count_as_a_stall(make_kvd):
    server = serve(make_kvd, {"sessions.memory": "16M", "workers": 1, "memcached.max_value": "8M"})
    request = store(b"big", bytes(5 << 20))
    with Client(server.port) as hog, Client(server.port) as waiter:
        hog.send(request[:100])
        harness.wait_until(lambda: server.stats()["sessions_memory"] > 5 << 20)
        waiter.send(request[:100])
        for _ in range(5):
            hog.send(b"x")
            time.sleep(0.45)
        hog.socket.close()
        time.sleep(0.2)
        assert waiter.exchange(request[100:]) == b"STORED\r\n"


def test_value_beyond_the_buffers_gets_an_error(make_kvd):
    server = serve(make_kvd, {"sessions.memory": "8M", "memcached.max_value": "8M"})
    server.ctl("put", "big", input=bytes(5 << 20))
    assert exchange(server, store(b"a", bytes(5 << 20)) + b"get big\r\nmg big s\r\n") == (
        b"SERVER_ERROR out of memory storing object\r\n"
        b"SERVER_ERROR out of memory writing get response\r\nHD s5242880\r\n")
    assert exchange(server, b"get big a\r\n") == (
        b"SERVER_ERROR out of memory writing get response\r\n<closed>")
    assert "raise sessions.memory" in server.log()


def test_idle_connection_gives_its_buffers_back(server, client):
    client.exchange(b"")
    idle = server.stats()["sessions_memory"]
    client.exchange(store(b"a", bytes(1 << 20)) + b"get a\r\n")
    harness.wait_until(lambda: server.stats()["sessions_memory"] < idle + (1 << 19))


def test_junk_and_endless_lines_end_only_their_own_connection(server, client):
    assert exchange(server, b"get " + b"a " * (3 << 20)) == b"<closed>"
    server.wait_for_log("its command line is too long")
    for seed in range(20):
        with Client(server.port) as junk:
            junk.send(random.Random(seed).randbytes(20000))
    assert client.exchange(store(b"a", b"1")) == b"STORED\r\n"


def test_daemon_stops_cleanly_under_load(server):
    def work(client, number):
        text = store(b"k", bytes(50000)) + b"get k\r\nappend k 0 0 1\r\nx\r\nstats\r\nflush_all\r\n"
        for turn in range(100000):
            if client.exchange(text * 5).endswith(b"<closed>"):
                return
            if number == 0 and turn == 5:
                server.signal(signal.SIGTERM)

    in_parallel(server, 4, work)
    assert server.wait() == 0
