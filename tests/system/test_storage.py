"""storage.dir with the real daemon on a real file system."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import harness
import pytest

MIB = 1 << 20
SAMPLE = harness.ROOT / "tests/data/storage-1"
FAKE_CUDA = harness.BUILD / "tests/fake_cuda"
BYTES_PER_KEY = 32


def value_of(size, seed=0):
    return random.Random(seed).randbytes(size)


def files_in(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def the_journal(directory):
    [journal] = directory.glob("journal-*")
    return journal


def get(kvd, key):
    result = kvd.ctl("get", key, status=None)
    assert result.returncode in (0, 1), result.stderr
    return result.stdout if result.returncode == 0 else None


def details(kvd, key):
    """The size, version and expiry time, without the time that is left."""
    stat = json.loads(kvd.ctl("stat", "--json", key).stdout)
    return stat["size"], stat["version"], stat["expires_at_ms"]


@pytest.fixture
def data(tmp_path):
    return tmp_path / "new" / "data"


@pytest.fixture
def stored(make_kvd, data):
    """stored(settings) gives a daemon with the test's directory, and "always"."""
    return lambda settings=(), **options: make_kvd(
        {"storage.dir": data, "storage.sync": "always", **dict(settings)}, **options)


@pytest.mark.parametrize("sync, end", [("always", "kill"), ("second", "stop"), ("second", "kill"),
                                       ("shutdown", "stop")])
def test_every_kind_of_change_survives(stored, sync, end):
    kvd = stored({"storage.sync": sync})
    values = {f"size-{size}": value_of(size) for size in (0, 4096, 4097, 32768, 5 * MIB + 1)}
    for key, value in {**values, "deleted": b"x", "expired": b"x"}.items():
        kvd.ctl("put", key, input=value)
    kvd.ctl("del", "deleted")
    kvd.ctl("put", "expired", "y", "--ttl", "1ms")
    kvd.ctl("touch", "size-4097", "1h")
    kvd.ctl("incr", "count", 41)
    values["count"] = b"41"
    before = {key: details(kvd, key) for key in values}
    if sync == "second" and end == "kill":
        harness.wait_until(lambda: kvd.stats()["journal_lag_bytes"] == 0, "the sync")

    getattr(kvd, end)()
    kvd.start()
    assert {key: get(kvd, key) for key in values} == values
    assert {key: details(kvd, key) for key in values} == before
    assert get(kvd, "deleted") is None and get(kvd, "expired") is None
    kvd.ctl("put", "count", "0")
    assert int(details(kvd, "count")[1]) > int(before["count"][1])


def test_any_number_of_workers_loads_the_data(stored):
    kvd = stored()
    kvd.bench("--keys", 5000, "--value-size", "1-6000", "--duration", 0, "--verify")
    for round, workers in enumerate((5, 3, 1, 4)):
        kvd.ctl("del", f"{round:016}")
        kvd.ctl("put", f"extra-{round}", "x")
        dump = sorted(kvd.ctl("keys").stdout.split())
        kvd.kill()
        kvd.settings["workers"] = workers
        kvd.start()
        assert sorted(kvd.ctl("keys").stdout.split()) == dump
        assert all(get(kvd, f"extra-{i}") == b"x" for i in range(round + 1))


def test_directory_is_locked(stored, data):
    kvd = stored()
    kvd.ctl("put", "key", "value")
    for args in ([], ["--salvage"]):
        assert f"{data} is locked" in stored(start=False, args=args).refused()
    assert get(kvd, "key") == b"value"


def test_cut_journal_keeps_what_came_before(stored, data):
    kvd = stored({"workers": 1})
    kvd.ctl("put", "first", "1")
    kvd.ctl("put", "second", "unfinished")
    kvd.stop()
    os.truncate(the_journal(data), the_journal(data).read_bytes().index(b"finished"))
    kvd.start()
    assert "unfinished write" in kvd.log()
    assert (get(kvd, "first"), get(kvd, "second")) == (b"1", None)


