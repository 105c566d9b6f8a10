"""What lookups and their leases do in a running cache."""

import pytest

import harness
from python_package import pykvd

VALUE = bytes(50_000)
KEYS = [f"block{number}" for number in range(20)]


@pytest.fixture(params=["shm", "tcp"])
def cache(request, make_kvd):
    """A cache with KEYS in it, and a client in .client."""
    kvd = make_kvd({"memory": "16M", "workers": 2, "when_full": "evict",
                    "listen": harness.free_endpoint()})
    with pykvd.Client(kvd.socket if request.param == "shm" else kvd.tcp) as kvd.client:
        for key in KEYS:
            kvd.client.put(key, VALUE)
        yield kvd


def flood(client, read):
    for number in range(1500):
        client.put(f"flood{number}", VALUE)
        if read:
            client.get(f"flood{number}")


def test_a_lookup_is_a_use_and_a_stat_is_none(cache):
    assert cache.client.lookup_prefix(KEYS[:10]) == 10
    assert all(cache.client.stat(key) for key in KEYS[10:])
    flood(cache.client, read=False)
    assert [key for key in KEYS if cache.client.exists(key)] == KEYS[:10]
    stats = cache.stats()
    assert (stats["lookups"], stats["lookup_hits"], stats["lookup_leases"]) == (10, 10, 0)


def test_only_the_keys_before_a_gap_are_leased(cache):
    cache.client.delete(KEYS[10])
    assert cache.client.lookup_prefix(KEYS, lease=30) == 10
    flood(cache.client, read=True)
    assert [key for key in KEYS if cache.client.exists(key)] == KEYS[:10]
    stats = cache.stats()
    assert (stats["lookup_leases"], stats["lookup_leased_bytes"] // len(VALUE)) == (10, 10)


def test_past_the_bound_a_lookup_succeeds_without_a_lease(cache):
    keys = [f"more{number}" for number in range(200)]
    for key in keys:
        cache.client.put(key, VALUE)
    assert cache.client.lookup_prefix(keys, lease=30) == len(keys)
    flood(cache.client, read=True)
    stats = cache.stats()
    assert stats["lookup_leases"] + stats["lookup_leases_refused"] == len(keys)
    assert 3 << 20 < stats["lookup_leased_bytes"] <= (4 << 20) + (128 << 10)
    assert sum(map(cache.client.exists, keys)) == stats["lookup_leases"]
