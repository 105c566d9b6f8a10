"""A cluster's nodes, which callers know by name and the library by index, and their counters."""

import contextlib
from collections.abc import Sequence
from typing import Literal, NamedTuple, Optional

from ._errors import Error, InvalidArgument, error_for
from ._native import OK, Handle

Kind = Literal["total", "gauge", "peak"]

_KINDS: Sequence[Kind] = ("total", "gauge", "peak")  # In the order of kvd_counter_kind.


class Node(NamedTuple):
    """One member. While it is down, error says why, and it has no address, link or workers."""

    name: str
    cluster: str
    address: str
    transport: str
    workers: int
    error: Optional[Error]


class Counter(NamedTuple):
    """A total only grows. A gauge is a level, summed over nodes, and a peak is the highest one."""

    value: int
    kind: Kind


def node_at(handle: Handle, index: int) -> Node:
    name, cluster, address, transport, message, status, workers = handle.describe(index)
    error = None if status == OK else error_for(status, message)
    return Node(name, cluster, address, transport, workers, error)


def describe(handle: Handle, ping: bool) -> list[Node]:
    for index in range(handle.node_count() if ping else 0):
        with contextlib.suppress(Error):  # The description has the reason.
            handle.ping(index)
    return [node_at(handle, index) for index in range(handle.node_count())]


def indexes(handle: Handle, name: Optional[str]) -> Sequence[int]:
    """The index of the node with this name, or of every node."""
    if name is None:
        return range(handle.node_count())
    names = [node.name for node in describe(handle, False)]
    if name not in names:
        raise InvalidArgument(f"there is no node {name!r}; the members are {', '.join(names)}")
    return [names.index(name)]


def counters(handle: Handle, node: Optional[str]) -> dict[str, Counter]:
    merged: dict[str, Counter] = {}
    for index in indexes(handle, node):
        for name, number, value in handle.node_stats(index):
            kind = _KINDS[number]
            others = merged[name].value if name in merged else 0
            merged[name] = Counter(max(others, value) if kind == "peak" else others + value, kind)
    return merged