def test_damage_stops_the_start_until_it_is_salvaged(stored, data):
    kvd = stored({"workers": 1})
    for key in ("before", "hit", "after"):
        kvd.ctl("put", key, key.upper())
    kvd.kill()
    journal = the_journal(data)
    journal.write_bytes(journal.read_bytes().replace(b"HIT", b"HOT"))
    damaged = files_in(data)

    assert re.search(rf"{re.escape(str(journal))} is damaged at offset \d+.*--salvage",
                     kvd.refused())
    assert files_in(data) == damaged

    harness.run("kvd", *kvd.arguments(), "--salvage")
    assert files_in(data / "damaged-1") == damaged
    kvd.start()
    assert [get(kvd, key) for key in ("before", "hit", "after")] == [b"BEFORE", None, b"AFTER"]


def test_clear_counts_every_key_though_it_waits_for_the_disk(stored):
    kvd = stored({"storage.sync": "second"})
    kvd.bench("--keys", 30000, "--key-size", 500, "--duration", 0)
    assert kvd.ctl("clear", "--yes").stdout == b"30000\n"
    kvd.restart()
    assert kvd.stats()["keys"] == 0


def test_data_too_large_for_memory_is_refused_untouched(stored, data):
    kvd = stored()
    kvd.bench("--keys", 10000, "--value-size", 2000, "--duration", 0)
    kvd.stop()
    before = files_in(data)
    kvd.settings["memory"] = "16M"
    assert "too large for memory = 16M" in kvd.refused()
    assert files_in(data) == before


@pytest.mark.unsanitized
def test_a_refusal_gives_the_size_of_the_files_whatever_the_workers(stored, data):
    kvd = stored()
    kvd.bench("--keys", 2000, "--value-size", "16K", "--duration", 0)
    kvd.stop()
    size = sum(path.stat().st_size for path in data.glob("*-*-*"))
    kvd.settings.update({"workers": 8, "memory": "16M"})
    said = re.search(r"\(([\d.]+) MiB of files\)", kvd.refused())[1]
    assert float(said) == pytest.approx(size / MIB, abs=0.1)


def test_only_a_start_on_an_empty_directory_says_that_the_store_is_new(stored):
    kvd = stored()
    assert re.search(r"warning: .* a new, empty store", kvd.log())
    assert "warning" not in kvd.restart().log()


@pytest.mark.parametrize("when_full", ["reject", "evict"])
def test_full_store_comes_back_whole(stored, when_full):
    kvd = stored({"memory": "32M", "when_full": when_full, "storage.sync": "second"})
    harness.run("kvbench", "-s", kvd.socket, "--keys", "100K", "--value-size", "1-1000",
                "--duration", 0, status=None)
    stats = kvd.stats()
    assert stats["rejected_full"] + stats["evictions"] > 0
    keys = sorted(kvd.ctl("keys").stdout.split())
    assert sorted(kvd.restart().ctl("keys").stdout.split()) == keys


@pytest.mark.unsanitized
def test_failed_sync_stops_the_daemon_and_answers_no_write(stored):
    stored().stop()
    # Each thread's calls are counted apart: the start makes three, for the manifest and the two
    # journals, and a writer's fourth is the first to fail.
    tracer = ["strace", "-D", "-f", "-o", os.devnull, "-e", "trace=fdatasync",
              "-e", "inject=fdatasync:error=EIO:when=4+"]
    if subprocess.run([*tracer, "true"], capture_output=True).returncode != 0:
        pytest.skip("strace cannot trace here")
    kvd = stored(wrapper=tracer)
    statuses = [kvd.ctl("put", "key", "value", status=None).returncode for _ in range(4)]
    assert statuses == [0, 0, 0, 3]
    assert kvd.wait() == 1
    assert "cannot sync" in kvd.log()


def space_taken(directory):
    """Room moves from file to file, so a figure counts only if a second look finds the same."""
    def look():
        with contextlib.suppress(FileNotFoundError):
            return {entry.name: entry.stat().st_blocks for entry in os.scandir(directory)}

    while not (blocks := look()) or blocks != look():
        pass
    return 512 * sum(blocks.values())


