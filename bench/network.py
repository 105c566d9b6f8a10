"""kvd against Valkey and memcached over loopback TCP, with one server thread each."""

from functools import partial
from typing import Iterator

from bench import peers
from bench.figures import Figure
from bench.rig import MIB, Report, Rig, endpoint, mops
from bench.servers import Failure, Valkey
from bench.shapes import TWITTER, TWITTER_READS

CONNECTIONS = 4
DEPTH = 64
PIPELINED = ("--connections", CONNECTIONS, "--depth", CONNECTIONS * DEPTH)

# valkey-benchmark counts requests, not time. It is asked for this many a second of the run.
VALKEY_REQUESTS_PER_S = 2_000_000


def fill_valkey(rig: Rig, valkey: Valkey) -> None:
    """Stores kvbench's keys, unless they came from the snapshot, and saves that snapshot."""
    if int(valkey.tool("cli", "dbsize")) == rig.keys:
        return
    command = b"*3\r\n$3\r\nSET\r\n$16\r\n%016d\r\n$32\r\n%032x\r\n"
    # A value that looks random, as kvbench's do, so that the snapshot does not compress.
    odd, mask = 0x9e3779b97f4a7c15f39cc0605cedc835, (1 << 128) - 1
    for first in range(0, rig.keys, MIB):
        numbers = range(first, min(first + MIB, rig.keys))
        valkey.tool("cli", "--pipe", feed=b"".join(command % (n, n * odd & mask) for n in numbers))
    if int(valkey.tool("cli", "dbsize")) != rig.keys:
        raise Failure("Valkey did not store every key")
    valkey.tool("cli", "save")


def _valkey_gets(rig: Rig, valkey: Valkey) -> Report:
    return valkey.benchmark("-c", CONNECTIONS, "-P", DEPTH, "-r", rig.keys, "-n",
                            int(2 * rig.seconds * VALKEY_REQUESTS_PER_S), "GET", "0000__rand_int__",
                            cpu=rig.client_cpu)


def tcp(rig: Rig) -> Iterator[Figure]:
    with rig.valkey([rig.server_cpu]) as valkey, \
            rig.kvd({"listen": endpoint()}, cpus=[rig.server_cpu]) as kvd:
        fill_valkey(rig, valkey)
        rig.load(kvd.socket)
        ours, theirs = rig.interleave(partial(rig.measure, kvd.tcp, *PIPELINED),
                                      partial(_valkey_gets, rig, valkey))
        if "keyspace_misses:0" not in valkey.tool("cli", "info", "stats").split():
            raise Failure("valkey-benchmark asked for keys that were not stored")
        name = peers.valkey().name
        yield Figure("TCP, 4 connections of depth 64", mops(ours), "M/s", name, mops(theirs),
                     at_least=4)
        yield Figure("resident size with the keys stored", [kvd.memory_mib("VmRSS")], "MiB", name,
                     [valkey.memory_mib("VmRSS")])


def twitter(rig: Rig) -> Iterator[Figure]:
    """kvbench drives all three, each in its own protocol."""
    shape = TWITTER.arguments(rig)
    cpus = [rig.server_cpu]
    with rig.kvd({"listen": endpoint(), "memory": TWITTER.memory(rig)}, cpus=cpus) as kvd, \
            rig.valkey(cpus) as valkey, \
            rig.memcached(int(TWITTER.memory(rig).removesuffix("M")) + 64) as cache:
        addresses = (kvd.tcp, valkey.address, cache.address)
        for address in addresses:
            rig.load(address, *shape, *PIPELINED)
        for title, load in (("4 connections of depth 64", PIPELINED),
                            ("one at a time", ("--depth", 1))):
            ours, *others = rig.interleave(*(
                partial(rig.measure, address, *shape, "--reads", TWITTER_READS, *load, "--meta")
                for address in addresses))
            for peer, theirs in zip((peers.valkey(), peers.memcached()), others):
                yield Figure(f"Twitter's shape over TCP, {title}", mops(ours), "M/s", peer.name,
                             mops(theirs))


def memcached(rig: Rig) -> Iterator[Figure]:
    listen = endpoint()
    loads = (("pipelined get", PIPELINED, 1.5), ("pipelined mg", (*PIPELINED, "--meta"), 1.5),
             ("one at a time", ("--depth", 1), 1))
    with rig.memcached(max(rig.keys * 256 // MIB, 64)) as peer, \
            rig.kvd({"memcached.listen": listen}, cpus=[rig.server_cpu]) as kvd:
        rig.load(kvd.socket)
        rig.load(peer.address)
        for title, arguments, target in loads:
            ours, theirs = rig.interleave(partial(rig.measure, f"memcached://{listen}", *arguments),
                                          partial(rig.measure, peer.address, *arguments))
            yield Figure(f"memcached's protocol, {title}", mops(ours), "M/s",
                         peers.memcached().name, mops(theirs), at_least=target)
