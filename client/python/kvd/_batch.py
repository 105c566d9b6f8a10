"""A list of calls of any kinds, to run together."""

import functools
from typing import Callable, Optional, Union

from . import _calls
from ._calls import Key, Moment, Reader, Seconds, Unset, Value
from ._native import Operation


class Batch:
    """Collects calls for a client's run() or submit(). Each method takes what the client's does.

    No key or value is read until the batch runs, and it may run any number of times.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[[], Operation], Reader]] = []

    def __len__(self) -> int:
        return len(self._steps)

    def _add(self, read: Reader, build: Callable[..., Operation], *arguments: object) -> "Batch":
        self._steps.append((functools.partial(build, *arguments), read))
        return self

    def _prepare(self) -> tuple[list[Operation], Reader]:
        """Returns fresh operations, and one reader for them all."""
        readers = {build(): read for build, read in self._steps}
        return list(readers), lambda operation: readers[operation](operation)

    def get(self, key: Key) -> "Batch":
        return self._add(_calls.value, _calls.get, key)

    def get_with_info(self, key: Key) -> "Batch":
        return self._add(_calls.value_and_info, _calls.get_with_info, key)

    def get_into(self, key: Key, buffer: Value, *, offset: Optional[int] = None) -> "Batch":
        read = functools.partial(_calls.size_read, offset=offset)
        return self._add(read, _calls.get_into, key, buffer, offset)

    def get_into_with_info(self, key: Key, buffer: Value, *,
                           offset: Optional[int] = None) -> "Batch":
        read = functools.partial(_calls.size_and_info, offset=offset)
        return self._add(read, _calls.get_into_with_info, key, buffer, offset)

    def put(self, key: Key, value: Value, *, ttl: Optional[Seconds] = None,
            expires_at: Optional[Moment] = None, keep_ttl: bool = False, flags: int = 0,
            if_absent: bool = False, if_present: bool = False,
            if_version: Optional[int] = None) -> "Batch":
        return self._add(_calls.version, _calls.put, key, value, ttl, expires_at, keep_ttl, flags,
                         if_absent, if_present, if_version)

    def delete(self, key: Key, *, if_version: Optional[int] = None) -> "Batch":
        return self._add(_calls.found, _calls.delete, key, if_version)

    def exists(self, key: Key) -> "Batch":
        return self._add(_calls.found, _calls.exists, key)

    def stat(self, key: Key) -> "Batch":
        return self._add(_calls.info, _calls.stat, key)

    def lookup(self, key: Key, *, lease: Optional[Seconds] = None) -> "Batch":
        return self._add(_calls.found, _calls.lookup, key, _calls.milliseconds(lease))

    def touch(self, key: Key, ttl: Union[Seconds, None, Unset] = Unset.UNSET, *,
              expires_at: Optional[Moment] = None, if_version: Optional[int] = None) -> "Batch":
        return self._add(_calls.found, _calls.touch, key, ttl, expires_at, if_version)

    def incr(self, key: Key, by: int = 1, *, ttl: Optional[Seconds] = None,
             expires_at: Optional[Moment] = None) -> "Batch":
        return self._add(_calls.number, _calls.incr, key, by, ttl, expires_at)

    def incr_with_version(self, key: Key, by: int = 1, *, ttl: Optional[Seconds] = None,
                          expires_at: Optional[Moment] = None) -> "Batch":
        return self._add(_calls.number_and_version, _calls.incr, key, by, ttl, expires_at)
