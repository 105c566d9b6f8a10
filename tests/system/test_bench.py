"""The benchmark's verdicts, and that it runs. Nothing here judges speed."""

import json
import os
import subprocess
import sys

import pytest

import harness

sys.path.insert(0, str(harness.ROOT))

from bench.__main__ import SECTIONS, run_sections  # noqa: E402
from bench.figures import Figure  # noqa: E402
from bench.peers import Missing  # noqa: E402
from bench.servers import Failure  # noqa: E402

pytestmark = pytest.mark.unsanitized
needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


def bench(*args, status=0):
    result = subprocess.run([sys.executable, "-B", "-m", "bench", "--build", harness.BUILD, *args],
                            cwd=harness.ROOT, capture_output=True, text=True, timeout=300,
                            env=harness.environment())
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_a_target_bounds_the_ratio_of_medians_or_else_the_figure():
    fast = Figure("rate", [1, 61, 900], "M/s", "floor", [100, 90, 500], at_least=0.6)
    assert fast.cells() == ("rate", "61 M/s", "floor: 100 M/s", "0.61", ">= 0.6", "yes")
    assert Figure("rate", [59.99], "M/s", "floor", [100], at_least=0.6).met is False
    assert Figure("size", [640.5], "MiB", at_most=640).cells()[-2:] == ("<= 640 MiB", "NO")
    assert Figure("size", [1]).met is None
    assert Figure("trace", note="skipped", at_most=25).met is None


@pytest.mark.parametrize("ending, note, goes_on, whole", [
    (Missing("no peer"), "skipped: no peer", True, True),
    (Failure("no\nstart"), "FAILED: no start", True, False),
    (KeyboardInterrupt(), "stopped", False, False)])
def test_a_section_that_ends_early_keeps_its_figures(monkeypatch, ending, note, goes_on, whole):
    def first(rig):
        yield Figure("taken", [1])
        raise ending

    monkeypatch.setitem(SECTIONS, "first", first)
    monkeypatch.setitem(SECTIONS, "second", lambda rig: [Figure("later", [2])])
    expected = [Figure("taken", [1], section="first"), Figure("first", note=note, section="first")]
    expected += [Figure("later", [2], section="second")] * goes_on
    assert run_sections(None, ["first", "second"]) == (expected, whole)


@needs_two_cpus
def test_a_run_gives_a_table_and_results_that_can_be_published(tmp_path):
    pytest.importorskip("matplotlib")
    results, page = tmp_path / "results.json", tmp_path / "page.md"
    table = bench("--only", "memory,curve,trace", "--keys", "64K", "--repeats", "1", "--seconds",
                  "0.02", "--results", results)
    assert "peak resident size" in table and "skipped: give TRACE" in table
    assert len(json.loads(results.read_text())["curves"]["latency"]["median"]) > 3

    def blocks(*names):
        return "".join(f"<!-- make bench-docs: {name} -->\nstale\n<!-- end -->\nprose\n"
                       for name in names)

    for lacking in "trace", "rates":
        page.write_text(blocks("memory", lacking))
        assert f"needs {lacking}," in bench("--results", results, "--publish", page, status=1)
        assert page.read_text() == blocks("memory", lacking)

    page.write_text(blocks("setup", "memory", "latency"))
    bench("--results", results, "--publish", page)
    text = page.read_text()
    assert text.count("\nprose\n") == 3 and "stale" not in text and "65,536 keys" in text
    assert "| peak resident size |" in text and "(latency.svg)" in text
    assert "| what | figure | beside | ratio |\n" in text and "<=" not in text
    assert "<svg" in (tmp_path / "latency.svg").read_text()


@needs_two_cpus
def test_an_unknown_section_lists_those_there_are():
    assert "there are rates, " in bench("--only", "rate", status=2)
