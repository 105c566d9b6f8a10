"""Large puts into a cache wait their turn while other values under way take up its memory."""

import asyncio
import concurrent.futures
import signal
import time

import pytest

import harness
import raw_shm_client as raw
from python_package import pykvd

MIB = 1 << 20
MOST = 40 * MIB  # two such values do not fit in the cache together
STALL_S = 5

GRANTED, REFUSED, IN_LINE = (raw.OK, False), (raw.FULL, False), (raw.FULL, True)

over_each_link = pytest.mark.parametrize("link", ["socket", "tcp"])


@pytest.fixture
def cache(make_kvd):
    return make_kvd({"when_full": "evict", "listen": harness.free_endpoint()})


@pytest.fixture
def hog(cache):
    """A client whose upload has most of the memory, and goes no further unless told to."""
    with raw.RawShmClient(cache) as client:
        assert ask(client, MOST) == GRANTED
        yield client


@pytest.fixture
def in_background():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield pool.submit


def ask(client, size, may_wait=True):
    client.send(raw.reserve(size, may_wait))
    reply = client.receive()
    return reply[0], bool(reply[1] & raw.HELD)


def outcome(client, size):
    return harness.wait_until(lambda: (answer := ask(client, size)) != IN_LINE and answer)


def wait_for_line(cache, count=1):
    harness.wait_until(lambda: cache.stats()["waits_in_line"] >= count, "a put to wait in line")


def put(address, **options):
    with pykvd.Client(address, **options) as client:
        client.put("key", b"v" * MOST)
        return client.get("key") == b"v" * MOST


@over_each_link
@pytest.mark.parametrize("reads", [0, 50])
def test_more_clients_than_fit_at_once_are_all_served(cache, link, reads):
    cache.bench("-q", "--keys", "20K", "--value-size", "4000", "--duration", 0)
    report = harness.kvbench(getattr(cache, link), "--keys", 12, "--no-load", "--value-size", "10M",
                             "--threads", 12, "--depth", 2, "--reads", reads, "--ops", 96)
    assert report["errors"] == 0 and cache.stats()["rejected_full"] == 0


@over_each_link
@pytest.mark.parametrize("staged", [False, True])
def test_one_handle_does_not_wait_for_itself(cache, link, staged):
    with pykvd.Client(getattr(cache, link), timeout=harness.TIMEOUT) as client:
        value = bytearray(12 * MIB) if staged else client.allocate(12 * MIB)
        memoryview(value)[:] = bytes(range(256)) * (len(value) // 256)
        client.put_many({f"key{i}": value for i in range(40)})
        kept = list(client.keys())
        assert kept and all(client.get(key) == bytes(value) for key in kept)
    assert cache.stats()["waits_in_line"] > 0


@over_each_link
def test_a_keys_later_operations_stay_behind_a_put_that_waits(cache, hog, link):
    async def test():
        async with pykvd.AsyncClient(getattr(cache, link), timeout=harness.TIMEOUT) as client:
            await client.put("key", b"old")
            calls = asyncio.gather(client.put("key", b"v" * MOST), client.stat("key"),
                                   client.put("key", b"new"), client.get("key"))
            await asyncio.to_thread(wait_for_line, cache)
            hog.send(raw.release())
            first, seen, second, value = await calls
            assert (seen.version, seen.size, value) == (first, MOST, b"new") and second > first

    asyncio.run(test())


def test_a_line_that_moves_outlasts_every_timeout(cache, hog, in_background):
    puts = in_background(put, cache.socket, timeout=2)
    wait_for_line(cache)
    assert hog.share(0, MIB) == raw.OK
    for step in range(2 * (STALL_S + 1)):
        assert hog.status_of(raw.move(step * MIB, MIB, 0, MIB, 0)) == raw.OK
        time.sleep(0.5)
    assert not puts.done()
    hog.send(raw.release())
    assert puts.result()


def test_a_put_in_line_still_times_out_if_the_daemon_stops(cache, hog, in_background):
    puts = in_background(put, cache.socket, timeout=2)
    wait_for_line(cache)
    cache.signal(signal.SIGSTOP)
    with pytest.raises(pykvd.Error, match="no answer"):
        puts.result()


def test_a_stalled_line_refuses_and_says_why(cache, hog):
    cache.ctl("put", "key", "old")
    said = cache.ctl("put", "key", input=bytes(MOST), status=3).stderr
    assert b"stalled" in said and b"evict" not in said
    assert cache.ctl("get", "key").stdout == b"old"
    assert cache.stats()["rejected_full"] == 1


def test_a_value_larger_than_the_cache_is_refused_at_once(cache):
    said = cache.ctl("put", "key", input=bytes(64 * MIB), status=3).stderr
    assert b"too large for the cache" in said and b"evict" not in said
    assert cache.stats()["waits_in_line"] == 0


def test_a_smaller_value_does_not_pass_a_larger_one(cache, hog):
    with raw.RawShmClient(cache) as large, raw.RawShmClient(cache) as smaller:
        assert ask(large, MOST) == IN_LINE
        assert ask(smaller, MIB) == IN_LINE
        cache.ctl("put", "small values", "never wait")
        hog.send(raw.release())
        assert outcome(smaller, MIB) == GRANTED
        assert ask(large, MOST) == GRANTED


@pytest.mark.parametrize("how", ["releases", "hangs up", "asks for another size"])
def test_a_put_that_leaves_the_line_holds_nobody_up(cache, hog, how):
    with raw.RawShmClient(cache) as first, raw.RawShmClient(cache) as second:
        assert ask(first, MOST) == ask(second, MIB) == IN_LINE
        if how == "hangs up":
            first.link.close()
        else:
            first.send(raw.release() if how == "releases" else raw.reserve(MIB, True))
        assert outcome(second, MIB) == GRANTED
        hog.send(raw.release())
    harness.wait_until(lambda: cache.stats()["pins"] == 0, "all room to be given back")
    assert cache.stats()["rejected_full"] == 0


def test_a_client_that_does_not_offer_to_wait_is_refused_at_once(cache, hog):
    with raw.RawShmClient(cache) as client:
        assert ask(client, MOST, may_wait=False) == REFUSED


def test_a_store_that_rejects_has_no_line(make_kvd):
    store = make_kvd()
    with raw.RawShmClient(store) as first, raw.RawShmClient(store) as second:
        assert (ask(first, MOST), ask(second, MOST)) == (GRANTED, REFUSED)
        assert b"evict" in store.ctl("put", "key", input=bytes(MOST), status=3).stderr
