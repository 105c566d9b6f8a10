"""Loads of the shapes that people have, each beside the floor for records of its size."""

import dataclasses
import time
from functools import partial
from typing import Iterator

from bench.figures import Figure
from bench.rig import FREED_PAGES_S, MIB, STANDARD_KEYS, Report, Rig, column, mops
from bench.servers import Failure

RECORD_OVERHEAD = 16
HANDLES = 64


@dataclasses.dataclass(frozen=True)
class Shape:
    key_size: int
    least_value: int
    most_value: int
    expires: bool = True
    keys_divisor: int = 1

    @property
    def record_size(self) -> int:
        return self.key_size + (self.least_value + self.most_value) // 2 + RECORD_OVERHEAD

    @property
    def values(self) -> str:
        return "-".join(map(str, sorted({self.least_value, self.most_value})))

    def keys(self, rig: Rig) -> int:
        return max(rig.keys // self.keys_divisor, 1)

    def memory(self, rig: Rig) -> str:
        """Room for twice the records, and for an index."""
        return f"{max(self.keys(rig) * (2 * self.record_size + 32) // MIB, 64)}M"

    def arguments(self, rig: Rig) -> tuple[object, ...]:
        return ("--keys", self.keys(rig), "--key-size", self.key_size, "--value-size", self.values,
                *(("--ttl", "1h") if self.expires else ()))

    def __str__(self) -> str:
        return f"keys of {self.key_size} B, values of {self.values} B" + ", expiry" * self.expires


# The median key and value of Twitter's production caches (twitter/cache-trace), with some spread.
TWITTER = Shape(36, 64, 384)
TWITTER_READS = 90

# Each shape's percentages of GETs, with their targets.
TARGETS = {
    Shape(16, 32, 32, expires=False): {95: 0.70},
    Shape(16, 32, 32): {95: 0.60},
    Shape(16, 16, 48): {50: 0.30},
    TWITTER: {TWITTER_READS: 0.70, 50: 0.45},
    Shape(44, 1024, 1024, keys_divisor=8): {90: 0.60},
}


def _floor(rig: Rig, shape: Shape) -> Report:
    report = rig.tool("record_floor", shape.record_size, shape.keys(rig), cpus=[rig.server_cpu])
    time.sleep(FREED_PAGES_S * rig.keys / STANDARD_KEYS)
    return report


def _beside_floor(what: str, shape: Shape, reports: list[Report], floor: list[Report],
                  target: float) -> Figure:
    return Figure(f"{shape}, {what}", mops(reports), "M/s", f"floor for {shape.record_size} B",
                  column(floor, "record_mops"), at_least=target)


def _stored_keys(rig: Rig, shape: Shape, targets: dict[int, float]) -> Iterator[Figure]:
    with rig.kvd({"memory": shape.memory(rig), "prefault": "true"}) as kvd:
        rig.load(kvd.socket, *shape.arguments(rig))
        kvd.settle()
        floor, *runs = rig.interleave(partial(_floor, rig, shape), *(
            partial(rig.measure, kvd.socket, *shape.arguments(rig), "--reads", reads)
            for reads in targets))
    for (reads, target), reports in zip(targets.items(), runs):
        yield _beside_floor(f"{reads}% GET", shape, reports, floor, target)


def _full_cache(rig: Rig) -> Figure:
    memory = max(1024 * rig.keys // STANDARD_KEYS, 16)
    with rig.kvd({"memory": f"{memory}M", "when_full": "evict", "prefault": "true"}) as kvd:
        rig.load(kvd.socket, *TWITTER.arguments(rig))
        floor, puts = rig.interleave(
            partial(_floor, rig, TWITTER),
            partial(rig.measure, kvd.socket, *TWITTER.arguments(rig), "--reads", 0))
    return _beside_floor(f"PUT into a full cache of {memory}M", TWITTER, puts, floor, 0.35)


def shapes(rig: Rig) -> Iterator[Figure]:
    for shape, targets in TARGETS.items():
        yield from _stored_keys(rig, shape, targets)
    yield _full_cache(rig)


def _misses(rig: Rig, address: str) -> Report:
    """The standard keys are all digits, so none starts with a letter."""
    report = rig.kvbench(address, "--no-load", "--keys", rig.keys, "--prefix", "m",
                         "--key-size", 15, "--reads", 100,
                         "--duration", f"{rig.seconds * 1000:.0f}ms")
    if report["misses"] != report["ops"]:
        raise Failure("a GET found a key that had not been stored")
    return report


def habits(rig: Rig) -> Iterator[Figure]:
    """The standard keys, asked for in other ways than the standard load does."""
    with rig.kvd() as kvd:
        rig.load(kvd.socket)
        kvd.settle()
        run = partial(rig.measure, kvd.socket)
        standard, misses, handles = rig.interleave(
            run, partial(_misses, rig, kvd.socket),
            partial(run, "--connections", HANDLES, "--depth", HANDLES))
    yield Figure("GETs that all miss", mops(misses), "M/s", "standard", mops(standard), at_least=1)
    yield Figure(f"{HANDLES} handles with one operation each", mops(handles), "M/s", "standard",
                 mops(standard), at_least=0.25)
