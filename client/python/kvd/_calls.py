"""Builds operations and reads their results, for the blocking client and the asyncio one."""

import enum
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Callable, NamedTuple, Optional, Union

from . import _native
from ._errors import BufferTooSmall, Error, Timeout, Unavailable, error_for
from ._native import BUFFER_LENT, NOT_FOUND, OK, Operation
from ._values import pieces_of

Key = Union[str, bytes, bytearray, memoryview]
Seconds = Union[float, timedelta]
Moment = Union[float, datetime]  # A number is Unix time.

# Anything with the buffer protocol or __cuda_array_interface__, a torch tensor, or a list of
# these. No static type covers them on every Python version.
Value = Any
Items = Union[Mapping[Any, Value], Iterable[tuple[Key, Value]]]

# The version that each key of a batch must have, by key or in the keys' order. None is any.
Versions = Union[Mapping[Any, Optional[int]], Iterable[Optional[int]]]

# Turns a completed operation into what its call returns, or raises its failure.
Reader = Callable[[Operation], Any]


class Unset(enum.Enum):
    """The default of an argument for which None has a meaning."""

    UNSET = enum.auto()


class Info(NamedTuple):
    """What kvd keeps beside a value."""

    size: int
    version: int
    expires_at: Optional[float]  # Unix time
    flags: int  # 32 bits of the caller's, which memcached's clients see too


def milliseconds(time: Optional[Seconds]) -> int:
    """None is 0, which the library takes as "none" or "the default"."""
    if time is None:
        return 0
    seconds = time.total_seconds() if isinstance(time, timedelta) else time
    if not 0 < seconds < math.inf:
        raise ValueError(f"a time is a number of seconds above 0, or None, not {time!r}")
    return math.ceil(seconds * 1000)


def _unix_ms(expires_at: Optional[Moment], ttl: Optional[Seconds]) -> int:
    if expires_at is None:
        return 0
    if ttl is not None:
        raise ValueError("give ttl or expires_at, not both")
    seconds = expires_at.timestamp() if isinstance(expires_at, datetime) else expires_at
    if not 0 < seconds < math.inf:
        raise ValueError(f"expires_at is a Unix time above 0, or None, not {expires_at!r}")
    # Rounding to the nearest gives back exactly the time that an Info had.
    return max(1, round(seconds * 1000))


def each(keys: Iterable[Key]) -> Iterable[Key]:
    if isinstance(keys, (str, bytes)):
        raise TypeError("expected a list of keys, not one key")
    return keys


def pairs(items: Items) -> Iterable[tuple[Key, Value]]:
    return items.items() if isinstance(items, Mapping) else items


def _with_versions(rows: Iterable[tuple[Key, Value]],
                   versions: Optional[Versions]) -> Iterable[tuple[Any, Optional[int]]]:
    """Every key needs a version, so that a slip cannot make a write unconditional."""
    if versions is None:
        return zip(rows, itertools.repeat(None))
    rows = list(rows)
    if isinstance(versions, Mapping):
        for key, _ in rows:
            if key not in versions:
                raise ValueError(f"if_version lacks the key {key!r}; None means no condition")
        return [(row, versions[row[0]]) for row in rows]
    if not isinstance(versions, Iterable):
        raise TypeError("if_version takes a version for each key, as a mapping or a list")
    versions = list(versions)
    if len(versions) != len(rows):
        raise ValueError(f"if_version has {len(versions)} versions for {len(rows)} keys")
    return zip(rows, versions)


def get(key: Key) -> Operation:
    return Operation(_native.GET, key, (), _native.ALLOCATE)


def get_with_info(key: Key) -> Operation:
    return Operation(_native.GET, key, (), _native.ALLOCATE | _native.DETAILS)


def get_into(key: Key, buffer: Value, offset: Optional[int] = None, options: int = 0) -> Operation:
    if offset is None:
        return Operation(_native.GET, key, pieces_of(buffer), options)
    return Operation(_native.GET, key, pieces_of(buffer), options | _native.RANGE, offset=offset)


def get_into_with_info(key: Key, buffer: Value, offset: Optional[int]) -> Operation:
    return get_into(key, buffer, offset, _native.DETAILS)


def put(key: Key, value: Value, ttl: Optional[Seconds], expires_at: Optional[Moment],
        keep_ttl: bool, flags: int, if_absent: bool, if_present: bool,
        if_version: Optional[int]) -> Operation:
    if keep_ttl and (ttl is not None or expires_at is not None):
        raise ValueError(f"give {'expires_at' if ttl is None else 'ttl'} or keep_ttl, not both")
    options = ((_native.IF_ABSENT if if_absent else 0) | (_native.IF_PRESENT if if_present else 0)
               | (0 if if_version is None else _native.IF_VERSION)
               | (_native.KEEP_EXPIRY if keep_ttl else 0))
    # Keywords would make the call slower. The two zeros are the offset and the number.
    return Operation(_native.PUT, key, pieces_of(value), options, milliseconds(ttl),
                     if_version or 0, 0, 0, _unix_ms(expires_at, ttl), flags)


