"""The disk tier: its rates beside fio's on the same disk, and the hits that it saves."""

import contextlib
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Iterator

from bench import cache, peers
from bench.figures import Figure
from bench.rig import Report, Rig, column, latency_ns
from bench.servers import Kvd, output_of

MEMORY_MIB = 128
TIER_MIB = 2048
VALUES = 1280
DEPTH = 16
WRITE_DEPTH = 8  # as many as the tier's writers
SMALL_KEYS = 10_000
SMALL_RATE = 20_000
TRACE_MEMORY_MIB, TRACE_TIER_MIB = 256, 2304
LARGE = ("--prefix", "large", "--value-size", "1M", "--depth", DEPTH)


@contextlib.contextmanager
def _tiered(rig: Rig, memory_mib: int, tier_mib: int) -> Iterator[Kvd]:
    directory = rig.disk / "tier"
    try:
        with rig.kvd({"memory": f"{memory_mib}M", "when_full": "evict", "disk.dir": directory,
                      "disk.size": f"{tier_mib}M"}) as kvd:
            yield kvd
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _fio(rig: Rig, pattern: str, depth: int, *options: str) -> float:
    """Bytes a second, in calls of 1 MiB with O_DIRECT."""
    report = json.loads(output_of([
        "fio", "--name=tier", f"--filename={rig.disk / 'fio'}", f"--size={VALUES}M", "--bs=1M",
        "--direct=1", "--ioengine=libaio", f"--iodepth={depth}", f"--rw={pattern}",
        "--output-format=json", *options]))
    return float(report["jobs"][0]["read" if "read" in pattern else "write"]["bw_bytes"])


def _duration(rig: Rig) -> str:
    return f"{rig.seconds * 1000:.0f}ms"


def _small_beside(rig: Rig, kvd: Kvd, large_keys: int, *arguments: object) -> tuple[Report, Report]:
    """Small GETs at a fixed rate, and the large ones that another client made meanwhile."""
    common = ("--no-load", "--reads", 100, "--duration", _duration(rig))
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(rig.kvbench, kvd.socket, *common, *LARGE, "--keys", large_keys,
                            *arguments)
        small = rig.kvbench(kvd.socket, *common, "--keys", SMALL_KEYS, "--rate", SMALL_RATE)
        return small, large.result()


def _measure_tier(rig: Rig) -> Report:
    with _tiered(rig, MEMORY_MIB, TIER_MIB) as kvd:
        began = time.monotonic()
        rig.kvbench(kvd.socket, *LARGE, "--keys", VALUES, "--duration", 0)
        while (filled := kvd.stats())["disk_backlog_bytes"]:
            pass
        spilled = filled["disk_bytes_written"] / (time.monotonic() - began)

        # In turn, so that each value has left the memory again before it is next read.
        reads = ("--no-load", "--reads", 100, "--keys", VALUES, "--dist", "sequential")
        rig.kvbench(kvd.socket, *LARGE, *reads, "--ops", 2 * MEMORY_MIB)
        before = kvd.stats()["disk_bytes_read"]
        report = rig.kvbench(kvd.socket, *LARGE, *reads, "--duration", _duration(rig))
        read = (kvd.stats()["disk_bytes_read"] - before) / report["seconds"]

        rig.kvbench(kvd.socket, "--keys", SMALL_KEYS, "--reads", 100, "--duration", "50ms")
        small, large = _small_beside(rig, kvd, VALUES)
    with rig.kvd({"memory": f"{MEMORY_MIB}M"}) as kvd:
        rig.kvbench(kvd.socket, "--keys", SMALL_KEYS, "--duration", 0)
        rig.kvbench(kvd.socket, *LARGE, "--keys", MEMORY_MIB * 3 // 4, "--duration", 0)
        in_memory, _ = _small_beside(rig, kvd, MEMORY_MIB * 3 // 4, "--rate",
                                     max(1, round(large["ops_per_s"])))
    return {"spilled": spilled, "read": read, "small": small, "small_in_memory": in_memory}


def _measure_fio(rig: Rig) -> Report:
    try:
        return {"write": _fio(rig, "write", WRITE_DEPTH),
                "read": _fio(rig, "randread", DEPTH, "--time_based", f"--runtime={_duration(rig)}")}
    finally:
        (rig.disk / "fio").unlink(missing_ok=True)


def rates(rig: Rig) -> Iterator[Figure]:
    if not shutil.which("fio"):
        raise peers.Missing("install fio, with tools/deps bench")
    ours, fio = rig.interleave(lambda: _measure_tier(rig), lambda: _measure_fio(rig), slow=True)
    yield Figure("1 MiB GETs from the disk tier", column(ours, "read", 1e9), "GB/s", "fio",
                 column(fio, "read", 1e9), at_least=0.8)
    yield Figure("spilling 1 MiB values to it", column(ours, "spilled", 1e9), "GB/s", "fio",
                 column(fio, "write", 1e9), at_least=0.7)
    beside, alone = ([ns / 1000 for ns in latency_ns([report[name] for report in ours], "p99")]
                     for name in ("small", "small_in_memory"))
    yield Figure("p99 of small GETs beside those GETs", beside, "us", "from memory", alone,
                 at_most=2)


def prefixes(rig: Rig) -> Iterator[Figure]:
    if not rig.block_trace:
        raise peers.Missing("give BLOCK_TRACE=FILE, with one request a line, as block numbers")
    requests = cache.unpacked(rig.block_trace)
    replay = ("--block-trace", "-", "--value-size", cache.BLOCK_SIZE)
    whole = TRACE_MEMORY_MIB + TRACE_TIER_MIB
    with _tiered(rig, TRACE_MEMORY_MIB, TRACE_TIER_MIB) as kvd:
        ours = rig.kvbench(kvd.socket, *replay, feed=requests)
        stats = kvd.stats()
    with rig.kvd({"memory": f"{whole}M", "when_full": "evict"}) as kvd:
        in_memory = rig.kvbench(kvd.socket, *replay, feed=requests)
    yield Figure(f"leading hits on {rig.block_trace.name}, {TRACE_MEMORY_MIB} MiB and "
                 f"{TRACE_TIER_MIB:,} on disk", [100 * ours["leading_hit_ratio"]], "%",
                 f"{whole:,} MiB of memory", [100 * in_memory["leading_hit_ratio"]], at_least=0.95)
    yield Figure("  bytes written for each that is put",
                 [stats["disk_bytes_written"] / (stats["puts"] * cache.BLOCK_SIZE)], at_most=1.1)
