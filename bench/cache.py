"""How well eviction chooses. These are counts, which need no repeats."""

import lzma
import re
from collections import OrderedDict
from pathlib import Path
from typing import Iterator

from bench import peers
from bench.figures import Figure
from bench.rig import MIB, Rig
from bench.servers import Kvd

CACHE_MIB = 64
TRACE_VALUE_SIZE = 30_000
WARMING_PASSES = 3
BLOCK_SIZE = 64 << 10
BLOCK_CACHES = ((640, 1), (1280, 1), (2560, 1), (1280, 4))  # MiB and workers


def _cache(rig: Rig) -> Kvd:
    return rig.kvd({"memory": f"{CACHE_MIB}M", "when_full": "evict"})


def _miss_percent(rig: Rig, address: str, keys: bytes, value_size: int) -> float:
    report = rig.kvbench(address, "--trace", "-", "--value-size", value_size, feed=keys)
    return float(100 * report["miss_ratio"])


def _numbered(prefix: bytes, count: int) -> bytes:
    return b"".join(b"%s%d\n" % (prefix, number) for number in range(count))


def unpacked(path: Path) -> bytes:
    return lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()


def trace(rig: Rig) -> Iterator[Figure]:
    if not rig.trace:
        raise peers.Missing("give TRACE=FILE, with one key a line")
    keys = unpacked(rig.trace)
    with _cache(rig) as kvd:
        ours = [_miss_percent(rig, kvd.socket, keys, TRACE_VALUE_SIZE)]
    # Each trace has a best possible figure of its own, so only this one has a fixed target.
    target = 25.0 if rig.trace.name.startswith("web12.") else None
    yield Figure(f"misses on {rig.trace.name}", ours, "%", at_most=target)
    with rig.memcached(CACHE_MIB) as peer:
        theirs = [_miss_percent(rig, peer.address, keys, TRACE_VALUE_SIZE)]
    yield Figure("  the same, beside a peer", ours, "%", peers.memcached().name, theirs)


def lru_leading_hits(requests: bytes, capacity: int) -> int:
    """What plain LRU with room for this many blocks gets, on a trace that kvbench has accepted."""
    cache: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for line in requests.splitlines():
        leads = True
        for block in map(int, re.findall(rb"-?\d+", line)):
            leads = leads and block in cache
            hits += leads
            cache[block] = None
            cache.move_to_end(block)
            if len(cache) > capacity:
                cache.popitem(last=False)
    return hits


def prefixes(rig: Rig) -> Iterator[Figure]:
    if not rig.block_trace:
        raise peers.Missing("give BLOCK_TRACE=FILE, with one request a line, as block numbers")
    requests = unpacked(rig.block_trace)
    for mib, workers in BLOCK_CACHES:
        settings = {"memory": f"{mib}M", "when_full": "evict", "workers": workers}
        with rig.kvd(settings, pin_worker=workers == 1) as kvd:
            report = rig.kvbench(kvd.socket, "--block-trace", "-", "--value-size", BLOCK_SIZE,
                                 feed=requests)
        lru = lru_leading_hits(requests, mib * MIB // BLOCK_SIZE) / report["blocks"]
        what = f"leading hits on {rig.block_trace.name}, {mib:,} MiB"
        yield Figure(what + f", {workers} workers" * (workers > 1),
                     [100 * report["leading_hit_ratio"]], "%", "LRU", [100 * lru], at_least=0.95)


def scan(rig: Rig) -> Iterator[Figure]:
    for value_size in (1_000, TRACE_VALUE_SIZE):
        fitting = CACHE_MIB * MIB // value_size
        hot = _numbered(b"hot", fitting // 2)
        with _cache(rig) as kvd:
            history = hot * WARMING_PASSES + _numbered(b"scan", 10 * fitting)
            _miss_percent(rig, kvd.socket, history, value_size)
            resident = 100 - _miss_percent(rig, kvd.socket, hot, value_size)
        yield Figure(f"hot set left after a scan, {value_size:,}-byte values", [resident], "%",
                     at_least=90)
