"""What every section measures with: the programs, two CPUs, and interleaved repeats."""

import dataclasses
import itertools
import json
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Optional, Sequence

from bench import peers
from bench.servers import Failure, Kvd, Memcached, Valkey, free_port, output_of

ROOT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
STANDARD_KEYS = 8 * MIB
SLOW_REPEATS = 3
# Two seconds after a program frees its memory, a virtual machine hands that back to its host, and
# whatever runs meanwhile does so at half speed.
FREED_PAGES_S = 2.7

Report = dict[str, Any]
Curve = list[tuple[float, float]]


def endpoint() -> str:
    return f"127.0.0.1:{free_port()}"


def column(reports: Sequence[Report], name: str, per: float = 1) -> list[float]:
    return [report[name] / per for report in reports]


def mops(reports: Sequence[Report]) -> list[float]:
    return column(reports, "ops_per_s", 1e6)


def latency_ns(reports: Sequence[Report], quantile: str) -> list[float]:
    return [report["latency_ns"][quantile] for report in reports]


@dataclasses.dataclass
class Rig:
    build: Path
    sockets: Path  # a short path, for sockets and logs
    disk: Path  # for data that must reach a real disk
    server_cpu: int
    client_cpu: int
    repeats: int
    seconds: float
    keys: int
    trace: Optional[Path]
    block_trace: Optional[Path]
    curves: dict[str, dict[str, Curve]] = dataclasses.field(default_factory=dict)
    serial: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def interleave(self, *measures: Callable[[], Report], slow: bool = False) -> list[list[Report]]:
        """Runs the measures in turn, round after round. Returns the reports of each."""
        repeats = min(self.repeats, SLOW_REPEATS) if slow else self.repeats
        rounds = [[measure() for measure in measures] for _ in range(repeats)]
        return [list(reports) for reports in zip(*rounds)]

    def budget(self, keys: int) -> str:
        """A `memory` with room to spare for this many standard keys."""
        return f"{max(keys * 128 // MIB, 64)}M"

    def stem(self) -> Path:
        return self.sockets / str(next(self.serial))

    def kvd(self, settings: Optional[dict[str, object]] = None, pin_worker: bool = True,
            cpus: Sequence[int] = ()) -> Kvd:
        """One worker on the server's CPU. cpus confines all the daemon's threads."""
        standard: dict[str, object] = {"memory": self.budget(self.keys), "workers": 1}
        if pin_worker:
            standard["cpus"] = self.server_cpu
        return Kvd(self.build / "bin", self.stem(), {**standard, **(settings or {})}, cpus)

    def memcached(self, megabytes: int) -> Memcached:
        return Memcached(peers.memcached().program, self.stem(), megabytes, [self.server_cpu])

    def valkey(self, cpus: Sequence[int], directory: Optional[Path] = None,
               *options: object) -> Valkey:
        return Valkey(peers.valkey().program, self.stem(), directory or self.disk, cpus, *options)

    def kvbench(self, address: str, *arguments: object, feed: Optional[bytes] = None) -> Report:
        command = [self.build / "bin" / "kvbench", "-s", address, "--json", "--quiet",
                   "--cpus", self.client_cpu, *arguments]
        return dict(json.loads(output_of(command, input=feed)))

    def load(self, address: str, *arguments: object) -> Report:
        return self.kvbench(address, "--keys", self.keys, "--duration", 0, *arguments)

    def measure(self, address: str, *arguments: object) -> Report:
        """The standard load on keys that are stored already. Later arguments override it."""
        report = self.kvbench(address, "--no-load", "--keys", self.keys, "--duration",
                              f"{self.seconds * 1000:.0f}ms", *arguments)
        if report["misses"]:
            raise Failure(f"{report['misses']} GETs missed keys that had been stored")
        return report

    def tool(self, name: str, *arguments: object, cpus: Sequence[int] = ()) -> Report:
        return dict(json.loads(output_of([self.build / "bench" / name, *arguments], cpus)))

    def floor(self, program: str = "floor") -> Report:
        report = self.tool(program, self.server_cpu, self.client_cpu)
        time.sleep(FREED_PAGES_S)
        return report
