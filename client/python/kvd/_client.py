"""The blocking client."""

from collections.abc import Iterable, Iterator
from typing import Optional

from . import _calls
from ._calls import Info, Items, Key, Seconds, Value
from ._connection import Connection, Path
from ._native import Operation, Scan


class Client(Connection):
    """A connection to a node or a cluster. It reconnects by itself, and in a forked child.

    Threads may share one, and then take turns; each call releases the GIL while it waits.
    """

    def __init__(self, address: Optional[Path] = None, *, timeout: Optional[Seconds] = None,
                 secret: Optional[bytes] = None, secret_file: Optional[Path] = None,
                 rdma_device: Optional[str] = None) -> None:
        super().__init__(address, timeout=timeout, secret=secret, secret_file=secret_file,
                         rdma_device=rdma_device)
        self._connect()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """The session ends once no buffer from allocate() is in use."""
        self._close()

    def _run(self, operation: Operation) -> Operation:
        (self._handle or self._connect()).run(operation)
        return operation

    def _run_all(self, operations: list[Operation]) -> list[Operation]:
        (self._handle or self._connect()).run(*operations)
        return operations

    def get(self, key: Key) -> Optional[bytes]:
        """The value, or None."""
        return _calls.value(self._run(_calls.get(key)))

    def get_into(self, key: Key, buffer: Value, *, offset: Optional[int] = None) -> Optional[int]:
        """Reads into a buffer or a list of them, and returns the bytes read, or None.

        With an offset it reads from there as much as fits; without, the whole value must fit.
        """
        return _calls.size_read(self._run(_calls.get_into(key, buffer, offset)), offset)

    def put(self, key: Key, value: Value, *, ttl: Optional[Seconds] = None,
            if_absent: bool = False, if_present: bool = False, if_version: Optional[int] = None,
            keep_ttl: bool = False) -> int:
        """Stores a buffer or a list of them, and returns the new version."""
        operation = _calls.put(key, value, ttl, if_absent, if_present, if_version, keep_ttl)
        return _calls.succeeded(self._run(operation)).version

    def delete(self, key: Key, *, if_version: Optional[int] = None) -> bool:
        """Whether the key was there."""
        return _calls.found(self._run(_calls.delete(key, if_version)))

    def exists(self, key: Key) -> bool:
        return _calls.found(self._run(_calls.exists(key)))

    def stat(self, key: Key) -> Optional[Info]:
        """The value's size, version and expiry time, or None."""
        return _calls.info(self._run(_calls.stat(key)))

    def touch(self, key: Key, ttl: Optional[Seconds]) -> bool:
        """Sets the time to live, or removes it if None. Returns whether the key was there."""
        return _calls.found(self._run(_calls.touch(key, ttl)))

    def incr(self, key: Key, by: int = 1, *, ttl: Optional[Seconds] = None) -> int:
        """Adds to a decimal number and returns the sum. A missing key starts at 0, with ttl."""
        return _calls.succeeded(self._run(_calls.incr(key, by, ttl))).number

    def get_many(self, keys: Iterable[Key]) -> list[Optional[bytes]]:
        operations = self._run_all([_calls.get(key) for key in _calls.each(keys)])
        return [_calls.value(one) for one in operations]

    def get_many_into(self, items: Items) -> list[Optional[int]]:
        """Takes a mapping, or pairs, of keys and buffers."""
        operations = self._run_all([_calls.get_into(*item) for item in _calls.pairs(items)])
        return _calls.sizes_read(operations)

    def put_many(self, items: Items, *, ttl: Optional[Seconds] = None) -> list[int]:
        """Takes a mapping or pairs. Tries them all, then raises the first failure, if any."""
        operations = self._run_all([_calls.put(*item, ttl) for item in _calls.pairs(items)])
        return _calls.versions(operations)

    def delete_many(self, keys: Iterable[Key]) -> list[bool]:
        operations = self._run_all([_calls.delete(key) for key in _calls.each(keys)])
        return [_calls.found(one) for one in operations]

    def exists_many(self, keys: Iterable[Key]) -> list[bool]:
        operations = self._run_all([_calls.exists(key) for key in _calls.each(keys)])
        return [_calls.found(one) for one in operations]

    def count_prefix(self, keys: Iterable[Key]) -> int:
        """How many of the keys exist, counted from the first up to the first that does not."""
        return _calls.leading(self._run_all([_calls.exists(key) for key in _calls.each(keys)]))

    def keys(self, prefix: Key = b"") -> Iterator[bytes]:
        """A key that exists throughout comes exactly once, in no particular order."""
        return Scan(self._connect(), prefix)

    def clear(self, prefix: Key) -> int:
        """Deletes the keys that start with prefix, and returns their number. Not atomic."""
        return self._connect().clear(prefix)

    def ping(self) -> None:
        """Raises unless every node answers."""
        self._connect().ping()

    def stats(self) -> dict[str, int]:
        """The counters of `kvctl stats`, over all nodes."""
        return dict(self._connect().node_stats())

    def wait_for(self, buffer: Value, timeout: float) -> bool:
        """After BufferLent: whether the daemon has let go of the buffer, within the timeout."""
        return self._buffer_is_back(buffer, max(timeout, 0))
