"""Fixed seeds of the deterministic simulator in tests/sim. `make soak` runs more."""

import collections

import broken_rules
import harness
import pytest

SIMULATOR = harness.BUILD / "tests/simulator"
MOST_SEEDS = 3000


def simulate(cluster, first, count):
    output = harness.run(SIMULATOR, cluster, first, count, timeout=600).stdout
    return {name: int(value) for name, value in map(bytes.split, output.splitlines())}


@pytest.mark.parametrize("cluster, seeds, sanitized_seeds",
                         [("fixed", 600, 100), ("managed", 300, 50)])
def test_fixed_seeds_pass_and_meet_every_kind_of_fault(cluster, seeds, sanitized_seeds):
    ran = sanitized_seeds if harness.SANITIZED else seeds
    tallies = collections.Counter(simulate(cluster, 1, ran))
    if harness.SANITIZED:
        return
    # Any change to the product moves the rarest faults to other seeds.
    while 0 in tallies.values() and ran < MOST_SEEDS:
        tallies.update(simulate(cluster, ran + 1, 50))
        ran += 50
    assert [name for name, count in tallies.items() if count == 0] == []


@pytest.mark.parametrize("cluster", ["fixed", "managed"])
def test_a_seed_replays_exactly(cluster):
    seeds = 5 if harness.SANITIZED else 20
    assert simulate(cluster, 7, seeds) == simulate(cluster, 7, seeds)


@pytest.mark.parametrize("broken", broken_rules.BREAKS, ids=lambda broken: broken.name)
def test_each_way_to_break_a_rule_still_applies(broken):
    assert broken.source() != (harness.ROOT / broken.path).read_text()
