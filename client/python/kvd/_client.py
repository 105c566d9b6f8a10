"""The blocking client."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Optional, Union, overload

from . import _calls, _nodes
from ._batch import Batch
from ._calls import Info, Items, Key, Moment, Seconds, Unset, Value, Versions
from ._connection import Connection, Path
from ._errors import Error
from ._jobs import Job, Jobs
from ._native import Operation, Scan
from ._nodes import Cluster, Counter, Node, Session


class Client(Connection):
    """A connection to a node or a cluster. It reconnects by itself, and in a forked child.

    Threads may share one, and then take turns; each call releases the GIL while it waits.

    A call on many keys tries them all, and then raises the first failure. With
    return_exceptions=True it returns each failure in the place of its key's result instead.
    """

    _PER_PROCESS = (*Connection._PER_PROCESS, "_jobs")

    def __init__(self, address: Optional[Path] = None, *, timeout: Optional[Seconds] = None,
                 secret: Optional[bytes] = None, secret_file: Optional[Path] = None,
                 rdma_device: Optional[str] = None, user: Optional[str] = None) -> None:
        super().__init__(address, timeout=timeout, secret=secret, secret_file=secret_file,
                         rdma_device=rdma_device, user=user)
        self._jobs = Jobs()
        self._connect()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for submitted jobs. The session ends once no buffer from allocate() is in use."""
        if handle := self._handle:
            self._jobs.drain(handle)
        self._close()

    def _forget_parent(self) -> None:
        self._jobs = Jobs()
        super()._forget_parent()

    def _run(self, operation: Operation) -> Operation:
        (self._handle or self._connect()).run(operation)
        return operation

    def _run_all(self, operations: list[Operation]) -> list[Operation]:
        (self._handle or self._connect()).run(*operations)
        return operations

    def get(self, key: Key) -> Optional[bytes]:
        """The value, or None."""
        return _calls.value(self._run(_calls.get(key)))

    def get_with_info(self, key: Key) -> Optional[tuple[bytes, Info]]:
        """The value and its version, expiry time and flags, all of one moment, or None."""
        return _calls.value_and_info(self._run(_calls.get_with_info(key)))

    def get_into(self, key: Key, buffer: Value, *, offset: Optional[int] = None) -> Optional[int]:
        """Reads into a buffer or a list of them, and returns the bytes read, or None.

        With an offset it reads from there as much as fits; without, the whole value must fit.
        """
        return _calls.size_read(self._run(_calls.get_into(key, buffer, offset)), offset)

    def get_into_with_info(self, key: Key, buffer: Value, *,
                           offset: Optional[int] = None) -> Optional[tuple[int, Info]]:
        """As get_into(), and gives the Info of the whole value too."""
        operation = _calls.get_into_with_info(key, buffer, offset)
        return _calls.size_and_info(self._run(operation), offset)

    def put(self, key: Key, value: Value, *, ttl: Optional[Seconds] = None,
            expires_at: Optional[Moment] = None, keep_ttl: bool = False, flags: int = 0,
            if_absent: bool = False, if_present: bool = False,
            if_version: Optional[int] = None) -> int:
        """Stores a buffer or a list of them, and returns the new version."""
        operation = _calls.put(key, value, ttl, expires_at, keep_ttl, flags, if_absent, if_present,
                               if_version)
        return _calls.version(self._run(operation))

    def delete(self, key: Key, *, if_version: Optional[int] = None) -> bool:
        """Whether the key was there."""
        return _calls.found(self._run(_calls.delete(key, if_version)))

    def exists(self, key: Key) -> bool:
        return _calls.found(self._run(_calls.exists(key)))

    def stat(self, key: Key) -> Optional[Info]:
        """The value's size, version, expiry time and flags, or None."""
        return _calls.info(self._run(_calls.stat(key)))

    def lookup(self, key: Key, *, lease: Optional[Seconds] = None) -> bool:
        """As exists(), but a cache counts it as a use, and tries to keep the key for the lease."""
        return _calls.found(self._run(_calls.lookup(key, _calls.milliseconds(lease))))

    def touch(self, key: Key, ttl: Union[Seconds, None, Unset] = Unset.UNSET, *,
              expires_at: Optional[Moment] = None, if_version: Optional[int] = None) -> bool:
        """Sets the expiry, or removes it if ttl is None. Returns whether the key was there."""
        return _calls.found(self._run(_calls.touch(key, ttl, expires_at, if_version)))

    def incr(self, key: Key, by: int = 1, *, ttl: Optional[Seconds] = None,
             expires_at: Optional[Moment] = None) -> int:
        """Adds to a decimal number and returns the sum. A new key starts at 0, with the expiry."""
        return _calls.number(self._run(_calls.incr(key, by, ttl, expires_at)))

    def incr_with_version(self, key: Key, by: int = 1, *, ttl: Optional[Seconds] = None,
                          expires_at: Optional[Moment] = None) -> tuple[int, int]:
        """As incr(), and returns the sum and the new version."""
        return _calls.number_and_version(self._run(_calls.incr(key, by, ttl, expires_at)))

    @overload
    def get_many(self, keys: Iterable[Key], *,
                 return_exceptions: Literal[False] = False) -> list[Optional[bytes]]: ...

    @overload
    def get_many(self, keys: Iterable[Key], *,
                 return_exceptions: bool) -> Sequence[Union[bytes, None, Error]]: ...

    def get_many(self, keys: Iterable[Key], *, return_exceptions: bool = False) -> list[Any]:
        operations = [_calls.get(key) for key in _calls.each(keys)]
        return _calls.results(self._run_all(operations), _calls.value, return_exceptions)

    @overload
    def get_many_with_info(
            self, keys: Iterable[Key], *,
            return_exceptions: Literal[False] = False) -> list[Optional[tuple[bytes, Info]]]: ...

    @overload
    def get_many_with_info(
            self, keys: Iterable[Key], *,
            return_exceptions: bool) -> Sequence[Union[tuple[bytes, Info], None, Error]]: ...

    def get_many_with_info(self, keys: Iterable[Key], *,
                           return_exceptions: bool = False) -> list[Any]:
        operations = [_calls.get_with_info(key) for key in _calls.each(keys)]
        return _calls.results(self._run_all(operations), _calls.value_and_info, return_exceptions)

    @overload
    def get_many_into(self, items: Items, *,
                      return_exceptions: Literal[False] = False) -> list[Optional[int]]: ...

    @overload
    def get_many_into(self, items: Items, *,
                      return_exceptions: bool) -> Sequence[Union[int, None, Error]]: ...

    def get_many_into(self, items: Items, *, return_exceptions: bool = False) -> list[Any]:
        """Takes a mapping, or pairs, of keys and buffers."""
        operations = [_calls.get_into(*item) for item in _calls.pairs(items)]
        return _calls.results(self._run_all(operations), _calls.size_read, return_exceptions)

    @overload
    def put_many(self, items: Items, *, ttl: Optional[Seconds] = None,
                 expires_at: Optional[Moment] = None, keep_ttl: bool = False, flags: int = 0,
                 if_absent: bool = False, if_present: bool = False,
                 if_version: Optional[Versions] = None,
                 return_exceptions: Literal[False] = False) -> list[int]: ...

    @overload
    def put_many(self, items: Items, *, ttl: Optional[Seconds] = None,
                 expires_at: Optional[Moment] = None, keep_ttl: bool = False, flags: int = 0,
                 if_absent: bool = False, if_present: bool = False,
                 if_version: Optional[Versions] = None,
                 return_exceptions: bool) -> Sequence[Union[int, Error]]: ...

    def put_many(self, items: Items, *, ttl: Optional[Seconds] = None,
                 expires_at: Optional[Moment] = None, keep_ttl: bool = False, flags: int = 0,
                 if_absent: bool = False, if_present: bool = False,
                 if_version: Optional[Versions] = None,
                 return_exceptions: bool = False) -> list[Any]:
        """Takes a mapping or pairs. if_version has a version for each key, by key or in order."""
        operations = _calls.puts(items, ttl, expires_at, keep_ttl, flags, if_absent, if_present,
                                 if_version)
        return _calls.results(self._run_all(operations), _calls.version, return_exceptions)

    @overload
    def delete_many(self, keys: Iterable[Key], *, if_version: Optional[Versions] = None,
                    return_exceptions: Literal[False] = False) -> list[bool]: ...

    @overload
    def delete_many(self, keys: Iterable[Key], *, if_version: Optional[Versions] = None,
                    return_exceptions: bool) -> Sequence[Union[bool, Error]]: ...

    def delete_many(self, keys: Iterable[Key], *, if_version: Optional[Versions] = None,
                    return_exceptions: bool = False) -> list[Any]:
        operations = _calls.deletes(keys, if_version)
        return _calls.results(self._run_all(operations), _calls.found, return_exceptions)

    @overload
    def exists_many(self, keys: Iterable[Key], *,
                    return_exceptions: Literal[False] = False) -> list[bool]: ...

    @overload
    def exists_many(self, keys: Iterable[Key], *,
                    return_exceptions: bool) -> Sequence[Union[bool, Error]]: ...

    def exists_many(self, keys: Iterable[Key], *, return_exceptions: bool = False) -> list[Any]:
        operations = [_calls.exists(key) for key in _calls.each(keys)]
        return _calls.results(self._run_all(operations), _calls.found, return_exceptions)

    @overload
    def lookup_many(self, keys: Iterable[Key], *, lease: Optional[Seconds] = None,
                    return_exceptions: Literal[False] = False) -> list[bool]: ...

    @overload
    def lookup_many(self, keys: Iterable[Key], *, lease: Optional[Seconds] = None,
                    return_exceptions: bool) -> Sequence[Union[bool, Error]]: ...

    def lookup_many(self, keys: Iterable[Key], *, lease: Optional[Seconds] = None,
                    return_exceptions: bool = False) -> list[Any]:
        handle = self._handle or self._connect()
        results, failed = handle.lookup_many(tuple(_calls.each(keys)), _calls.milliseconds(lease))
        if failed and not return_exceptions:
            raise next(result for result in results if isinstance(result, Error))
        return results

    def lookup_prefix(self, keys: Iterable[Key], *, lease: Optional[Seconds] = None) -> int:
        """How many of the keys lookup() finds, up to the first that is missing or unreachable."""
        handle = self._handle or self._connect()
        return handle.lookup_prefix(tuple(_calls.each(keys)), _calls.milliseconds(lease))

    def submit(self, batch: Batch, *, context: Any = None) -> Job:
        """Starts a batch without waiting. It goes on during this client's later calls.

        context is the caller's own, and comes back in the job.
        """
        job = Job(*batch._prepare(), context)
        self._jobs.submit(self._handle or self._connect(), job)
        return job

    def poll(self, timeout: Optional[float] = 0) -> list[Job]:
        """The jobs that have ended since the last poll.

        It waits up to timeout seconds for one, or with None for as long as any is under way.
        """
        return self._jobs.poll(self._handle or self._connect(), timeout)

    def fileno(self) -> int:
        """A descriptor that becomes readable when there is work for poll().

        That holds from a poll() until the client's next call.
        """
        return self._connect().fileno()

    def run(self, batch: Batch, *, return_exceptions: bool = False) -> list[Any]:
        """Runs a batch of any calls, and returns what each would have."""
        operations, read = batch._prepare()
        return _calls.results(self._run_all(operations), read, return_exceptions)

    def count_prefix(self, keys: Iterable[Key], *, stop_at_unavailable: bool = False) -> int:
        """How many of the keys exist, counted from the first up to the first that does not.

        With stop_at_unavailable, a key whose node is down or silent counts as missing.
        """
        operations = self._run_all([_calls.exists(key) for key in _calls.each(keys)])
        return _calls.leading(operations, stop_at_unavailable)

    def keys(self, prefix: Key = b"", *, node: Optional[str] = None) -> Iterator[bytes]:
        """A key that exists throughout comes exactly once, in no particular order.

        With node, only that member's keys are listed, and the others may be down.
        """
        handle = self._connect()
        if node is None:
            return Scan(handle, prefix)
        return Scan(handle, prefix, _nodes.index_of(handle, node))

    def clear(self, prefix: Key) -> int:
        """Deletes the keys that start with prefix, and returns their number. Not atomic."""
        return self._connect().clear(prefix)

    def nodes(self, *, ping: bool = True) -> list[Node]:
        """Every member, up or down. With ping=False, what the client last knew of each."""
        return _nodes.describe(self._connect(), ping)

    def cluster(self) -> Cluster:
        """How a managed cluster stands. Raises Unsupported for any other kind."""
        return _nodes.cluster(self._connect())

    def cluster_remove(self, name: str) -> None:
        """Has a running member's slots moved to the others, after which its kvd exits.

        Like the next three, it returns once the map has the change, and the slots then move by
        themselves. After Timeout the change may have been made, and asking again is safe.
        """
        self._connect().cluster_remove(name)

    def cluster_remove_dead(self, name: str, *, most_lost: int = 0) -> None:
        """Removes a member that is dead for good. Slots of which it has the sole copy are emptied.

        Raises VersionMismatch instead if those are more than most_lost.
        """
        self._connect().cluster_remove_dead(name, most_lost)

    def cluster_set_replicas(self, replicas: int) -> None:
        """Sets the number of copies of each key, the primary included."""
        self._connect().cluster_set_replicas(replicas)

    def cluster_set_lease(self, lease: Seconds) -> None:
        """Sets the time for which a silent member keeps its slots."""
        self._connect().cluster_set_lease(_calls.milliseconds(lease))

    def ping(self, *, node: Optional[str] = None) -> None:
        """Raises unless every node answers, or the one with this name."""
        handle = self._connect()
        _nodes.ask(handle, node, handle.ping)

    def counters(self, *, node: Optional[str] = None) -> dict[str, Counter]:
        """The counters of `kvctl stats` with their kinds, over all nodes or of one."""
        return _nodes.counters(self._connect(), node)

    def stats(self, *, node: Optional[str] = None) -> dict[str, int]:
        """The counters of `kvctl stats`, over all nodes or of one."""
        return {name: counter.value for name, counter in self.counters(node=node).items()}

    def sessions(self, *, node: Optional[str] = None) -> list[Session]:
        """The clients that are connected to all nodes, or to one. A user sees only its own."""
        return _nodes.sessions(self._connect(), node)

    def sample(self, prefix: Key = b"", *, node: Optional[str] = None) -> dict[bytes, float]:
        """Keys that have been used since the last call, each with an estimate of its uses.

        The first call starts the sampling, and it ends 2 seconds after the last. Frequent calls
        give a larger sample.
        """
        return _nodes.sample(self._connect(), prefix, node)

    def wait_for(self, buffer: Value, timeout: float) -> bool:
        """After BufferLent: whether the daemon has let go of the buffer, within the timeout."""
        return self._buffer_is_back(buffer, max(timeout, 0))
