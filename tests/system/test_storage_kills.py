"""With "always", SIGKILL at random moments loses no answered write and brings back no key.

Every other round aims one kill at a compaction and one at a recovery. It stops the daemon to see
what it is doing, so that the moment cannot pass between the look and the kill.
KVD_TEST_ROUNDS sets the number of rounds, and KVD_SEED the random choices.
"""

import collections
import contextlib
import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import pytest
from behaviour_suite import pause
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

ROUNDS = int(os.environ.get("KVD_TEST_ROUNDS", 8))
SEED = int(os.environ.get("KVD_SEED", 1))
CLIENTS = 4
KEYS_EACH = 60
LARGEST = 1 << 20
MOST_STARTS = 50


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


def compacting(kvd):
    """A worker has a second journal from the start of a compaction to its end."""
    return len(list(kvd.settings["storage.dir"].glob("journal-*"))) > kvd.settings["workers"]


def loaded(kvd):
    return re.search(r"loaded \d+ keys|ready to serve", kvd.log())


def recovering(kvd):
    """Whether a stopped daemon has a data file open, and has not yet loaded them all."""
    files = [Path(os.readlink(fd)) for fd in Path(f"/proc/{kvd.pid}/fd").iterdir()]
    return not loaded(kvd) and any(file.match("journal-*") or file.match("snapshot-*")
                                   for file in files)


def stop_if(kvd, condition):
    """Leaves the daemon stopped if the condition holds while it stands still."""
    pause(kvd)
    if not (holds := condition(kvd)):
        kvd.signal(signal.SIGCONT)
    return holds


def kill_during_recovery(kvd, chance):
    """Starts the daemon and kills it. Returns False if it was too quick to be caught."""
    kvd.start(wait=False)
    try:
        # wait_until() looks less and less often, and could step over every short recovery.
        deadline = time.monotonic() + harness.TIMEOUT
        while not loaded(kvd) and not stop_if(kvd, recovering):
            assert time.monotonic() < deadline, kvd.log()
            time.sleep(chance.uniform(0, 0.001))
        # Let it go further now and then, so that kills land all through the recovery.
        while chance.random() < 0.5:
            kvd.signal(signal.SIGCONT)
            time.sleep(chance.uniform(0, 0.005))
            pause(kvd)
        pause(kvd)
        return recovering(kvd)
    finally:
        kvd.kill()


def kill_during_writes(kvd, models, chance, aimed):
    with ThreadPoolExecutor(CLIENTS) as pool:
        writers = [pool.submit(write_until_killed, pykvd.Client(kvd.socket),
                               random.Random(chance.random()), allowed) for allowed in models]
        try:
            if aimed:
                harness.wait_until(lambda: compacting(kvd) and stop_if(kvd, compacting),
                                   "a compaction")
            else:
                time.sleep(chance.uniform(0, 0.2))
        finally:
            kvd.kill()
    for writer in writers:
        writer.result()


def test_kills_lose_no_answered_write(make_kvd, tmp_path):
    chance = random.Random(SEED)
    # How often this one is drawn from depends on the clock, which must not change the other.
    timing = random.Random(SEED)
    # Many workers share the directory's room, so each compacts often.
    kvd = make_kvd({"storage.dir": tmp_path, "storage.sync": "always", "workers": 16,
                    "memory": "512M"})
    models = [{b"%d-%d" % (client, key): [None] for key in range(KEYS_EACH)}
              for client in range(CLIENTS)]
    hits = collections.Counter()
    start_seconds = 0.1

    for number in range(ROUNDS):
        aimed = number % 2 == 0
        kill_during_writes(kvd, models, chance, aimed)
        hits["compaction" if compacting(kvd) else "writes"] += 1
        if chance.random() < 0.1:
            kvd.settings["workers"] = chance.randint(12, 16)
        if aimed:
            hits["recovery"] += any(kill_during_recovery(kvd, timing) for _ in range(MOST_STARTS))
        while chance.random() < 0.4:
            kvd.start(wait=False)
            time.sleep(chance.uniform(0, start_seconds))
            kvd.kill()
            hits["any moment of a start"] += 1

        started = time.monotonic()
        kvd.start()
        start_seconds = time.monotonic() - started
        check(kvd, models)
    print(f"seed {SEED}; kills during: {dict(hits)}")
    assert hits["compaction"] >= ROUNDS / 2 and hits["recovery"] >= ROUNDS / 2
