"""Whether one key's history could have come from a single register."""

import math
from typing import NamedTuple, Optional

GET, PUT = "get", "put"


class Operation(NamedTuple):
    """Each put has a value of its own. A delete is a put of None, and a miss is a get of None."""

    kind: str
    value: Optional[int]
    start: float
    end: float  # math.inf for a write whose outcome is unknown
    ttl: float = math.inf


def _settle_unknown(history):
    """Returns the operations that have run, and the times from which others may have emptied it."""
    first_reads, known, may_empty = {}, [], []
    for each in history:
        if each.kind == GET and each.value is not None:
            first_reads[each.value] = min(each.end, first_reads.get(each.value, math.inf))
    for each in history:
        if each.end < math.inf:
            known.append(each)
        elif each.value in first_reads:
            known.append(each._replace(end=max(first_reads[each.value], each.start)))
        elif each.value is None or each.ttl < math.inf:
            may_empty.append(each.start)
    return known, may_empty


def first_violation(history, *, evicts=False, slack=0.0):
    """The operation at whose end no order is left, or None. Expiry may be off by `slack` seconds.

    It goes through the starts and ends in time, and keeps every state that the register could be
    in: its last put, and which of the running operations have taken effect. Each state has the
    fewest unknown deletes that it needs.
    """
    known, may_empty = _settle_unknown(history)

    def apply(put, used, operation, now):
        if operation.kind == PUT:
            return (operation if operation.value is not None else None), used
        if operation.value is not None:
            is_fresh = put and operation.start <= put.end + put.ttl + slack
            return (put, used) if is_fresh and put.value == operation.value else None
        if not put or evicts or now >= put.start + put.ttl - slack:
            return None, used
        return (None, used + 1) if used < sum(start <= now for start in may_empty) else None

    events = sorted((time, is_end, number) for number, each in enumerate(known)
                    for is_end, time in enumerate((each.start, each.end)))
    states, running = {(None, frozenset()): 0}, set()
    for now, is_end, number in events:
        if not is_end:
            running.add(number)
            continue
        unexplored, states, seen = list(states.items()), {}, {}
        while unexplored:
            (put, done), used = unexplored.pop()
            if seen.get((put, done), math.inf) <= used:
                continue
            seen[put, done] = used
            if number in done:
                states[put, done - {number}] = used
                continue
            for other in running - done:
                if after := apply(put, used, known[other], now):
                    unexplored.append(((after[0], done | {other}), after[1]))
        running.remove(number)
        if not states:
            return known[number]
    return None
