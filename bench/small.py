"""Small operations over shared memory."""

import os
import subprocess
import time
from functools import partial
from typing import Iterator

from bench.figures import Figure
from bench.rig import FREED_PAGES_S, MIB, STANDARD_KEYS, Report, Rig, column, latency_ns, mops
from bench.servers import Failure, Kvd

IDLE_SESSIONS = 1000
BYTES_PER_KEY = 76
OVERHEAD_MIB = 32


def rates(rig: Rig) -> Iterator[Figure]:
    with rig.kvd() as kvd:
        rig.load(kvd.socket)
        run = partial(rig.measure, kvd.socket)
        floor, single, standard, zipf, half = rig.interleave(
            rig.floor, partial(run, "--depth", 1), run, partial(run, "--dist", "zipf:0.99"),
            partial(run, "--reads", 50))
    lookups = column(floor, "lookup_mops")
    yield Figure("floor: lookup_mops", lookups, "M/s")
    yield Figure("floor: rtt_ns", column(floor, "rtt_ns"), "ns")
    yield Figure("floor: lookup_ns", column(floor, "lookup_ns"), "ns")
    yield Figure("95% GET, depth 256", mops(standard), "M/s", "floor", lookups, at_least=0.60)
    yield Figure("50% GET", mops(half), "M/s", "floor", lookups, at_least=0.45)
    yield Figure("95% GET, zipf 0.99", mops(zipf), "M/s", "uniform", mops(standard), at_least=1)
    yield Figure("one at a time, median", latency_ns(single, "p50"), "ns", "2 x rtt_ns + 300",
                 [2 * rtt + 300 for rtt in column(floor, "rtt_ns")], at_most=1)


def rdma_path(rig: Rig) -> Iterator[Figure]:
    def measure(load: str) -> Report:
        report = rig.tool("rdma_path", rig.keys, rig.seconds, rig.server_cpu, rig.client_cpu, load)
        time.sleep(FREED_PAGES_S)
        return report

    floor, path, lone, unchecked = rig.interleave(
        rig.floor, *(partial(measure, load) for load in ("full", "lone", "lone-unchecked")))
    yield Figure("the worker's RDMA path, fed from memory", mops(path), "M/s", "floor",
                 column(floor, "lookup_mops"), at_least=0.45)
    for link, reports in (("the RDMA path", lone), ("a link with no checksums", unchecked)):
        yield Figure(f"the worker's time for a frame of one operation, on {link}",
                     [1000 / rate for rate in mops(reports)], "ns", "in full frames",
                     [1000 / rate for rate in mops(path)])
    kinds = ("get", "put")
    for kind, reports in zip(kinds, rig.interleave(*(
            partial(rig.tool, "bulk_path", rig.seconds, rig.server_cpu, rig.client_cpu, kind)
            for kind in kinds))):
        yield Figure(f"one bulk thread's moves of 64 KiB on a stand-in NIC, {kind.upper()}",
                     mops(reports), "M/s", "what 400 Gb/s needs", [0.76], at_least=1)


def many_keys(rig: Rig) -> Iterator[Figure]:
    keys = 10 * rig.keys
    with rig.kvd() as kvd, rig.kvd({"memory": rig.budget(keys)}) as large:
        rig.load(kvd.socket)
        rig.load(large.socket, "--keys", keys)
        large.settle()
        standard, tenfold = rig.interleave(partial(rig.measure, kvd.socket),
                                           partial(rig.measure, large.socket, "--keys", keys))
    yield Figure("ten times the keys", mops(tenfold), "M/s", "standard", mops(standard),
                 at_least=0.80)
    if rig.keys == STANDARD_KEYS:
        floor, wide = rig.interleave(rig.floor, partial(rig.floor, "floor_tenfold"), slow=True)
        yield Figure("  the floor with ten times the keys", column(wide, "lookup_mops"), "M/s",
                     "floor", column(floor, "lookup_mops"))


