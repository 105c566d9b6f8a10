"""The disk tier on a disk that is slow, hangs, fails or is full."""

import asyncio
import concurrent.futures
import contextlib
import errno
import functools
import os
import signal
import subprocess
import time

import pytest

import harness
from disk_tier import KEYS, MIB, OLD, SIZE, cache_in, figure, fill, present, value_of
from python_package import pykvd
from small_disk import SmallDisk


@pytest.fixture
def make_troubled(make_kvd, tmp_path):
    """A cache whose disk hangs while .hung exists, and likewise for .failing and .slow."""
    def make(settings=None, keys=KEYS, **variables):
        hung, failing, slow = tmp_path / "hung", tmp_path / "failing", tmp_path / "slow"
        kvd = cache_in(make_kvd, tmp_path, settings, env={
            "LD_PRELOAD": harness.BUILD / "tests/hung_disk.so", "HUNG_DISK": hung,
            "FAILING_DISK": failing, "SLOW_DISK": slow, "ASAN_OPTIONS": "verify_asan_link_order=0",
            **variables})
        kvd.hung, kvd.failing, kvd.slow = hung, failing, slow
        with pykvd.Client(kvd.socket) as client:
            fill(client, keys)
        return kvd

    yield make
    (tmp_path / "hung").unlink(missing_ok=True)


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
def test_a_failing_or_full_disk_gives_misses_until_it_mends(make_troubled, number):
    kvd = make_troubled()
    kvd.failing.write_bytes(bytes(number))
    with pykvd.Client(kvd.socket) as client:
        assert present(client, OLD) == []
        fill(client, [f"lost{number}" for number in range(60)])
        assert kvd.stats()["disk_drops"] > 0 and os.strerror(number) in kvd.log()
        kvd.failing.unlink()
        fill(client, KEYS)
        assert present(client, KEYS) == KEYS


def test_a_stop_on_a_full_disk_gives_up_the_oldest_file_for_the_index(make_kvd, tmp_path):
    with contextlib.ExitStack() as stack:
        disk = SmallDisk(stack, tmp_path / "disk", "40M")
        kvd = cache_in(make_kvd, disk.path)
        with pykvd.Client(kvd.socket) as client:
            fill(client, KEYS)
        # After a restart no value is left to write, so the index is the first to find no room.
        kvd.restart()
        disk.fill()
        with pykvd.Client(kvd.restart().socket) as client:
            in_one_file = 2 * MIB // SIZE + 1
            assert len(present(client, KEYS)) == len(KEYS) - in_one_file


def test_the_tier_gives_room_to_a_storage_dir_on_its_full_disk(make_kvd, tmp_path):
    def is_stored(key):
        with contextlib.suppress(pykvd.Error):
            client.put(key, value_of(key))
            return True

    with contextlib.ExitStack() as stack:
        disk = SmallDisk(stack, tmp_path / "disk", "120M")
        kvd = cache_in(make_kvd, disk.path, {"storage.dir": disk.path / "data",
                                             "storage.sync": "shutdown", "workers": 1})
        with pykvd.Client(kvd.socket) as client:
            fill(client, KEYS)
        # The memory is now empty, so no put makes the tier write, and meet the full disk itself.
        kvd.restart()
        disk.fill()
        with pykvd.Client(kvd.socket) as client:
            for number in range(10):
                harness.wait_until(lambda: is_stored(f"later{number}"), "room for a put")
            assert "gives up its oldest file" in kvd.log()
            assert not client.exists(KEYS[0]) and len(present(client, KEYS)) > 0


def test_gets_share_a_load_and_their_lanes_do_not_wait_for_it(make_troubled):
    kvd = make_troubled()
    kvd.hung.touch()

    async def run():
        async with pykvd.AsyncClient(kvd.socket) as client:
            gets = [asyncio.ensure_future(client.get("key0")) for _ in range(4)]
            while (await client.stats())["disk_hits"] < len(gets):
                pass
            assert (await client.stat("key0")).size == SIZE and not any(get.done() for get in gets)
            kvd.hung.unlink()
            return await asyncio.gather(*gets)

    assert asyncio.run(asyncio.wait_for(run(), 20)) == [value_of("key0")] * 4
    assert kvd.stats()["disk_loads"] == 1