def puts(items: Items, ttl: Optional[Seconds], expires_at: Optional[Moment], keep_ttl: bool,
         flags: int, if_absent: bool, if_present: bool,
         if_version: Optional[Versions]) -> list[Operation]:
    return [put(key, value, ttl, expires_at, keep_ttl, flags, if_absent, if_present, version)
            for (key, value), version in _with_versions(pairs(items), if_version)]


def delete(key: Key, if_version: Optional[int]) -> Operation:
    options = 0 if if_version is None else _native.IF_VERSION
    return Operation(_native.DELETE, key, (), options, 0, if_version or 0)


def deletes(keys: Iterable[Key], if_version: Optional[Versions]) -> list[Operation]:
    rows = zip(each(keys), itertools.repeat(None))
    return [delete(key, version) for (key, _), version in _with_versions(rows, if_version)]


def exists(key: Key) -> Operation:
    return Operation(_native.EXISTS_OP, key)


def stat(key: Key) -> Operation:
    return Operation(_native.STAT, key)


def lookup(key: Key, lease_ms: int) -> Operation:
    return Operation(_native.LOOKUP, key, (), 0, lease_ms)


def lookups(keys: Iterable[Key], lease: Optional[Seconds]) -> list[Operation]:
    lease_ms = milliseconds(lease)
    return [lookup(key, lease_ms) for key in each(keys)]


def touch(key: Key, ttl: Union[Seconds, None, Unset], expires_at: Optional[Moment],
          if_version: Optional[int]) -> Operation:
    if isinstance(ttl, Unset):
        if expires_at is None:
            raise TypeError("touch() needs ttl or expires_at; a ttl of None removes the expiry")
        ttl = None
    options = 0 if if_version is None else _native.IF_VERSION
    return Operation(_native.TOUCH, key, (), options, milliseconds(ttl), if_version or 0,
                     expires_at_ms=_unix_ms(expires_at, ttl))


def incr(key: Key, by: int, ttl: Optional[Seconds], expires_at: Optional[Moment]) -> Operation:
    return Operation(_native.INCR, key, (), 0, milliseconds(ttl), 0, 0, by,
                     _unix_ms(expires_at, ttl))


def _failure(operation: Operation) -> Error:
    error = error_for(operation.status, operation.message)
    error.key = operation.key
    if isinstance(error, BufferTooSmall):
        error.needed = operation.value_size
    return error


def check_none_lent(operations: Sequence[Operation]) -> None:
    """Raises BufferLent. Any other error would tell the caller that its buffers are free."""
    for operation in operations:
        if operation.status == BUFFER_LENT:
            raise _failure(operation)


def version(operation: Operation) -> int:
    if operation.status != OK:
        raise _failure(operation)
    return operation.version


def number(operation: Operation) -> int:
    return number_and_version(operation)[0]


def number_and_version(operation: Operation) -> tuple[int, int]:
    return operation.number, version(operation)


def found(operation: Operation) -> bool:
    if operation.status == OK:
        return True
    if operation.status == NOT_FOUND:
        return False
    raise _failure(operation)


def value(operation: Operation) -> Optional[bytes]:
    return operation.value if found(operation) else None


def size_read(operation: Operation, offset: Optional[int] = None) -> Optional[int]:
    if not found(operation):
        return None
    if offset is None:
        return operation.value_size
    return max(0, min(operation.capacity, operation.value_size - offset))


def _info(operation: Operation) -> Info:
    return Info(operation.value_size, operation.version, operation.expires_at_ms / 1000 or None,
                operation.user_flags)


def info(operation: Operation) -> Optional[Info]:
    return _info(operation) if found(operation) else None


def value_and_info(operation: Operation) -> Optional[tuple[bytes, Info]]:
    return (operation.value, _info(operation)) if found(operation) else None


def size_and_info(operation: Operation, offset: Optional[int]) -> Optional[tuple[int, Info]]:
    size = size_read(operation, offset)
    return None if size is None else (size, _info(operation))


def _result_or_error(read: Reader, operation: Operation) -> Any:
    try:
        return read(operation)
    except Error as error:
        # The traceback would keep the operation, and so the caller's buffers, alive.
        return error.with_traceback(None)


def results(operations: Sequence[Operation], read: Reader, return_exceptions: bool) -> list[Any]:
    if return_exceptions:
        return [_result_or_error(read, one) for one in operations]
    try:
        return [read(one) for one in operations]
    except Error:
        check_none_lent(operations)
        raise


def leading(operations: Sequence[Operation], stop_at_unavailable: bool) -> int:
    """As kvd_count_prefix() and kvd_count_available(), which would block an event loop."""
    for count, operation in enumerate(operations):
        try:
            if not found(operation):
                return count
        except (Unavailable, Timeout):
            if stop_at_unavailable:
                return count
            raise
    return len(operations)
