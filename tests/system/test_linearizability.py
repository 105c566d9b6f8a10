"""The checker on which `make chaos` rests must reject what is wrong."""

import itertools
import random
from math import inf

import pytest

from linearizability import GET, PUT, Operation, first_violation

pytestmark = pytest.mark.unsanitized


def put(*fields):
    return Operation(PUT, *fields)


def get(*fields):
    return Operation(GET, *fields)


@pytest.mark.parametrize("history, holds, holds_in_a_cache", [
    ([put(1, 0, 1), get(None, 2, 3)], False, True),
    ([put(1, 0, 1), get(None, 2, 3), get(1, 4, 5)], False, False),
    ([put(1, 0, 1), put(2, 2, 3), get(1, 4, 5)], False, False),
    ([put(1, 0, 1), put(2, 2, inf), get(1, 4, 5), get(2, 6, 7)], True, True),
    ([put(1, 0, 1), put(2, 2, inf), get(2, 4, 5), get(1, 6, 7)], False, False),
    ([get(1, 0, 1), put(1, 2, inf)], False, False),
    ([put(None, 0, inf), put(1, 1, 2), get(None, 3, 4)], True, True),
    ([put(None, 0, inf), put(1, 1, 2), get(None, 3, 4), put(2, 5, 6), get(None, 7, 8)],
     False, True),
    ([put(1, 0, 1, 5), get(1, 5, 6), get(None, 6, 7)], True, True),
    ([put(1, 0, 1, 5), get(None, 2, 3)], False, True),
    ([put(1, 0, 1, 5), get(1, 7, 8)], False, False),
])
def test_known_histories(history, holds, holds_in_a_cache):
    assert (first_violation(history) is None) == holds
    assert (first_violation(history, evicts=True) is None) == holds_in_a_cache


def has_an_order(history):
    for order in itertools.permutations(history):
        value, latest_start = None, 0
        for each in order:
            latest_start = max(latest_start, each.start)
            if each.end < latest_start or (each.kind == GET and each.value != value):
                break
            value = each.value
        else:
            return True
    return False


def test_it_agrees_with_trying_every_order():
    chance, verdicts = random.Random(21), set()
    for _ in range(600):
        history = []
        for number in range(6):
            start = chance.uniform(0, 6)
            end = start + chance.uniform(0, 3)
            history.append(get(chance.choice([None, 0, 2, 4]), start, end) if number % 2 else
                           put(chance.choice([None, number, number]), start,
                               chance.choice([end, end, inf])))
        verdicts.add(verdict := has_an_order(history))
        assert (first_violation(history) is None) == verdict, history
    assert verdicts == {True, False}
