"""Planned changes to a managed cluster: how fast a node takes its copy, and what clients notice."""

import contextlib
import datetime
import json
import signal
import subprocess
import time
from typing import Iterator, Sequence

from bench.cluster import address_of, managed, own_stats
from bench.figures import Figure
from bench.network import PIPELINED
from bench.rig import MIB, Rig, endpoint
from bench.servers import PATIENCE_S, Failure, Kvd, output_of, pinned

BEGAN = "slots to other nodes"
ENDED = "new copies are in sync"


def _logged_at(node: Kvd, text: str) -> float:
    """Waits for the first line with this text, and returns its time."""
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        for line in node.log.read_text().splitlines():
            if text in line:
                stamp = line.split()[0].replace("Z", "+00:00")
                return datetime.datetime.fromisoformat(stamp).timestamp()
        time.sleep(0.01)
    raise Failure(f"a node never logged \"{text}\": {node.log.read_text()}")


@contextlib.contextmanager
def _founder(rig: Rig, memory: str) -> Iterator[Kvd]:
    with managed(rig, 1, {"memory": memory, "prefault": "true"}, [rig.server_cpu]) as nodes:
        yield nodes[0]


def _learner(rig: Rig, founder: Kvd) -> Kvd:
    """It gets a copy of every slot. It runs on the client's CPU, as there is no third."""
    return rig.kvd({**founder.settings, "cluster.node": "learner", "listen": endpoint(),
                    "cpus": rig.client_cpu}, cpus=[rig.client_cpu])


def _copy_and_load_rates(rig: Rig, memory: str, keys: int,
                         shape: Sequence[object]) -> dict[str, float]:
    with _founder(rig, memory) as founder:
        load = rig.kvbench(founder.tcp, "--keys", keys, "--ops", keys, "--no-load", "--reads", 0,
                           "--dist", "sequential", "--duration", "10m", *shape)
        stored = own_stats(founder)["keys"]
        founder.settle()
        with _learner(rig, founder):
            seconds = _logged_at(founder, ENDED) - _logged_at(founder, BEGAN)
    return {"copied": stored / seconds, "loaded": load["ops_per_s"]}


def _client_rates(rig: Rig) -> dict[str, float]:
    def sample() -> tuple[int, float]:
        stats = own_stats(founder)
        return stats["gets"] + stats["puts"], time.monotonic()

    def rate_since(start: tuple[int, float]) -> float:
        count, now = sample()
        return (count - start[0]) / (now - start[1])

    with _founder(rig, rig.budget(rig.keys)) as founder:
        rig.load(founder.socket)
        founder.settle()
        load = subprocess.Popen(
            pinned((), [rig.build / "bin" / "kvbench", "-s", founder.tcp, "--quiet", "--no-load",
                        "--keys", rig.keys, "--cpus", rig.client_cpu, "--duration", "10m",
                        *PIPELINED]), stdout=subprocess.DEVNULL)
        try:
            time.sleep(0.5)
            start = sample()
            time.sleep(rig.seconds)
            before = rate_since(start)
            with _learner(rig, founder):
                _logged_at(founder, BEGAN)
                start = sample()
                _logged_at(founder, ENDED)
                return {"before": before, "during": rate_since(start)}
        finally:
            load.kill()
            load.wait()


def _change_everything(rig: Rig, nodes: Sequence[Kvd], stack: contextlib.ExitStack) -> None:
    def control(*words: object) -> None:
        output_of([nodes[0].kvctl, "-s", nodes[0].socket, "--timeout", "60s", "cluster", *words])

    for node in nodes:
        node.__exit__()
        node.__enter__()
        control("wait")
    stack.enter_context(rig.kvd({**nodes[0].settings, "cluster.node": "fourth",
                                 "listen": endpoint()}, pin_worker=False))
    control("wait")
    control("remove", nodes[1].settings["cluster.node"])


def planned(rig: Rig) -> Iterator[Figure]:
    """A rolling restart of three nodes, growth to four and a removal, under a verified load."""
    keys = ("--keys", 10_000, "--value-size", "0-16K", "--verify")
    with contextlib.ExitStack() as stack:
        nodes = stack.enter_context(managed(rig, 3, {"memory": "256M"}))
        rig.kvbench(address_of(nodes), *keys, "--duration", 0)
        load = subprocess.Popen(
            pinned((), [rig.build / "bin" / "kvbench", "-s", address_of(nodes), "--json", "--quiet",
                        *keys, "--no-load", "--reads", 50, "--depth", 16, "--duration", "10m"]),
            stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        try:
            _change_everything(rig, nodes, stack)
        finally:
            load.send_signal(signal.SIGINT)
            report = json.loads(load.communicate(timeout=PATIENCE_S)[0])
    yield Figure("a rolling restart, a join and a removal: calls that went wrong",
                 [sum(report[name] for name in ("errors", "unknown", "wrong", "misses"))],
                 at_most=0)
    yield Figure("  the slowest call", [report["latency_ns"]["max"] / 1e6], "ms", at_most=500)


def growth(rig: Rig) -> Iterator[Figure]:
    large_keys = max(rig.keys // 8192, 16)
    small, large, clients = rig.interleave(
        lambda: _copy_and_load_rates(rig, rig.budget(rig.keys), rig.keys, PIPELINED),
        lambda: _copy_and_load_rates(rig, f"{large_keys * 5 // 4 + 32}M", large_keys,
                                     ("--value-size", MIB, "--depth", 8)),
        lambda: _client_rates(rig), slow=True)
    for what, runs, per, unit, least in (("small keys", small, 1e6, "M/s", 0.5),
                                         ("values of 1 MiB", large, 1e9 / MIB, "GB/s", 0.7)):
        yield Figure(f"a learner takes {what} over TCP", [run["copied"] / per for run in runs],
                     unit, "kvbench loads them", [run["loaded"] / per for run in runs],
                     at_least=least)
    yield Figure("clients over TCP, while a copy is under way",
                 [run["during"] / 1e6 for run in clients], "M/s", "before",
                 [run["before"] / 1e6 for run in clients], at_least=0.5)