def memory(rig: Rig) -> Iterator[Figure]:
    budget_mib = max(rig.keys * BYTES_PER_KEY // MIB, 16)
    with rig.kvd({"memory": f"{budget_mib}M"}) as kvd:
        rig.load(kvd.socket)
        rig.measure(kvd.socket, "--reads", 100, "--dist", "sequential", "--duration", "1h",
                    "--ops", rig.keys)
        rig.measure(kvd.socket, "--reads", 50)
        yield Figure(f"memory a key, all read back from {budget_mib}M",
                     [kvd.stats()["memory_used"] / rig.keys], "B", at_most=BYTES_PER_KEY)
        yield Figure("peak resident size", [kvd.memory_mib("VmHWM")], "MiB",
                     at_most=budget_mib + OVERHEAD_MIB)


def _hold_idle_sessions(rig: Rig, kvd: Kvd) -> "subprocess.Popen[bytes]":
    """kvbench opens its idle sessions, and then waits for a trace that has not begun."""
    client = subprocess.Popen(
        [str(rig.build / "bin" / "kvbench"), "-s", kvd.socket, "--quiet", "--trace", "-",
         "--idle-sessions", str(IDLE_SESSIONS)], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE)
    while kvd.stats()["misses"] < IDLE_SESSIONS:
        if client.poll() is not None:
            raise Failure(client.communicate()[1].decode(errors="replace").strip())
        time.sleep(0.1)
    return client


def _idle_cost(rig: Rig, workers: int) -> Iterator[Figure]:
    bound_mib = 256
    with rig.kvd({"workers": workers, "sessions.memory": f"{bound_mib}M"}, False) as kvd:
        before_mib = kvd.memory_mib("VmRSS")
        client = _hold_idle_sessions(rig, kvd)
        try:
            time.sleep(1)
            began, seconds = kvd.cpu_seconds(), 3 * rig.seconds
            time.sleep(seconds)
            percent = 100 * (kvd.cpu_seconds() - began) / seconds
            grown_mib = kvd.memory_mib("VmRSS") - before_mib
            counted_mib = kvd.stats()["sessions_memory"] / MIB
        finally:
            client.communicate(b"0\n")
    label = f"1,000 idle sessions, {workers} worker{'s' * (workers > 1)}"
    yield Figure(f"{label}: CPU", [percent], "%", at_most=1)
    yield Figure(f"{label}: sessions.memory", [counted_mib], "MiB", at_most=bound_mib)
    yield Figure(f"{label}: resident for each", [grown_mib * 1024 / IDLE_SESSIONS], "KiB")


def sessions(rig: Rig) -> Iterator[Figure]:
    with rig.kvd() as kvd:
        rig.load(kvd.socket)
        alone, among = rig.interleave(
            partial(rig.measure, kvd.socket),
            partial(rig.measure, kvd.socket, "--idle-sessions", IDLE_SESSIONS))
    yield Figure("95% GET among 1,000 idle sessions", mops(among), "M/s", "alone", mops(alone),
                 at_least=0.90)
    for workers in (1, 64):
        yield from _idle_cost(rig, workers)


def frames(rig: Rig) -> Iterator[Figure]:
    keys = min(rig.keys, MIB // 4)
    others = sorted(os.sched_getaffinity(0) - {rig.client_cpu})
    for workers in (1, 8, 64):
        with rig.kvd({"workers": workers, "memory": "1G"}, False, others) as kvd:
            rig.load(kvd.socket, "--keys", keys, "--depth", 16384)
            depths = (256, 2048, 16384)
            runs = rig.interleave(*(partial(rig.measure, kvd.socket, "--keys", keys, "--depth",
                                            depth, "--duration", "200ms") for depth in depths))
        for depth, reports in zip(depths, runs):
            yield Figure(f"operations a frame, {workers} worker{'s' * (workers > 1)}, "
                         f"depth {depth:,}", column(reports, "ops_per_frame"),
                         at_least=12 if (workers, depth) == (8, 256) else None)
