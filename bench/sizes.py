"""Values of every size over loopback TCP beside Valkey and memcached, and the step at 4096."""

import dataclasses
import statistics
from functools import partial
from typing import Callable, Iterator

from bench import peers
from bench.figures import Figure
from bench.rig import MIB, STANDARD_KEYS, Report, Rig, column, endpoint
from bench.servers import Failure, Kvd, Memcached, Valkey

KIB = 1 << 10
SIZES = (32, 256, KIB, 4096, 4097, 5000, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 256 * KIB, MIB)
VERBS = ("GET", "PUT")
CONNECTIONS = 4
MOST_DEPTH = 64  # of each connection
BYTES_IN_FLIGHT = 2 * MIB
STORED_BYTES = 128 * MIB  # several times a CPU's cache
MOST_KEYS = 256 * KIB
# There are many figures, so each sample takes this share of the usual time.
BRIEF = 0.2


@dataclasses.dataclass
class Load:
    size: int
    keys: int
    connections: int
    depth: int  # of each connection

    @property
    def title(self) -> str:
        unit, name = next(pair for pair in ((MIB, "MiB"), (KIB, "KiB"), (1, "B"))
                          if self.size % pair[0] == 0)
        return f"{self.size // unit:,} {name}"

    @property
    def data(self) -> tuple[object, ...]:
        return ("--keys", self.keys, "--value-size", self.size, "--connections", self.connections,
                "--depth", self.connections * self.depth)


def pipelined(rig: Rig, size: int) -> Load:
    keys = min(STORED_BYTES // size, MOST_KEYS) * min(rig.keys, STANDARD_KEYS) // STANDARD_KEYS
    depth = min(BYTES_IN_FLIGHT // CONNECTIONS // size, MOST_DEPTH)
    return Load(size, max(keys, CONNECTIONS), CONNECTIONS, max(depth, 1))


def one_at_a_time(load: Load) -> Load:
    return dataclasses.replace(load, connections=1, depth=1)


def kops(reports: list[Report]) -> list[float]:
    return column(reports, "ops_per_s", 1e3)


def sampled(rig: Rig, address: str, load: Load, verb: str, *more: object) -> Callable[[], Report]:
    return partial(rig.measure, address, *load.data, "--reads", 100 * (verb == "GET"),
                   "--duration", f"{rig.seconds * BRIEF * 1000:.0f}ms", *more)


def valkey_benchmark(rig: Rig, valkey: Valkey, load: Load, verb: str) -> Callable[[], Report]:
    """It counts requests and not time, so a short run first finds how many fill a sample."""
    def run(requests: float) -> Report:
        return valkey.benchmark("-t", "get" if verb == "GET" else "set", "-d", load.size, "-r",
                                load.keys, "-c", load.connections, "-P", load.depth, "-n",
                                int(requests), cpu=rig.client_cpu)

    trial = 200 * load.connections * load.depth
    rate = min(run(trial)["ops_per_s"], trial * 1000)  # its clock counts whole milliseconds
    return partial(run, max(rate * rig.seconds * BRIEF, trial))


def fill_valkey(valkey: Valkey, load: Load) -> None:
    command = b"*3\r\n$3\r\nSET\r\n$16\r\nkey:%012d\r\n$%d\r\n%s\r\n"
    value = b"v" * load.size
    valkey.tool("cli", "--pipe",
                feed=b"".join(command % (n, load.size, value) for n in range(load.keys)))


def _store(rig: Rig, load: Load, kvd: Kvd, valkey: Valkey, memcached: Memcached) -> None:
    rig.load(kvd.socket, *load.data)
    rig.load(memcached.address, *load.data)
    fill_valkey(valkey, load)


def _beside_peers(rig: Rig, load: Load, verb: str, target: float, kvd: Kvd, valkey: Valkey,
                  memcached: Memcached) -> Figure:
    rivals = [(peers.valkey().name, valkey_benchmark(rig, valkey, load, verb)),
              (peers.memcached().name, sampled(rig, memcached.address, load, verb))]
    if verb == "GET":
        rivals.append((f"{peers.memcached().name}, mg",
                       sampled(rig, memcached.address, load, verb, "--meta")))
    ours, *theirs = rig.interleave(sampled(rig, kvd.tcp, load, verb),
                                   *(measure for _, measure in rivals))
    if "keyspace_misses:0" not in valkey.tool("cli", "info", "stats").split():
        raise Failure("valkey-benchmark asked for keys that were not stored")
    name, fastest = max(zip((name for name, _ in rivals), map(kops, theirs)),
                        key=lambda rival: statistics.median(rival[1]))
    how = "one at a time" if load.connections == 1 else f"{load.connections} x depth {load.depth}"
    return Figure(f"TCP, {load.title} {verb}, {how}", kops(ours), "k/s", name, fastest,
                  at_least=target)


def _beside_4096(rig: Rig, kvd: Kvd) -> Iterator[Figure]:
    """Each size has keys of its own, so that the two can take turns."""
    small = dataclasses.replace(pipelined(rig, 4096), connections=1, depth=256)
    loads = (dataclasses.replace(small, size=4097), small)
    for load in loads:
        rig.load(kvd.socket, *load.data, "--prefix", load.size)
    for link, address in (("shared memory", kvd.socket), ("TCP", kvd.tcp)):
        for how, pair in (("depth 256", loads), ("one at a time", [*map(one_at_a_time, loads)])):
            for verb in VERBS:
                above, below = rig.interleave(
                    *(sampled(rig, address, load, verb, "--prefix", load.size) for load in pair))
                yield Figure(f"{link}, 4,097 B {verb}, {how}", kops(above), "k/s", "4,096 B",
                             kops(below), at_least=0.85)


def sizes(rig: Rig) -> Iterator[Figure]:
    with rig.valkey([rig.server_cpu], rig.sockets) as valkey, \
            Memcached(peers.memcached().program, rig.stem(), 4096, [rig.server_cpu],
                      "-I", "2m") as memcached, \
            rig.kvd({"memory": "2G", "listen": endpoint()}, cpus=[rig.server_cpu]) as kvd:
        servers = (kvd, valkey, memcached)
        for load in (pipelined(rig, size) for size in SIZES):
            _store(rig, load, *servers)
            for verb in VERBS:
                yield _beside_peers(rig, load, verb, 1.2 if load.size <= 64 * KIB else 1, *servers)
            for verb in VERBS if load.size == 8 * KIB else ():
                yield _beside_peers(rig, one_at_a_time(load), verb, 1, *servers)
        yield from _beside_4096(rig, kvd)
