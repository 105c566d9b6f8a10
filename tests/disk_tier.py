"""A small cache with a disk tier, and values that tell which key they belong to."""

import functools
import random
import time

import harness

MIB = 1 << 20
SIZE = 300_001
KEYS = [f"key{number}" for number in range(100)]  # about twice what the memory holds
OLD = KEYS[:20]


@functools.cache
def noise():
    return random.Random(1).randbytes(8 * MIB)


def value_of(key, size=SIZE):
    start = random.Random(key).randrange(len(noise()) - size)
    return noise()[start:start + size]


def figure(client, name):
    return client.stats()[name]


def fill(client, keys, size=SIZE):
    """Puts no faster than the disk writes, so that a slow machine drops nothing."""
    for key in keys:
        client.put(key, value_of(key, size))
        while figure(client, "disk_backlog_bytes") > 0:
            time.sleep(0.0002)


def present(client, keys, size=SIZE):
    """The keys that are there, each of which must have its own value."""
    found = []
    for key in keys:
        if (value := client.get(key)) is not None:
            assert value == value_of(key, size), key
            found.append(key)
    return found


def cache_in(make_kvd, directory, settings=None, **options):
    """A daemon whose disk.dir, at .tier, lies in this directory."""
    kvd = make_kvd({"memory": "16M", "when_full": "evict", "listen": harness.free_endpoint(),
                    "disk.dir": directory / "tier", "disk.size": "128M", **(settings or {})},
                   **options)
    kvd.tier = directory / "tier"
    return kvd
