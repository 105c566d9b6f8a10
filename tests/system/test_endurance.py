"""Mixed sizes, expiry, eviction, a journal and killed clients, for $KVD_ENDURANCE_SECONDS."""

import collections
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import harness

SECONDS = float(os.environ.get("KVD_ENDURANCE_SECONDS", 6))
ROUND_SECONDS = min(SECONDS / 12, 5)
MEMORY = 64 << 20
ALLOWANCE = (32 + 16 + 2 * 5) << 20  # for any daemon, for a journal, and for each worker's
LOADS = (("1-200", "600K"), ("0-8K", "20K"), ("2K-200K", "1K"), ("100K-3M", "50"))

Held = collections.namedtuple("Held", "resident mappings")


def descriptors(kvd):
    return len(os.listdir(f"/proc/{kvd.pid}/fd"))


def held_at_rest(kvd, first_descriptors):
    harness.wait_until(lambda: (now := kvd.stats())["sessions"] == 1 and now["pins"] == 0,
                       "sessions and pins to go")
    # A compaction and a client that has just left hold some for a moment.
    harness.wait_until(lambda: descriptors(kvd) == first_descriptors, "descriptors to be closed")
    process = Path(f"/proc/{kvd.pid}")
    return Held(int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE"),
                (process / "maps").read_text().count("\n"))


def load(kvd, rng, least_key_size):
    """Keys of different sizes are different keys, so that each client can verify its own."""
    key_size, (sizes, keys) = rng.choice(list(enumerate(LOADS, least_key_size)))
    ttl = rng.choice([[], ["--ttl", "300ms"], ["--ttl", "20s"]])
    return [rng.choice([kvd.socket, kvd.tcp]), "--verify", "--no-load", "--value-size", sizes,
            "--keys", keys, "--key-size", str(key_size), "--reads", "50", "--timeout", "60s",
            # Values under way cannot be evicted, so two clients' worth of them must fit.
            "--depth", "4" if sizes.endswith("M") else "32", *ttl]


def kill_a_client(kvd, rng):
    command = [harness.program("kvbench"), "-q", "-s", *load(kvd, rng, 30), "--duration", "60s"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=harness.environment()) as victim:
        time.sleep(rng.uniform(0, 0.3))
        victim.kill()


@pytest.mark.unsanitized
def test_nothing_goes_wrong_and_nothing_grows(make_kvd, tmp_path):
    rng = random.Random(1)
    kvd = make_kvd({"listen": harness.free_endpoint(), "memory": MEMORY, "when_full": "evict",
                    "storage.dir": tmp_path / "data", "storage.sync": "second"})
    first_descriptors = descriptors(kvd)
    samples, ops, kills = [], 0, 0
    deadline = time.monotonic() + SECONDS
    with ThreadPoolExecutor(1) as pool:
        while time.monotonic() < deadline or len(samples) < 4:
            run = pool.submit(harness.kvbench, *load(kvd, rng, 10), "--duration",
                              f"{ROUND_SECONDS * 1000:.0f}ms")
            while not run.done():
                kill_a_client(kvd, rng)
                kills += 1
            assert run.result()["errors"] == run.result()["wrong"] == 0
            ops += run.result()["ops"]
            samples.append(held_at_rest(kvd, first_descriptors))

    stats = kvd.stats()
    middle = len(samples) // 2
    early, late = (Held(*map(max, zip(*half))) for half in (samples[:middle], samples[middle:]))
    print(f"{ops} operations verified, {kills} clients killed\nfirst half: {early}\n"
          f"second half: {late}\n", {name: stats[name] for name in ("evictions", "expirations",
                                                                    "compactions")})
    assert late.resident <= MEMORY + ALLOWANCE
    assert late.mappings <= early.mappings + 8
    if SECONDS >= 120:
        assert late.resident <= early.resident + (2 << 20)
        assert stats["evictions"] and stats["expirations"] and stats["compactions"]

    kvd.restart()
    for key_size, (sizes, keys) in enumerate(LOADS, 10):
        assert kvd.bench("--verify", "--no-load", "--reads", 100, "--value-size", sizes, "--keys",
                         keys, "--key-size", key_size, "--ops", 2000)["wrong"] == 0
