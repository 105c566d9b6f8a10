"""A managed cluster: the pause at a failover beside Valkey Cluster's, and what copies cost."""

import contextlib
import json
import signal
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Iterator, Sequence

from bench import peers
from bench.figures import Figure
from bench.network import CONNECTIONS, DEPTH, PIPELINED
from bench.rig import Report, Rig, column, endpoint, mops
from bench.servers import (PATIENCE_S, Etcd, Failure, Kvd, Server, Valkey, answers, free_port,
                           output_of, pinned)

FAULTS = {"kill": signal.SIGKILL, "hang": signal.SIGSTOP}
GRACE_MS = 300
FAILOVER_KEYS = 100_000
STEADY_SECONDS = 600  # times SECONDS
VALKEY_SETS_PER_S = 500_000


@contextlib.contextmanager
def managed(rig: Rig, count: int, settings: dict[str, object],
            cpus: Sequence[int] = ()) -> Iterator[list[Kvd]]:
    """Nodes of one worker each, with two copies of every key, once the cluster is healthy."""
    with contextlib.ExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory(dir=rig.disk))
        etcd = stack.enter_context(Etcd(peers.etcd(), rig.stem(), Path(data)))
        nodes = [stack.enter_context(rig.kvd(
            {"listen": endpoint(), "cluster.etcd": etcd.url, "cluster.node": f"node{number}",
             **settings}, pin_worker=bool(cpus), cpus=cpus)) for number in range(count)]
        output_of([nodes[0].kvctl, "-s", nodes[0].socket, "--timeout", "60s", "cluster", "wait"])
        yield nodes


def address_of(nodes: Sequence[Kvd]) -> str:
    return "tcp://" + ",".join(str(node.settings["listen"]) for node in nodes)


def own_stats(node: Kvd) -> dict[str, int]:
    """One node's counters, and not the cluster's."""
    return dict(json.loads(output_of([node.kvctl, "-s", node.socket, "stats", "--json", "--node",
                                      node.settings["cluster.node"]])))


def strike(server: Server, fault: str) -> None:
    server.process.send_signal(FAULTS[fault])


