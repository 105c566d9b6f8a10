"""What an LLM server asks of its cache, from Python: pools, blocks, lookups and a first token."""

import json
import os
import subprocess
import sys
from functools import partial
from typing import Any, Iterator, Sequence

from bench import peers
from bench.figures import Figure
from bench.rig import MIB, ROOT, SLOW_REPEATS, Rig, column
from bench.servers import output_of

OFFLINE = ROOT / "tools" / "offline"

# Llama 3 8B's blocks of 16 tokens, and as many bytes in all as the section `large` has.
BLOCK_SIZE, BLOCK_PIECES, BLOCK_COUNT, BATCH = 2 * MIB, 64, 224, 16
POOLS = (("a registered pool", 1, "registered"),
         (f"{BLOCK_PIECES} pieces in kvd's buffer", BLOCK_PIECES, "allocated"),
         (f"{BLOCK_PIECES} pieces in a registered pool", BLOCK_PIECES, "registered"))

LINKS = {"host": "one host", "tcp": "TCP"}
AGAINST_MOONCAKE = {"64 KiB": 1.5, "2 MiB": 1, "32 MiB": 1}
PROMPT_TOKENS = 1000


def _report(rig: Rig, command: Sequence[object], cpus: Sequence[int], *paths: object) -> Any:
    path = os.pathsep.join(map(str, [rig.build / "python", ROOT, *paths]))
    return json.loads(output_of(command, cpus, env={**os.environ, "PYTHONPATH": path}))


def _need_own_network() -> None:
    if subprocess.run([OFFLINE, "true"], capture_output=True).returncode:
        raise peers.Missing("this user gets no network namespace")


def pools(rig: Rig) -> Iterator[Figure]:
    blocks = ("--keys", BLOCK_COUNT, "--value-size", BLOCK_SIZE)
    with rig.kvd({"memory": "1G"}) as kvd:
        rig.load(kvd.socket, *blocks)
        for kind, reads in (("GET", 100), ("PUT", 0)):
            from_c, *from_python = rig.interleave(
                partial(rig.measure, kvd.socket, *blocks, "--reads", reads, "--depth", BATCH),
                *(partial(_report, rig, [sys.executable, "-B", "-m", "bench.python_pool",
                                         kvd.socket, kind, memory, BLOCK_COUNT, pieces, BATCH,
                                         rig.seconds], [rig.client_cpu])
                  for _, pieces, memory in POOLS))
            for (title, _, _), reports in zip(POOLS, from_python):
                yield Figure(f"2 MiB {kind} from Python, {title}", column(reports, "gb_per_s"),
                             "GB/s", "C", column(from_c, "gb_per_s"), at_least=0.85)


def mooncake(rig: Rig) -> Iterator[Figure]:
    _need_own_network()
    peer = peers.mooncake()
    for link, title in LINKS.items():
        report = _report(rig, [OFFLINE, sys.executable, "-B", "-m", "bench.beside_mooncake",
                               rig.build, rig.stem(), link, rig.server_cpu, rig.client_cpu,
                               rig.repeats, rig.seconds], (), peer.program)
        ours, theirs = report["kvd"], report["mooncake"]
        for size, target in AGAINST_MOONCAKE.items():
            for kind in ("GET", "PUT"):
                name = f"{size} {kind}"
                yield Figure(f"batches of {name} from Python, {title}", ours[name], "GB/s",
                             peer.name, theirs[name], at_least=target)
        yield Figure(f"lookups of 128 keys from Python, {title}", ours["lookups"], "k/s",
                     peer.name, theirs["lookups"], at_least=3)


def first_token(rig: Rig) -> Iterator[Figure]:
    python = ROOT / "build" / "engines" / "bin" / "python"
    if not python.exists():
        raise peers.Missing("no vLLM; `make engines` installs it")
    _need_own_network()
    with rig.kvd({"memory": "1G", "when_full": "evict"}, pin_worker=False) as kvd:
        report = _report(rig, [OFFLINE, python, ROOT / "tests" / "engines" / "first_token.py",
                               kvd.socket, PROMPT_TOKENS, min(rig.repeats, SLOW_REPEATS)],
                         [rig.server_cpu, rig.client_cpu])
    yield Figure(f"vLLM on the CPU, first token after {PROMPT_TOKENS:,}, warm kvd", report["warm"],
                 "ms", "cold", report["cold"])
