"""The disk tier in a running cache: what comes back, through every call, and after what."""

import contextlib
import functools
import os
import re
import shutil
import socket

import pytest

import harness
from behaviour_suite import stand_in
from disk_tier import KEYS, MIB, OLD, SIZE, cache_in, figure, fill, present, value_of
from python_package import pykvd

SAMPLE = harness.ROOT / "tests/data/tier-1"


def footprint(directory):
    total = 0
    for path in [directory, *directory.iterdir()]:
        with contextlib.suppress(FileNotFoundError):  # the oldest file may go meanwhile
            about = path.stat()
            total += max(about.st_size, about.st_blocks * 512)
    return total


@pytest.fixture
def make_cache(make_kvd, tmp_path):
    return functools.partial(cache_in, make_kvd, tmp_path)


@pytest.fixture
def cache(make_cache):
    """A cache with KEYS in it, of which OLD are on disk."""
    kvd = make_cache()
    with pykvd.Client(kvd.socket) as client:
        fill(client, KEYS)
    return kvd


@pytest.fixture(params=["shm", "tcp"])
def client(request, cache):
    with pykvd.Client(cache.socket if request.param == "shm" else cache.tcp) as client:
        yield client


def resident_bytes(kvd):
    with open(f"/proc/{kvd.pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.unsanitized
def test_ten_times_the_memory_reads_back_and_survives_a_restart(make_cache):
    keys = [f"block{number}" for number in range(1280)]
    kvd = make_cache({"memory": "128M", "disk.size": "2G"})
    with pykvd.Client(kvd.socket) as client:
        fill(client, keys, MIB)
        # A disk that stalls under other tests' load drops values, and must then count each.
        for _ in range(3):
            dropped = [key for key in keys if not client.exists(key)]
            assert len(dropped) <= figure(client, "disk_drops") < 64
            fill(client, dropped, MIB)
    for address in (kvd.socket, kvd.tcp):
        with pykvd.Client(address) as client:
            assert present(client, keys, MIB) == keys
    stats = kvd.stats()
    assert stats["disk_hits"] > 2000 and stats["disk_bytes_written"] <= 1280 * MIB
    assert stats["disk_used"] == stats["disk_bytes_written"] <= footprint(kvd.tier)
    assert resident_bytes(kvd) < (128 + 64) * MIB

    with pykvd.Client(kvd.restart().socket) as client:
        assert present(client, keys, MIB) == keys
    kvd.kill()
    shutil.rmtree(kvd.tier)


@pytest.mark.parametrize("size", [65_536, 70_000, 3 * MIB + 513])
def test_values_of_any_size_come_back_in_one_batch(make_cache, size):
    keys = [f"key{number}" for number in range(32 * MIB // size)]
    with pykvd.Client(make_cache().tcp) as client:
        fill(client, keys, size)
        # All at once, so that the values under way would more than fill the memory.
        for _ in range(3):
            assert [key for key, value in zip(keys, client.get_many(keys))
                    if value != value_of(key, size)] == []


def test_calls_that_need_no_bytes_do_not_read_the_disk(cache, client):
    info = client.stat("key0")
    assert info.size == SIZE and client.lookup_prefix(KEYS) == len(KEYS)
    assert sorted(client.keys()) == sorted(key.encode() for key in KEYS)
    with pytest.raises(pykvd.Error):
        client.put("key0", b"new", if_absent=True)
    with pytest.raises(pykvd.Error):
        client.put("key0", b"new", if_version=info.version + 1)
    with pytest.raises(pykvd.Error):
        client.incr("key0")
    client.put("key0", b"new", if_version=info.version)
    assert client.get("key0") == b"new" and client.delete("key1") and not client.exists("key1")
    client.touch("key2", 0.05)
    client.touch("key3", 1000)
    harness.wait_until(lambda: not client.exists("key2"), "the expiry")
    assert cache.stats()["disk_loads"] == 0

    value, info = client.get_with_info("key3")
    assert value == value_of("key3") and info.expires_at and cache.stats()["disk_hits"] == 1
    assert client.clear("key") == len(KEYS) - 2 and cache.stats()["disk_keys"] == 0


def test_ranges_and_pieces_come_from_the_disk(cache, client):
    part, first, second = bytearray(1000), bytearray(100_000), bytearray(SIZE - 100_000)
    client.get_into("key0", part, offset=200_000)
    client.get_into("key1", [first, second])
    assert part == value_of("key0")[200_000:201_000] and first + second == value_of("key1")
    assert cache.stats()["disk_hits"] == 2


def test_a_value_that_is_read_returns_to_memory_and_is_not_written_again(cache, client):
    assert present(client, KEYS) == KEYS
    before = cache.stats()
    assert present(client, ["key0"] * 3) == ["key0"] * 3
    assert cache.stats()["disk_loads"] <= before["disk_loads"] + 1
    assert present(client, KEYS * 2) == KEYS * 2
    assert cache.stats()["disk_bytes_written"] <= len(KEYS) * (SIZE + 4096)


def test_kvctl_gives_the_sizes_of_the_tier_with_units(cache):
    assert len(re.findall(rb"^disk_(used|limit) +\d+ \(.*M.*\)$", cache.ctl("stats").stdout,
                          re.MULTILINE)) == 2


def test_a_dump_has_the_values_on_disk(cache, make_kvd):
    other = make_kvd()
    other.ctl("load", input=cache.ctl("dump").stdout)
    with pykvd.Client(other.socket) as client:
        assert present(client, KEYS) == KEYS


def memcached_get(endpoint, key):
    host, port = endpoint.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(f"get {key}\r\n".encode())
        answer = connection.makefile("rb")
        head = answer.readline()
        if head == b"END\r\n":
            return None
        assert head.startswith(b"VALUE "), head
        return answer.read(int(head.split()[3]))


def flip_a_byte_in_each_page(directory):
    for path in directory.glob("*.values"):
        data = bytearray(path.read_bytes())
        data[::4096] = bytes(byte ^ 1 for byte in data[::4096])
        with path.open("r+b") as file:
            file.write(data)


def test_the_memcached_protocol_reads_from_the_disk_and_misses_what_is_damaged(make_cache):
    endpoint = harness.free_endpoint()
    kvd = make_cache({"memcached.listen": endpoint})
    with pykvd.Client(kvd.socket) as client:
        fill(client, KEYS)
    assert memcached_get(endpoint, "key0") == value_of("key0") and kvd.stats()["disk_hits"] == 1
    flip_a_byte_in_each_page(kvd.tier)
    assert memcached_get(endpoint, "key1") is None


def test_a_full_tier_keeps_to_its_size_and_keeps_leased_and_new_values(make_cache):
    kvd = make_cache({"disk.size": "32M"})
    later = [f"later{number}" for number in range(250)]
    with pykvd.Client(kvd.socket) as client:
        fill(client, KEYS)
        assert client.lookup_prefix(KEYS[:3], lease=30) == 3
        for key in later:
            fill(client, [key])
            assert footprint(kvd.tier) <= 32 * MIB
        assert present(client, KEYS) == KEYS[:3] and all(client.exists_many(later[-100:]))
    kvd.stop()
    assert footprint(kvd.tier) <= 32 * MIB


def test_a_value_on_disk_costs_at_most_64_bytes_beside_its_key(make_cache):
    kvd = make_cache({"memory": "4M", "workers": 1, "disk.size": "256M", "disk.min_value": "8K"})
    kvd.bench("--key-size", 16, "--keys", 20_000, "--value-size", "8K", "--ttl", "1h",
              "--duration", 0)
    stats = kvd.stats()
    assert stats["disk_keys"] > 10_000
    fixed = 3 * 65536  # the unused ends of the log's open segments
    assert (stats["memory_index"] + stats["memory_log"] - fixed) / stats["keys"] <= 64 + 16


def test_values_in_gpu_memory_go_to_disk_and_back(make_cache):
    kvd = make_cache({"memory": "8M", "gpu.memory": "8M"}, env=stand_in())
    with pykvd.Client(kvd.socket) as client:
        fill(client, KEYS)
        assert present(client, KEYS) == KEYS
    assert kvd.stats()["gpu_used"] > 4 * MIB and kvd.stats()["disk_hits"] > 40


def test_a_restart_keeps_versions_and_expiry_with_other_workers_and_another_size(cache):
    with pykvd.Client(cache.socket) as client:
        client.delete("key0")
        client.put("key1", b"small")
        client.touch("key2", 1000)
        before = list(map(client.stat, KEYS[2:]))
    cache.settings.update({"workers": 3, "disk.size": "100M"})
    with pykvd.Client(cache.restart().socket) as client:
        assert list(map(client.stat, KEYS[2:])) == before and present(client, KEYS) == KEYS[2:]


def test_a_kill_brings_nothing_back_and_only_its_own_files_are_removed(cache):
    others = ["notes", "kvd-tier-1.values", "kvd-tier-0000000000000001.values.copy"]
    for name in others:
        (cache.tier / name).write_text("mine")
    cache.restart().ctl("del", "key0")
    cache.kill()
    assert cache.start().stats()["keys"] == 0
    assert sorted(os.listdir(cache.tier)) == sorted(others)


@pytest.mark.parametrize("sync", ["always", "shutdown"])
def test_beside_storage_dir_a_restart_keeps_all_and_a_kill_nothing_old(make_cache, tmp_path, sync):
    kvd = make_cache({"storage.dir": tmp_path / "data", "storage.sync": sync})
    with pykvd.Client(kvd.socket) as client:
        fill(client, KEYS)
        client.put("small", b"1")
    with pykvd.Client(kvd.restart().socket) as client:
        assert client.get("small") == b"1" and present(client, KEYS) == KEYS
        client.delete("key0")
        client.put("small", b"2")
    kvd.restart().kill()
    with pykvd.Client(kvd.start().socket) as client:
        assert client.get("small") == b"2" and "key0" not in present(client, KEYS)


@pytest.mark.parametrize("obstacle", ["manifest", "port", "port without storage"])
def test_a_start_that_fails_keeps_the_tier(make_cache, tmp_path, obstacle):
    kvd = make_cache({} if "without" in obstacle else {"storage.dir": tmp_path / "data"})
    with pykvd.Client(kvd.socket) as client:
        fill(client, KEYS)
    kvd.stop()
    if obstacle == "manifest":
        manifest = tmp_path / "data/manifest"
        sound = manifest.read_bytes()
        manifest.write_bytes(bytes(len(sound)))
        kvd.refused()
        manifest.write_bytes(sound)
    else:
        host, port = kvd.tcp.split("/")[-1].split(":")[-2:]
        with socket.create_server((host, int(port))):
            kvd.refused()
    with pykvd.Client(kvd.start().socket) as client:
        assert present(client, KEYS) == KEYS


def test_a_run_without_the_tier_makes_it_start_empty(make_cache, tmp_path):
    kvd = make_cache({"storage.dir": tmp_path / "data"})
    with pykvd.Client(kvd.socket) as client:
        fill(client, KEYS)
    with_tier = dict(kvd.settings)
    kvd.settings.update({"disk.dir": None, "disk.size": None})
    kvd.restart().ctl("put", "key0", "new")
    kvd.settings = with_tier
    assert kvd.restart().ctl("get", "key0").stdout == b"new"
    assert "storage.dir is not as it was" in kvd.log()


def test_a_learner_gets_the_values_on_disk_and_a_routed_front_serves_them(make_managed, tmp_path):
    cluster = make_managed(sync="second", settings={"memory": "16M", "when_full": "evict",
                                                    "disk.size": "128M", "cluster.lease": "3s"})
    endpoint = harness.free_endpoint()
    cluster.add("a", {"disk.dir": tmp_path / "tier-a"})
    cluster.start("a")
    with cluster.client() as client:
        fill(client, KEYS)
    cluster.add("b", {"disk.dir": tmp_path / "tier-b", "memcached.listen": endpoint})
    cluster.start("b")
    stats = cluster.stats_of("b")
    # Nothing paces the copy, so a slow disk may have made the learner drop a few.
    kept = len(KEYS) - stats["disk_drops"] - cluster.stats_of("a")["disk_drops"]
    assert stats["keys"] + stats["backup_keys"] >= kept > len(KEYS) // 2
    assert sum(memcached_get(endpoint, key) == value_of(key) for key in OLD) >= kept - 80
    cluster["a"].stop()
    with cluster.client(cluster["b"].tcp) as client:
        assert len(present(client, KEYS)) >= kept - cluster.stats_of("b")["disk_drops"]


def cut_each_file(directory):
    for path in directory.glob("*.values"):
        os.truncate(path, 4096)


@pytest.mark.parametrize("damage, said", [(flip_a_byte_in_each_page, "fails its checksum"),
                                          (cut_each_file, "cannot read")])
def test_a_damaged_value_is_a_miss(cache, client, damage, said):
    damage(cache.tier)
    assert present(client, OLD) == [] and not any(client.exists_many(OLD))
    assert said in cache.log() and cache.stats()["disk_errors"] >= len(OLD)


@pytest.mark.parametrize("offset", [0, 9, 30, 200, None])
def test_a_damaged_index_only_loses_keys(cache, offset):
    cache.stop()
    index = bytearray((cache.tier / "kvd-tier.index").read_bytes())
    if offset is None:
        del index[1000:]
    else:
        index[offset] ^= 1
    (cache.tier / "kvd-tier.index").write_bytes(index)
    assert cache.start().stats()["keys"] == 0 and "kvd-tier.index" in cache.log()


def test_a_directory_that_vanishes_costs_values_and_nothing_else(cache):
    shutil.rmtree(cache.tier)
    later = [f"later{number}" for number in range(100)]
    with pykvd.Client(cache.socket) as client:
        fill(client, later)
        assert 0 < len(present(client, later)) < len(later)
    assert "has dropped a value" in cache.log()
    cache.stop()
    assert "is not saved" in cache.log()


@pytest.mark.parametrize("settings, said", [({"when_full": "reject"}, 'when_full = "evict"'),
                                            ({"disk.size": None}, "set disk.size"),
                                            ({"disk.dir": None}, "set disk.dir")])
def test_settings_that_cannot_work_are_refused(make_cache, settings, said):
    assert said in make_cache(settings, start=False).refused()


def test_the_directory_is_locked(make_cache):
    make_cache()
    assert "in use by another kvd" in make_cache(start=False).refused()


def test_a_tier_of_format_1_opens(make_cache, tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "tier")
    kvd = make_cache({"disk.size": "16M", "disk.min_value": "8K"})
    with pykvd.Client(kvd.socket) as client:
        assert sorted(client.keys()) == [b"expiring", b"plain"]
        assert client.get("plain") == b"plain " * 1500
        value, info = client.get_with_info("expiring")
        assert value == b"expiring " * 1000 and info.expires_at == 4102444800
