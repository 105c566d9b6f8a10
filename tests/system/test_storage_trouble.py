"""A disk that is too small, is filled by another program, or hangs, with the real daemon."""

import contextlib
import http.client
import random
import re
import resource
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import harness
import pytest
from python_package import pykvd
from small_disk import SmallDisk

MIB = 1 << 20
MODES = ["always", "second", "shutdown"]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as exits:
        yield exits


@pytest.fixture
def on_small_disk(stack, make_kvd, tmp_path):
    def start(size, sync, settings=()):
        disk = SmallDisk(stack, tmp_path / "disk", size)
        kvd = make_kvd({"storage.dir": disk.path / "data", "storage.sync": sync, **dict(settings)})
        kvd.disk = disk
        return kvd

    return start


def value_of(key, size=1000):
    return random.Random(key).randbytes(size)


def put_until_refused(kvd, prefix, size=1000, **options):
    """Returns the keys that were stored."""
    stored = []
    with pykvd.Client(kvd.socket) as client:
        for start in range(0, 100000, 50):
            keys = [f"{prefix}{number}" for number in range(start, start + 50)]
            results = client.put_many({key: value_of(key, size) for key in keys},
                                      return_exceptions=True, **options)
            refusals = [each for each in results if isinstance(each, Exception)]
            stored += [key for key, each in zip(keys, results) if not isinstance(each, Exception)]
            assert all("disk" in str(each) for each in refusals)
            if len(refusals) == len(keys):
                return stored
    raise AssertionError("the disk never filled")


def check_holds_only(kvd, keys, size=1000):
    with pykvd.Client(kvd.socket) as client:
        assert client.get_many(keys) == [value_of(key, size) for key in keys]
    assert kvd.stats()["keys"] == len(keys)


def wait_until_writes_resume(kvd):
    harness.wait_until(lambda: kvd.stats()["storage_full"] == 0, "room on the disk")
    kvd.bench("--keys", 100, "--value-size", 1000, "--duration", 0)


@pytest.mark.parametrize("sync", MODES)
@pytest.mark.parametrize("size", [1000, 100000])
def test_a_write_that_could_not_be_kept_is_refused_when_it_is_made(on_small_disk, sync, size):
    kvd = on_small_disk("16m", sync)
    keys = put_until_refused(kvd, "first", size)
    assert len(keys) * size > 6 * MIB
    assert "make room" in kvd.log()
    # A compaction that was under way may have made a little room since.
    for attempt in range(10):
        if is_full := kvd.stats()["storage_full"] == 1:
            break
        keys += put_until_refused(kvd, f"again{attempt}-", size)
    assert is_full

    keys += put_until_refused(kvd.restart(), "second", size)
    kvd.ctl("del", keys.pop(0))
    check_holds_only(kvd.restart(), keys, size)


@pytest.mark.parametrize("sync", MODES)
def test_another_program_takes_neither_the_data_nor_the_way_out(on_small_disk, sync):
    kvd = on_small_disk("24m", sync)
    keys = [f"key{number}" for number in range(5000)]
    with pykvd.Client(kvd.socket) as client:
        client.put_many({key: value_of(key) for key in keys})
    kvd.disk.fill()
    keys += put_until_refused(kvd, "more")
    kvd.stop()
    kvd.disk.fill()
    check_holds_only(kvd.start(), keys)

    kvd.ctl("clear", "--yes")
    wait_until_writes_resume(kvd)
    assert kvd.restart().stats()["keys"] == 100


@pytest.mark.parametrize("sync", MODES)
def test_writes_resume_when_another_program_makes_room(on_small_disk, sync):
    kvd = on_small_disk("12m", sync)
    kvd.disk.filler.write_bytes(bytes(8 * MIB))
    put_until_refused(kvd, "key")
    kvd.disk.filler.unlink()
    wait_until_writes_resume(kvd)
    assert "has room again" in kvd.log()


def test_a_disk_full_of_expired_keys_comes_free(on_small_disk):
    kvd = on_small_disk("16m", "second")
    kvd.bench("--keys", 1000, "--key-size", 10, "--value-size", 1000, "--duration", 0)
    put_until_refused(kvd, "brief", ttl=3)
    wait_until_writes_resume(kvd)