def _kvd_pause(rig: Rig, lease_ms: int, fault: str) -> Report:
    keys = ("--keys", FAILOVER_KEYS, "--verify")
    with managed(rig, 3, {"memory": "128M", "cluster.lease": f"{lease_ms}ms"}) as nodes:
        rig.kvbench(address_of(nodes), *keys, "--duration", 0)
        load = subprocess.Popen(
            pinned((), [rig.build / "bin" / "kvbench", "-s", address_of(nodes), "--json", "--quiet",
                        *keys, "--no-load", "--reads", 50, "--depth", 16, "--duration",
                        f"{2000 + 2 * lease_ms}ms"]),
            stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        time.sleep(1)
        strike(nodes[1], fault)
        report = dict(json.loads(load.communicate(timeout=PATIENCE_S)[0]))
        nodes[1].process.kill()
    if report["wrong"] or report["misses"]:
        raise Failure(f"a {fault} lost writes: {report}")
    return report


def _wait_for_valkey(server: Valkey, command: Sequence[str], text: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while text not in server.tool("cli", *command):
        if time.monotonic() > deadline:
            raise Failure(f"Valkey never said {text}")
        time.sleep(0.1)


def _valkey_pause(rig: Rig, timeout_ms: int, fault: str) -> Report:
    """From the fault until the replica takes a write, which flatters a real client."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(rig.valkey((), Path(stack.enter_context(
            tempfile.TemporaryDirectory(dir=rig.disk))), "--cluster-enabled", "yes",
            "--cluster-port", free_port(), "--cluster-node-timeout", timeout_ms,
            "--repl-diskless-sync-delay", 0)) for _ in range(6)]
        servers[0].tool("cli", "--cluster", "create", "--cluster-replicas", 1, "--cluster-yes",
                        *(f"127.0.0.1:{server.port}" for server in servers))
        for server in servers:
            _wait_for_valkey(server, ("cluster", "info"), "cluster_state:ok")
        write = b"SET key value\r\n"
        primary = next(each for each in servers if answers(each.port, write, b"+OK"))
        _wait_for_valkey(primary, ("info", "replication"), "state=online")
        replica = next(each for each in servers if f"master_port:{primary.port}\r"
                       in each.tool("cli", "info", "replication"))
        answers(primary.port, write, b"+OK")
        time.sleep(2 + timeout_ms / 1000)  # for the others to hear of the replica

        began = time.monotonic()
        strike(primary, fault)
        while not answers(replica.port, write, b"+OK") and time.monotonic() < began + 60:
            time.sleep(0.005)
        pause_ms = 1000 * (time.monotonic() - began)
        for server in servers:
            server.process.kill()
    return {"longest_pause_ms": pause_ms}


def failover(rig: Rig) -> Iterator[Figure]:
    for lease_ms in (1000, 200):
        for fault in FAULTS:
            ours, theirs = (column(reports, "longest_pause_ms") for reports in rig.interleave(
                partial(_kvd_pause, rig, lease_ms, fault),
                partial(_valkey_pause, rig, lease_ms, fault), slow=True))
            yield Figure(f"pause after a {fault}, lease {lease_ms} ms, longest", [max(ours)], "ms",
                         at_most=lease_ms + GRACE_MS)
            yield Figure("  the median, beside a peer", ours, "ms",
                         f"{peers.valkey().name} Cluster", theirs)


def steady(rig: Rig) -> Iterator[Figure]:
    """Three nodes and two clients keep both CPUs busy, and no node may be taken for dead."""
    seconds = STEADY_SECONDS * rig.seconds
    with managed(rig, 3, {"memory": "256M"}) as nodes:
        before = own_stats(nodes[0])["cluster_epoch"]
        command = [rig.build / "bin" / "kvbench", "-s", address_of(nodes), "--json", "--quiet",
                   "--keys", "1M", "--reads", 50, "--threads", 2, "--depth", 1024, "--duration",
                   f"{seconds * 1000:.0f}ms"]
        result = subprocess.run(pinned((), command), capture_output=True,
                                timeout=seconds + PATIENCE_S)
        if result.returncode != 0:
            raise Failure(f"kvbench failed: {result.stderr.decode(errors='replace')}")
        yield Figure(f"changes of the map in {seconds:g} s at full load",
                     [own_stats(nodes[0])["cluster_epoch"] - before], at_most=0)


def _valkey_sets(rig: Rig, valkey: Valkey) -> Report:
    return valkey.benchmark("-c", CONNECTIONS, "-P", DEPTH, "-r", rig.keys, "-n",
                            int(2 * rig.seconds * VALKEY_SETS_PER_S), "SET", "0000__rand_int__",
                            "v" * 32, cpu=rig.client_cpu)


def _put_rates(rig: Rig, nodes: Sequence[Kvd]) -> Figure:
    cpus = [rig.server_cpu]
    with tempfile.TemporaryDirectory(dir=rig.disk) as first, \
            tempfile.TemporaryDirectory(dir=rig.disk) as second, \
            rig.valkey(cpus, Path(first), "--repl-diskless-sync-delay", 0) as primary, \
            rig.valkey(cpus, Path(second), "--replicaof", "127.0.0.1", primary.port) as replica:
        _wait_for_valkey(replica, ("info", "replication"), "master_link_status:up")
        ours, theirs = rig.interleave(
            partial(rig.measure, address_of(nodes), *PIPELINED, "--reads", 0),
            partial(_valkey_sets, rig, primary))
    return Figure("two copies: PUT over TCP, 4 connections of depth 64", mops(ours), "M/s",
                  f"{peers.valkey().name} with a replica", mops(theirs), at_least=2)


def _round_trips(rig: Rig, nodes: Sequence[Kvd]) -> Figure:
    """Each request frame has one reply. A long lease keeps heartbeats out of the count."""
    output_of([nodes[0].kvctl, "-s", nodes[0].socket, "cluster", "lease", "60s"])
    before = nodes[0].stats()["frames_in"]
    report = rig.measure(address_of(nodes), "--reads", 0, "--depth", 1)
    trips = (nodes[0].stats()["frames_in"] - before) / report["ops"]
    return Figure("two copies: round trips of a lone PUT", [round(trips, 2)], at_most=2)


def _idle_share(rig: Rig, nodes: Sequence[Kvd]) -> Figure:
    seconds = 5 * rig.seconds
    nodes[0].settle()
    before = nodes[0].cpu_seconds()
    time.sleep(seconds)
    return Figure("two copies: CPU of an idle node",
                  [100 * (nodes[0].cpu_seconds() - before) / seconds], "%", at_most=2)


def _get_rates(rig: Rig, nodes: Sequence[Kvd]) -> Iterator[Figure]:
    """A fixed cluster of two shows what it costs only to share the CPU and to split the load.

    A cluster of one member shows the rest: the client's map, and the worker's check of each slot.
    """
    cpus = [rig.server_cpu]
    deep = ("--reads", 100, "--connections", CONNECTIONS, "--depth", 2048)
    with contextlib.ExitStack() as stack:
        registry = stack.enter_context(rig.memcached(64)).address.removeprefix("memcached://")
        single = stack.enter_context(rig.kvd({"listen": endpoint()}, cpus=cpus))
        fixed = [stack.enter_context(rig.kvd(
            {"listen": endpoint(), "registry.servers": registry, "cluster.node": name,
             "cluster.members": "a,b"}, cpus=cpus)) for name in "ab"]
        member, = stack.enter_context(managed(rig, 1, {}, cpus))
        rig.load(member.tcp, *PIPELINED)
        rig.load(single.socket)
        rig.load(fixed[0].tcp, *PIPELINED)
        ours, alone, sharded, sole = rig.interleave(*(
            partial(rig.measure, address, *deep)
            for address in (address_of(nodes), single.tcp, fixed[0].tcp, member.tcp)))
    yield Figure("two copies: GET over TCP, 4 connections of depth 512", mops(ours), "M/s",
                 "single node", mops(alone), at_least=0.9)
    yield Figure("  the same, beside two nodes with one copy", mops(ours), "M/s", "fixed cluster",
                 mops(sharded))
    yield Figure("  the same for a managed node that has the CPU to itself", mops(sole), "M/s",
                 "single node", mops(alone))


def copies(rig: Rig) -> Iterator[Figure]:
    """Both nodes share the one CPU that the single node has to itself."""
    cpus = [rig.server_cpu]
    with managed(rig, 2, {}, cpus) as nodes:
        rig.load(address_of(nodes), *PIPELINED)
        yield from _get_rates(rig, nodes)
        yield _put_rates(rig, nodes)
        yield _idle_share(rig, nodes)
        yield _round_trips(rig, nodes)
