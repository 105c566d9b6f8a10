"""Latency under load, and how much of its tail is kvd's own."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Iterator

from bench.figures import Figure
from bench.rig import MIB, Report, Rig, column, endpoint, latency_ns, mops

STEP_LIMIT_US = 100
LONG_STEP_NS = 1 << 16  # the last bucket of kvd's histograms that lies under the limit
LOADS = (0.05, 0.2, 0.4, 0.6, 0.75, 0.9)
QUANTILES = {"p50": "median", "p99": "p99", "p999": "p99.9"}


def _bound_us(buckets: list[tuple[float, int]], share: float) -> float:
    """The bound of the bucket that holds this quantile. The open one counts as twice the last."""
    wanted = share * buckets[-1][1]
    bound = next(bound for bound, count in buckets if count >= wanted)
    return 1e6 * min(bound, 2 * buckets[-2][0])


def _churn(rig: Rig, *arguments: object) -> Report:
    """Fills an empty store with values that change size, so that it must grow and clean."""
    with rig.kvd({"metrics.listen": endpoint(), "prefault": "true"}) as kvd:
        report = rig.kvbench(kvd.socket, "--no-load", "--keys", rig.keys, "--reads", 50,
                             "--value-size", "8-56", "--ops", 6 * rig.keys, *arguments)
        report["cleaned"] = kvd.stats()["cleaned_bytes"]
        report["index"] = kvd.stats()["memory_index"]
        for name in ("upkeep", "batch"):
            buckets = kvd.histogram(name)
            short = max(count for bound, count in buckets if bound * 1e9 < LONG_STEP_NS + 1)
            report[f"{name}_long"] = buckets[-1][1] - short
            report[f"{name}_p999"] = _bound_us(buckets, 0.999)
            report[f"{name}_max"] = _bound_us(buckets, 1)
    return report


def _stalls(rig: Rig, seconds: float) -> Report:
    """Both CPUs are kept busy, as under load, or other jobs would take the idle one."""
    run = partial(rig.tool, "stalls", seconds, LONG_STEP_NS)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(run, cpus=[rig.client_cpu])
        report = run(cpus=[rig.server_cpu])
        other.result()
    return report


def tail(rig: Rig) -> Iterator[Figure]:
    top = _churn(rig)
    runs, stalls = rig.interleave(
        partial(_churn, rig, "--rate", int(top["ops_per_s"] / 2)),
        partial(_stalls, rig, 2 * top["seconds"]), slow=True)
    yield Figure("growing and cleaning, at half the top rate", mops(runs), "M/s")
    yield Figure("  index grown to", column(runs, "index", MIB), "MiB")
    yield Figure("  copied by the cleaner", column(runs, "cleaned", MIB), "MiB")
    for quantile, title in (("p999", "p99.9"), ("max", "longest")):
        yield Figure(f"  latency, {title}", [ns / 1e3 for ns in latency_ns(runs, quantile)], "us",
                     "machine's stalls", column(stalls, f"{quantile}_ns", 1e3))
    for name in ("upkeep", "batch"):
        yield Figure(f"  {name} steps, p99.9, at most", column(runs, f"{name}_p999"), "us",
                     at_most=STEP_LIMIT_US)
        yield Figure(f"  {name} steps, longest, stalls included", column(runs, f"{name}_max"), "us")
        yield Figure(f"  {name} steps over 66 us", column(runs, f"{name}_long"), "",
                     "machine's stalls", column(stalls, "long"))
    own = rig.tool("steps", rig.keys, cpus=[rig.server_cpu])
    for name in ("upkeep", "batch"):
        yield Figure(f"  the store's longest {name} step, replayed", [own[f"{name}_ns"] / 1e3],
                     "us", at_most=STEP_LIMIT_US)


def curve(rig: Rig) -> Iterator[Figure]:
    with rig.kvd() as kvd:
        rig.load(kvd.socket)
        top = rig.measure(kvd.socket)["ops_per_s"]
        points = rig.interleave(*(partial(rig.measure, kvd.socket, "--rate", int(load * top))
                                  for load in LOADS))
    rig.curves["latency"] = {
        title: [(statistics.median(mops(reports)),
                 statistics.median(latency_ns(reports, quantile)) / 1e3) for reports in points]
        for quantile, title in QUANTILES.items()}
    load = LOADS[len(LOADS) // 2]
    yield Figure(f"median latency at {load:.0%} of the top rate",
                 [ns / 1e3 for ns in latency_ns(points[LOADS.index(load)], "p50")], "us")
