"""Fixed seeds of the deterministic simulator in tests/sim. `make soak` runs more."""

import broken_rules
import harness
import pytest

SIMULATOR = harness.BUILD / "tests/simulator"


def simulate(cluster, first, count):
    output = harness.run(SIMULATOR, cluster, first, count, timeout=600).stdout
    return {name: int(value) for name, value in map(bytes.split, output.splitlines())}


@pytest.mark.parametrize("cluster, seeds, sanitized_seeds",
                         [("fixed", 2000, 300), ("managed", 1000, 200)])
def test_fixed_seeds_pass_and_meet_every_kind_of_fault(cluster, seeds, sanitized_seeds):
    tallies = simulate(cluster, 1, sanitized_seeds if harness.SANITIZED else seeds)
    assert [name for name, count in tallies.items() if count == 0] == []


@pytest.mark.parametrize("cluster", ["fixed", "managed"])
def test_a_seed_replays_exactly(cluster):
    assert simulate(cluster, 7, 20) == simulate(cluster, 7, 20)


@pytest.mark.parametrize("broken", broken_rules.BREAKS, ids=lambda broken: broken.name)
def test_each_way_to_break_a_rule_still_applies(broken):
    assert broken.source() != (harness.ROOT / broken.path).read_text()
