"""With "always", SIGKILL at random moments loses no answered write and brings back no key.

KVD_TEST_ROUNDS sets the number of kills, and KVD_SEED the random choices.
"""

import collections
import contextlib
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import harness
import pytest
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

ROUNDS = int(os.environ.get("KVD_TEST_ROUNDS", 8))
SEED = int(os.environ.get("KVD_SEED", 1))
CLIENTS = 4
KEYS_EACH = 60
LARGEST = 1 << 20


def write_until_killed(client, chance, allowed):
    """allowed[key] lists what the key may hold: one value, or two while a write is out."""
    keys = list(allowed)
    with client, contextlib.suppress(ConnectionError, pykvd.Timeout):
        while True:
            key = chance.choice(keys)
            size = chance.choice([0, 20, 20, 3000, 40000, LARGEST])
            value = None if size == 0 else chance.randbytes(10) * chance.randint(1, size // 10)
            allowed[key].append(value)
            if value is None:
                client.delete(key)
            else:
                client.put(key, value)
            allowed[key] = [value]


def check(kvd, models):
    with pykvd.Client(kvd.socket) as client:
        for allowed in models:
            for key in allowed:
                value = client.get(key)
                kept = value in allowed[key]
                assert kept, f"{key} has {value and value[:10]}, with KVD_SEED={SEED}"
                allowed[key] = [value]


def kill_during_writes(kvd, models, chance, compacting):
    with ThreadPoolExecutor(CLIENTS) as pool:
        writers = [pool.submit(write_until_killed, pykvd.Client(kvd.socket),
                               random.Random(chance.random()), allowed) for allowed in models]
        try:
            if chance.random() < 0.5:
                harness.wait_until(compacting, "a compaction")
            else:
                time.sleep(chance.uniform(0, 0.2))
        finally:
            kvd.kill()
    for writer in writers:
        writer.result()


def test_kills_lose_no_answered_write(make_kvd, tmp_path):
    chance = random.Random(SEED)
    # Many workers share the directory's room, so each compacts often.
    kvd = make_kvd({"storage.dir": tmp_path, "storage.sync": "always", "workers": 16,
                    "memory": "512M"})
    models = [{b"%d-%d" % (client, key): [None] for key in range(KEYS_EACH)}
              for client in range(CLIENTS)]
    hits = collections.Counter()
    start_seconds = 0.1

    def compacting():
        return len(list(tmp_path.glob("journal-*"))) > kvd.settings["workers"]

    for _ in range(ROUNDS):
        kill_during_writes(kvd, models, chance, compacting)
        hits["compaction" if compacting() else "writes"] += 1
        if chance.random() < 0.1:
            kvd.settings["workers"] = chance.randint(12, 16)
        while chance.random() < 0.4:
            kvd.start(wait=False)
            time.sleep(chance.uniform(0, start_seconds))
            kvd.kill()
            hits["after recovery" if "ready to serve" in kvd.log() else "recovery"] += 1

        started = time.monotonic()
        kvd.start()
        start_seconds = time.monotonic() - started
        check(kvd, models)
    print(f"seed {SEED}; kills during: {dict(hits)}")