def overwrite(kvd, keys, size, total):
    """Writes about `total` bytes over the keys, in the background. Returns a future."""
    return ThreadPoolExecutor(1).submit(kvd.bench, "--keys", keys, "--value-size", size,
                                        "--reads", 0, "--ops", total // size, "--verify")


@pytest.mark.unsanitized
@pytest.mark.parametrize("workers, keys, size", [(1, 16000, 1000), (2, 16000, 1000), (1, 16, MIB)])
def test_directory_stays_within_its_bound(stored, data, workers, keys, size):
    kvd = stored({"storage.sync": "second", "workers": workers, "memory": "128M"})
    load = overwrite(kvd, keys, size, 300 * MIB)
    peak = 0
    while not load.done():
        peak = max(peak, space_taken(data))
        wait([load], 0.005)
    load.result()
    assert kvd.stats()["compactions"] >= 2 * workers
    live = keys * (16 + size + BYTES_PER_KEY)
    assert peak <= 3 * live + 128 * MIB + workers * (4 * MIB + 4 * size)


@pytest.mark.unsanitized
def test_backups_made_as_documented_load_while_compactions_run(stored, data, tmp_path):
    page = (harness.ROOT / "docs/storage.md").read_text()
    script = re.search(r"## Backing up.*?```sh\n(.*?)```", page, re.S)[1]
    keys, size = 200, 50000
    kvd = stored({"workers": 8, "memory": "128M", "storage.sync": "second"})
    kvd.bench("--keys", keys, "--value-size", size, "--duration", 0, "--verify")
    kvd.restart()

    load = overwrite(kvd, keys, size, 400 * MIB)
    backups = 0
    while not load.done() or backups == 0:
        backup = tmp_path / "backup"
        subprocess.run(["sh", "-ec", script], check=True, timeout=harness.TIMEOUT,
                       env={**os.environ, "dir": str(data), "backup": str(backup)})
        restored = stored({**kvd.settings, "socket": kvd.dir / "2.sock", "storage.dir": backup})
        result = restored.bench("--keys", keys, "--value-size", size, "--reads", 100, "--no-load",
                                "--dist", "sequential", "--ops", keys, "--verify")
        assert result["misses"] == 0
        restored.stop()
        shutil.rmtree(backup)
        backups += 1
    load.result()
    assert kvd.stats()["compactions"] > 0


@pytest.mark.skipif(not FAKE_CUDA.exists(), reason="built without the CUDA headers")
@pytest.mark.parametrize("sync", ["always", "shutdown"])
def test_gpu_values_survive_with_a_gpu_and_without(stored, sync):
    kvd = stored({"gpu.memory": "32M", "storage.sync": sync}, env={"LD_LIBRARY_PATH": FAKE_CUDA})
    values = {f"key-{size}": value_of(size) for size in (100000, 3 * MIB + 5, 9 * MIB)}
    for key, value in values.items():
        kvd.ctl("put", key, input=value)
    for gpu_memory in (32 * MIB, 0):
        assert kvd.stats()["gpu_used"] >= 12 * MIB
        kvd.settings["gpu.memory"] = gpu_memory
        kvd.restart()
        assert {key: get(kvd, key) for key in values} == values


def test_sample_of_format_1_opens_whole(stored, data):
    shutil.copytree(SAMPLE, data)
    kvd = stored()
    assert "unfinished" not in kvd.log()
    assert sorted(kvd.ctl("keys").stdout.split()) == [
        b"empty", b"flagged", b"large", b"overwritten", b"plain", b"touched"]
    assert get(kvd, "empty") == b""
    assert get(kvd, "flagged") == b"flags"
    assert get(kvd, "large") == b"0123456789" * 3400
    assert get(kvd, "overwritten") == b"new"
    assert details(kvd, "plain") == (5, "1798176744451000000", None)
    assert details(kvd, "touched") == (5, "1798176744451000003", 4951776747873)
    assert json.loads(kvd.ctl("stat", "--json", "flagged").stdout)["flags"] == 77
