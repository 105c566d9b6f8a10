"""Measures the floor, kvd and its peers in one run, and prints them as one table."""

import argparse
import dataclasses
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable, Iterator

from bench import (cache, cluster, growth, large, latency, llm, network, security, shapes, sizes,
                   small, storage, tier)
from bench.figures import Figure, text_table
from bench.peers import Missing
from bench.publish import publish
from bench.rig import MIB, ROOT, STANDARD_KEYS, Rig
from bench.servers import Failure

SECTIONS: dict[str, Callable[[Rig], Iterator[Figure]]] = {
    "rates": small.rates,
    "shapes": shapes.shapes,
    "habits": shapes.habits,
    "keys": small.many_keys,
    "rdma": small.rdma_path,
    "memory": small.memory,
    "sessions": small.sessions,
    "frames": small.frames,
    "tail": latency.tail,
    "curve": latency.curve,
    "large": large.blocks,
    "python": large.python,
    "pools": llm.pools,
    "mooncake": llm.mooncake,
    "vllm": llm.first_token,
    "sweep": large.sweep,
    "twitter": network.twitter,
    "tcp": network.tcp,
    "sizes": sizes.sizes,
    "memcached": network.memcached,
    "users": security.users,
    "tls": security.tls,
    "journal": storage.journal,
    "recovery": storage.recovery,
    "trace": cache.trace,
    "prefixes": cache.prefixes,
    "scan": cache.scan,
    "tier": tier.rates,
    "tier-prefixes": tier.prefixes,
    "copies": cluster.copies,
    "failover": cluster.failover,
    "growth": growth.growth,
    "planned": growth.planned,
    "steady": cluster.steady,
}


def count(text: str) -> int:
    scale = {"K": 1 << 10, "M": MIB}.get(text[-1:].upper(), 1)
    number = int(text[:-1] if scale > 1 else text) * scale
    if number < 1:
        raise ValueError(text)
    return number


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def separate_cores() -> list[str]:
    """The CPUs that we may use, with one hardware thread of each core first."""
    def is_second_thread(cpu: int) -> bool:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.exists() and int(re.split(r"\D", siblings.read_text())[0]) != cpu

    return [str(cpu) for cpu in sorted(sorted(os.sched_getaffinity(0)), key=is_second_thread)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m bench", description=__doc__)
    parser.add_argument("--only", type=words, default=list(SECTIONS),
                        help=f"some of these sections: {', '.join(SECTIONS)}")
    parser.add_argument("--repeats", type=count, default=5, help="of each figure (5)")
    parser.add_argument("--seconds", type=float, default=1, help="of each repeat (1)")
    parser.add_argument("--keys", type=count, default=STANDARD_KEYS, help="small keys (8M)")
    parser.add_argument("--cpus", type=words, default=separate_cores()[:2],
                        help="the server's CPU and the client's, such as 0,1")
    parser.add_argument("--trace", type=Path, help="a file of one key a line, plain or .xz")
    parser.add_argument("--block-trace", type=Path,
                        help="a file of one request a line, as block numbers, plain or .xz")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="what make built")
    parser.add_argument("--results", type=Path, help="the JSON file (BUILD/bench/results.json)")
    parser.add_argument("--publish", type=Path, metavar="PAGE",
                        help="measure nothing; put the last results into this page")
    arguments = parser.parse_args()
    arguments.results = arguments.results or arguments.build / "bench" / "results.json"
    if unknown := set(arguments.only) - set(SECTIONS):
        parser.error(f"no section {', '.join(sorted(unknown))}; there are {', '.join(SECTIONS)}")
    if len(arguments.cpus) != 2 or len(set(arguments.cpus) & set(separate_cores())) != 2:
        parser.error(f"--cpus needs two different CPUs out of {','.join(separate_cores())}")
    if not 0.01 <= arguments.seconds <= 60:
        parser.error("--seconds goes from 0.01 to 60")
    for trace in arguments.trace, arguments.block_trace:
        if trace and not trace.is_file():
            parser.error(f"the trace {trace} is not a file")
    if arguments.publish and not arguments.results.exists():
        parser.error(f"{arguments.results} is not there; run make bench first")
    return arguments


def describe(rig: Rig) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    virtual = "virtual " * ("hypervisor" in Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return (f"{os.cpu_count()} {virtual}CPUs ({(models or [platform.machine()])[0]}), "
            f"{memory_gib:.0f} GiB, Linux {platform.release().split('-')[0]}. {rig.keys:,} keys; "
            f"medians of {rig.repeats} repeats of {rig.seconds:g} s.")


def run_sections(rig: Rig, names: list[str]) -> tuple[list[Figure], bool]:
    """Returns the figures, and whether every section either ran or was skipped."""
    figures: list[Figure] = []
    whole, stopped = True, False
    began = time.monotonic()
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}, {time.monotonic() - began:.0f} s] {name}", file=sys.stderr)
        taken: list[Figure] = []
        try:
            for figure in SECTIONS[name](rig):
                taken.append(figure)
        except Missing as reason:
            taken.append(Figure(name, note=f"skipped: {reason}"))
        except (Failure, OSError, subprocess.TimeoutExpired) as reason:
            taken.append(Figure(name, note=f"FAILED: {' '.join(str(reason).split())}"))
            whole = False
        except KeyboardInterrupt:
            taken.append(Figure(name, note="stopped"))
            stopped = True
        figures += [dataclasses.replace(figure, section=name) for figure in taken]
        if stopped:
            return figures, False
    return figures, whole


def main() -> int:
    arguments = parse_arguments()
    if arguments.publish:
        try:
            publish(json.loads(arguments.results.read_text()), arguments.publish)
        except Failure as reason:
            sys.exit(str(reason))
        return 0

    if (load := os.getloadavg()[0]) > (os.cpu_count() or 1) - 1:
        print(f"the load average is {load:.1f}; the figures need two idle CPUs", file=sys.stderr)
    # As an exception, so that the servers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kvd-bench-") as sockets, \
            tempfile.TemporaryDirectory(prefix="data-", dir=arguments.results.parent) as disk:
        rig = Rig(arguments.build.resolve(), Path(sockets), Path(disk).resolve(),
                  int(arguments.cpus[0]), int(arguments.cpus[1]), arguments.repeats,
                  arguments.seconds, arguments.keys, arguments.trace, arguments.block_trace)
        figures, whole = run_sections(rig, arguments.only)

    results = {"setup": describe(rig), "figures": [figure.to_json() for figure in figures],
               "curves": rig.curves}
    arguments.results.write_text(json.dumps(results, indent=1) + "\n")
    verdicts = [figure.met for figure in figures if figure.met is not None]
    print(f"{results['setup']}\n\n{text_table(figures)}\n\n{sum(verdicts)} of {len(verdicts)} "
          f"targets met. Every sample is in {os.path.relpath(arguments.results)}.")
    return 0 if whole else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("\nstopped")