def test_a_hung_disk_gives_misses_and_holds_up_no_put(make_troubled):
    kvd = make_troubled()
    kvd.hung.touch()
    with pykvd.Client(kvd.socket) as client:
        assert client.get("key0") is None and "was not loaded within" in kvd.log()
        for number in range(200):
            client.put(f"later{number}", value_of("later"))
        assert client.get("later199") == value_of("later") and kvd.stats()["disk_drops"] > 100
        kvd.hung.unlink()
        assert present(client, OLD) == OLD[1:]


def get_alone(kvd, key):
    with pykvd.Client(kvd.socket) as client:
        try:
            return client.get(key)
        except pykvd.Error as error:
            return error


def test_a_load_outwaits_a_long_one_on_a_disk_that_works(make_troubled):
    kvd = make_troubled({"workers": 1}, OLD)
    large = value_of("large", 3 * MIB)
    kvd.ctl("put", "large", input=large)
    kvd.restart().slow.write_bytes(bytes(650))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(get_alone, kvd, "large")
        harness.wait_until(lambda: kvd.stats()["disk_hits"] == 1, "the first get")
        second = pool.submit(get_alone, kvd, "key0")
        assert first.result() == large
        kvd.slow.unlink()
        assert second.result() == value_of("key0") and kvd.stats()["disk_errors"] == 0


def test_loads_that_never_reach_a_hung_disk_fail_and_keep_their_keys(make_troubled):
    kvd = make_troubled({"memory": "48M", "workers": 1}, KEYS[:30])  # 21 loads fit, on 16 threads
    kvd.restart().hung.touch()
    with concurrent.futures.ThreadPoolExecutor(30) as pool:
        results = dict(zip(KEYS, pool.map(functools.partial(get_alone, kvd), KEYS[:30])))
    kvd.hung.unlink()
    failed = [key for key, result in results.items() if isinstance(result, pykvd.Error)]
    with pykvd.Client(kvd.socket) as client:
        assert len(failed) == 30 - 16 and present(client, KEYS[:30]) == failed


def test_loads_that_nobody_waits_for_are_not_read(make_troubled):
    kvd = make_troubled({"memory": "48M", "workers": 1}, KEYS[:30])
    kvd.restart().hung.touch()
    command = [harness.BUILD / "bin/kvctl", "-s", kvd.socket, "get"]
    getters = [subprocess.Popen([*command, key]) for key in KEYS[:30]]
    harness.wait_until(lambda: kvd.stats()["disk_hits"] == 30, "the gets")
    for getter in getters:
        getter.kill()
        getter.wait()
    harness.wait_until(lambda: kvd.stats()["sessions"] == 1, "the sessions' end")
    time.sleep(0.1)
    kvd.hung.unlink()
    with pykvd.Client(kvd.socket) as client:
        assert present(client, KEYS[29:30]) == KEYS[29:30]
    time.sleep(0.1)
    assert kvd.stats()["disk_loads"] <= 16 + 1


@pytest.mark.parametrize("mib, waiting", [(3, 3), (9, 0)])
def test_writes_to_a_hung_disk_keep_at_most_a_quarter_of_the_memory(make_troubled, mib, waiting):
    kvd = make_troubled({"memory": "20M", "workers": 4}, [])
    kvd.hung.touch()
    with pykvd.Client(kvd.socket) as client:
        for key in OLD:
            client.put(key, bytes(mib * MIB))
        assert figure(client, "disk_backlog_bytes") == waiting * MIB
        client.put("last", bytes(9 * MIB))


def test_a_stop_gives_up_on_a_disk_that_hangs_during_the_save(make_troubled):
    kvd = make_troubled(keys=OLD)
    kvd.slow.write_bytes(bytes(100))
    kvd.signal(signal.SIGTERM)
    time.sleep(0.5)
    kvd.hung.touch()
    hung_at = time.monotonic()
    assert kvd.wait() == 1 and "does not answer" in kvd.log()
    assert time.monotonic() - hung_at > 4.7  # the limit runs from the last progress


def test_a_file_system_without_o_direct_works(make_troubled):
    kvd = make_troubled(NO_DIRECT=1)
    with pykvd.Client(kvd.socket) as client:
        assert present(client, KEYS) == KEYS
    assert kvd.log().count("does not allow O_DIRECT") == 1
