"""A cluster's nodes, which callers know by name and the library by index, and what they tell.

Node, Session, Member and Cluster may gain fields. They are not tuples, which callers would unpack.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Callable, Literal, NamedTuple, Optional, TypeVar

from ._calls import Key
from ._errors import Error, InvalidArgument, error_for
from ._native import OK, Handle

Kind = Literal["total", "gauge", "peak"]
MemberState = Literal["active", "stopping", "away", "leaving", "unknown"]
# In the order of kvd_member_state.
_MEMBER_STATES: dict[int, MemberState] = {0: "active", 1: "stopping", 2: "away", 3: "leaving"}
_KINDS: Sequence[Kind] = ("total", "gauge", "peak")  # In the order of kvd_counter_kind.

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Node:
    """One member. While it is down, error says why, and it has no address, link or workers."""

    name: str
    cluster: str
    address: str
    transport: str
    workers: int
    error: Optional[Error]
    epoch: int  # of the client's map of a managed cluster, or else 0
    fallback: str  # why the transport is "tcp" where the address allows RDMA too, or ""
    rails: int  # the pairs of RDMA ports that are ready to carry its large values


@dataclasses.dataclass(frozen=True)
class Session:
    """A client that is connected to a node. The bytes are counted as the node sees them."""

    node: str
    address: str
    transport: str  # or "memcached"
    user: str  # or "" for the administrator
    age_ms: int
    ops: int
    bytes_in: int
    bytes_out: int
    is_member: bool  # It is another node, or the memcached front of one.


class Counter(NamedTuple):
    """A total only grows. A gauge is a level, summed over nodes, and a peak is the highest one."""

    value: int
    kind: Kind


@dataclasses.dataclass(frozen=True)
class Member:
    """One member of a managed cluster. Its numbers count slots, and error is None if it is up.

    state is what the map says of it, whether or not it is up. sole_copies counts the slots of which
    no other member is known to have every write.
    """

    name: str
    zone: str
    address: str
    primaries: int
    backups: int
    learning: int
    restarted: int
    error: Optional[Error]
    state: MemberState
    sole_copies: int


@dataclasses.dataclass(frozen=True)
class Cluster:
    """How a managed cluster stands. The fields are those of kvd_cluster_info in kvd.h."""

    epoch: int
    lease_ms: int
    replicas: int
    slots: int
    slots_leaderless: int
    slots_degraded: int
    slots_learning: int
    slots_misplaced: int
    members: list[Member]


def _error(status: int, message: str) -> Optional[Error]:
    return None if status == OK else error_for(status, message)


def cluster(handle: Handle) -> Cluster:
    numbers, rows = handle.cluster()
    return Cluster(*numbers, [
        Member(name, zone, address, *slots, _error(status, message),
               _MEMBER_STATES.get(state, "unknown"), sole_copies)
        for name, zone, address, message, status, slots, state, sole_copies in rows])


def node_at(handle: Handle, index: int) -> Node:
    (name, cluster, address, transport, message, fallback, status, workers, epoch,
     rails) = handle.describe(index)
    return Node(name, cluster, address, transport, workers, _error(status, message), epoch,
                fallback, rails)


def _names(handle: Handle) -> list[str]:
    return [node_at(handle, index).name for index in range(handle.node_count())]


def index_of(handle: Handle, name: str) -> int:
    names = _names(handle)
    if name not in names:
        raise InvalidArgument(f"there is no node {name!r}; the members are {', '.join(names)}")
    return names.index(name)


def ask(handle: Handle, name: Optional[str], call: Callable[[int], _T]) -> list[_T]:
    """Calls with the index of the node that has this name, or with that of every node."""
    def once() -> list[_T]:
        indexes = range(handle.node_count()) if name is None else [index_of(handle, name)]
        return [call(index) for index in indexes]

    # One of the calls may find that the members have changed, which renumbers them.
    before = _names(handle)
    try:
        results = once()
    except Error:
        if _names(handle) == before:
            raise
        return once()
    return results if _names(handle) == before else once()


def describe(handle: Handle, ping: bool) -> list[Node]:
    def refresh(index: int) -> None:
        with contextlib.suppress(Error):  # The description has the reason.
            handle.ping(index)

    if ping:
        ask(handle, None, refresh)
    return [node_at(handle, index) for index in range(handle.node_count())]


def counters(handle: Handle, node: Optional[str]) -> dict[str, Counter]:
    merged: dict[str, Counter] = {}
    for rows in ask(handle, node, handle.node_stats):
        for name, number, value in rows:
            kind = _KINDS[number]
            others = merged[name].value if name in merged else 0
            merged[name] = Counter(max(others, value) if kind == "peak" else others + value, kind)
    return merged


def sessions(handle: Handle, node: Optional[str]) -> list[Session]:
    def of_node(index: int) -> list[Session]:
        name = node_at(handle, index).name
        return [Session(name, *row) for row in handle.sessions(index)]

    return [session for some in ask(handle, node, of_node) for session in some]


def sample(handle: Handle, prefix: Key, node: Optional[str]) -> dict[bytes, float]:
    uses: dict[bytes, float] = {}
    for rows in ask(handle, node, lambda index: handle.sample(index, prefix)):
        for key, weight in rows:
            uses[key] = uses.get(key, 0) + weight
    return uses