def test_overwrites_never_fill_a_disk_that_holds_the_live_data(on_small_disk):
    kvd = on_small_disk("24m", "second", {"workers": 4})
    kvd.bench("--keys", 10000, "--value-size", 1000, "--reads", 0, "--ops", 100000, "--verify")
    assert kvd.stats()["rejected_disk"] == 0 and kvd.stats()["compactions"] > 8


def test_full_disk_fails_a_write_that_must_evict(on_small_disk):
    kvd = on_small_disk("48m", "always", {"workers": 1, "memory": "16M", "when_full": "evict"})
    kvd.bench("--keys", "100K", "--key-size", 100, "--value-size", 60, "--duration", 0)
    kvd.disk.fill()
    refused = kvd.stats()["rejected_disk"]
    assert b"disk" in kvd.ctl("put", "large", input=bytes(14 * MIB), status=3).stderr
    assert kvd.stats()["rejected_disk"] == refused + 1


@pytest.fixture
def hanging(make_kvd, tmp_path):
    """A kvd with "always", some synced keys, and a disk that hangs while its .flag exists."""
    port = harness.free_port()
    flag = tmp_path / "hung"
    kvd = make_kvd({"storage.dir": tmp_path / "data", "storage.sync": "always", "workers": 1,
                    "listen": harness.free_endpoint(), "metrics.listen": f"127.0.0.1:{port}"},
                   env={"LD_PRELOAD": harness.BUILD / "tests/hung_disk.so", "HUNG_DISK": flag,
                        "ASAN_OPTIONS": "verify_asan_link_order=0"})
    kvd.flag, kvd.metrics_port = flag, port
    with pykvd.Client(kvd.socket) as client:
        client.put_many({"old": b"1", "changed": b"1", "gone": b"1", "large": value_of(0, MIB)})
    yield kvd
    flag.unlink(missing_ok=True)


def call(address, name, *args):
    with pykvd.Client(address, timeout=harness.TIMEOUT) as client:
        return getattr(client, name)(*args)


@pytest.mark.parametrize("link", ["socket", "tcp"])
def test_a_reply_waits_only_for_the_changes_that_it_has_seen(hanging, link):
    address = getattr(hanging, link)
    hanging.flag.touch()
    with ThreadPoolExecutor(4) as threads:
        try:
            waiting = [threads.submit(call, address, "put", "changed", b"2"),
                       threads.submit(call, address, "delete", "gone")]
            harness.wait_until(lambda: hanging.stats()["puts"] == 5 and hanging.stats()["deletes"])
            waiting += [threads.submit(call, address, "get", key) for key in ("changed", "gone")]

            assert call(address, "get_many", ["old", "missing"]) == [b"1", None]
            assert call(address, "get", "large") == value_of(0, MIB)
            call(address, "ping")
            assert not wait(waiting, 0.5).done
        finally:
            hanging.flag.unlink()
        assert [each.result() for each in waiting[2:]] == [b"2", None]


def health(kvd):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", kvd.metrics_port)) as link:
        link.request("GET", "/healthz")
        response = link.getresponse()
        return response.status, response.read().decode()


def test_a_hung_disk_shows_in_the_health_the_log_and_the_figures(hanging):
    hanging.flag.touch()
    hanging.ctl("--timeout", "200ms", "put", "key", "value", status=3)
    hanging.wait_for_log("has not answered for 5 s")
    assert health(hanging) == (503, "the disk does not answer\n")
    assert hanging.stats()["storage_hung"] == 1

    hanging.flag.unlink()
    hanging.wait_for_log("answers again")
    assert health(hanging) == (200, "ok\n")
    assert hanging.stats()["storage_hung"] == 0


@pytest.mark.unsanitized
def test_a_stop_saves_the_keys_though_no_thread_can_start(make_kvd, tmp_path):
    kvd = make_kvd({"storage.dir": tmp_path, "storage.sync": "shutdown", "workers": 16,
                    "memory": "128M"})
    kvd.bench("--keys", 1000, "--duration", 0)
    # Too little address space for the stacks, beside the few that the C library has kept.
    status = Path(f"/proc/{kvd.pid}/status").read_text()
    size = int(re.search(r"VmSize:\s+(\d+)", status)[1]) << 10
    resource.prlimit(kvd.pid, resource.RLIMIT_AS, (size - 200 * MIB,) * 2)
    kvd.stop()
    assert "saving on one thread" in kvd.log()
    assert kvd.start().stats()["keys"] == 1000
