"""kvctl dump and load, between real daemons."""

import gzip
import json
import random

import harness
from clusters import Cluster

SAMPLE = (harness.ROOT / "tests/data/version-1.dump").read_bytes()
KEYS = 20000


def details(kvd, key):
    found = json.loads(kvd.ctl("stat", "-e", key, "--json").stdout)
    return found["size"], found["flags"], found["expires_at_ms"]


def filled(kvd):
    kvd.bench("-q", "--keys", KEYS, "--value-size", "24-200", "--duration", 0)
    return kvd


def test_stored_dump_loads_and_survives_another_round(kvd, make_kvd):
    assert b"left out 1 that had expired" in kvd.ctl("load", input=SAMPLE).stderr
    copy = make_kvd()
    copy.ctl("load", input=kvd.ctl("dump").stdout)
    for store in (kvd, copy):
        assert store.stats()["keys"] == 4
        assert store.ctl("get", "greeting").stdout == b"hello"
        assert details(store, "empty") == (0, 0, None)
        assert details(store, r"\x00\n\xff") == (4, 2**32 - 1, None)
        assert details(store, "lasts") == (10, 7, 4102444800000)


def test_values_of_every_size_move_to_a_cluster_and_back(make_kvd, memcached):
    source, last = (make_kvd({"memory": "128M"}) for _ in range(2))
    generator = random.Random(3)
    large = {f"large:{size}": generator.randbytes(size)
             for size in (4095, 4096, 4097, 300 << 10, 17 << 20, (17 << 20) + 1)}
    for key, value in large.items():
        source.ctl("put", key, "--ttl", "1h", input=value)
    dump = filled(source).ctl("dump")
    assert b"dumped %d keys" % (KEYS + len(large)) in dump.stderr

    cluster = Cluster(make_kvd, [memcached], "ab")
    assert b"loaded %d keys" % (KEYS + len(large)) in cluster.ctl("load", input=dump.stdout).stderr
    assert last.ctl("load", "-q", input=cluster.ctl("dump").stdout).stderr == b""
    assert last.stats()["keys"] == KEYS + len(large)
    assert last.stats()["data_bytes"] == source.stats()["data_bytes"]
    for key, value in large.items():
        assert last.ctl("get", key).stdout == value
        assert details(last, key) == details(source, key)
    for key in (b"%016d" % number for number in range(0, KEYS, KEYS // 5)):
        assert last.ctl("get", key).stdout == source.ctl("get", key).stdout


def test_dump_loads_back_into_the_same_daemon_after_a_clear(make_kvd):
    kvd = make_kvd({"workers": 1})
    kvd.bench("-q", "--keys", 100000, "--duration", 0)
    dump = kvd.ctl("dump").stdout
    kvd.ctl("clear", "--yes")
    kvd.ctl("load", input=dump)
    assert kvd.stats()["keys"] == 100000


def test_empty_store_makes_a_dump_that_loads(kvd):
    assert b"loaded 0 keys" in kvd.ctl("load", input=kvd.ctl("dump").stdout).stderr


def test_cut_or_damaged_dump_loads_only_what_verifies(kvd, make_kvd):
    dump = filled(kvd).ctl("dump").stdout
    middle = len(dump) // 2
    flipped = dump[:middle] + bytes([dump[middle] ^ 1]) + dump[middle + 1:]
    for broken, complaint in ((dump[:middle], b"cut off"), (flipped, b"damaged")):
        target = make_kvd()
        assert complaint in target.ctl("load", "--check", input=broken, status=3).stderr
        assert target.stats()["keys"] == 0
        errors = target.ctl("load", input=broken, status=3).stderr
        loaded = target.stats()["keys"]
        assert complaint in errors and errors.endswith(b"so far: %d\n" % loaded)
        assert 0 < loaded < 0.6 * KEYS


def test_other_input_is_named_and_needs_no_daemon():
    nowhere = f"tcp://{harness.free_endpoint()}"
    for data, complaint in ((b"", b"empty"), (b"key,value\n", b"not a dump"),
                            (gzip.compress(SAMPLE), b"zcat"), (SAMPLE[:-1], b"cut off")):
        assert complaint in harness.kvctl(nowhere, "load", "--check", input=data, status=3).stderr
    assert b"verified 5 keys" in harness.kvctl(nowhere, "load", "--check", input=SAMPLE).stderr


def test_load_overwrites_unless_told_not_to(kvd):
    kvd.ctl("put", "greeting", "newer")
    assert b"left 1 alone" in kvd.ctl("load", "--if-absent", input=SAMPLE).stderr
    assert kvd.ctl("get", "greeting").stdout == b"newer"
    kvd.ctl("load", input=SAMPLE)
    assert kvd.ctl("get", "greeting").stdout == b"hello"


def test_load_into_a_small_store_stops_and_says_why(kvd, make_kvd):
    kvd.ctl("put", "large", input=bytes(20 << 20))
    small = make_kvd({"memory": "16M", "workers": 1})
    errors = small.ctl("load", input=kvd.ctl("dump").stdout, status=3).stderr
    assert b'"large"' in errors and b"stopped early" in errors


def test_dump_with_a_node_down_fails_and_never_passes_for_whole(make_kvd, memcached):
    cluster = Cluster(make_kvd, [memcached], "ab")
    cluster.bench("--keys", 5000, "--duration", 0)
    cluster.nodes["b"].kill()
    dump = cluster.ctl("dump", status=3)
    assert b"incomplete" in dump.stderr
    assert b"cut off" in cluster.ctl("load", "--check", input=dump.stdout, status=3).stderr


def test_dump_and_keys_reach_the_nodes_after_one_that_is_down(make_kvd, memcached, kvd):
    cluster = Cluster(make_kvd, [memcached], "abcd")
    cluster.bench("--keys", 2000, "--duration", 0)
    keys = {name: set(cluster.ctl("keys", "--node", name).stdout.splitlines()) for name in "abcd"}
    assert [len(keys[name]) for name in "abcd"] == [cluster.stats_of(n)["keys"] for n in "abcd"]
    cluster.nodes["a"].stop()
    cluster.nodes["c"].kill()

    listed, dump = cluster.ctl("keys", status=3), cluster.ctl("dump", status=3)
    for errors in (listed.stderr, dump.stderr):
        assert b"node a is down" in errors and b"lacks keys of nodes a, c" in errors
    assert set(listed.stdout.splitlines()) == keys["b"] | keys["d"]
    assert b"cut off" in kvd.ctl("load", input=dump.stdout, status=3).stderr
    assert set(kvd.ctl("keys").stdout.splitlines()) == keys["b"] | keys["d"]

    kvd.ctl("clear", "--yes")
    kvd.ctl("load", input=cluster.ctl("dump", "--node", "d").stdout)
    assert set(kvd.ctl("keys").stdout.splitlines()) == keys["d"]
    for command in ("keys", "dump"):
        assert b"node c is down" in cluster.ctl(command, "--node", "c", status=3).stderr
        unknown = cluster.ctl(command, "--node", "z", status=2)
        assert b"no member" in unknown.stderr and unknown.stdout == b""
