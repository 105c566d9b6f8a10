"""Builds operations and reads their results, for the blocking client and the asyncio one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Optional, Union

from . import _native
from ._errors import BufferTooSmall, Error, error_for
from ._native import BUFFER_LENT, NOT_FOUND, OK, Operation
from ._values import pieces_of

Key = Union[str, bytes, bytearray, memoryview]
Seconds = Union[float, timedelta]

# Anything with the buffer protocol or __cuda_array_interface__, a torch tensor, or a list of
# these. No static type covers them on every Python version.
Value = Any
Items = Union[Mapping[Any, Value], Iterable[tuple[Key, Value]]]


class Info(NamedTuple):
    """What stat() tells of a value."""

    size: int
    version: int
    expires_at: Optional[float]  # Unix time
    flags: int  # those of the memcached protocol


def milliseconds(time: Optional[Seconds]) -> int:
    """None is 0, which the library takes as "none" or "the default"."""
    if time is None:
        return 0
    seconds = time.total_seconds() if isinstance(time, timedelta) else time
    if not 0 < seconds < math.inf:
        raise ValueError(f"a time is a number of seconds above 0, or None, not {time!r}")
    return math.ceil(seconds * 1000)


def each(keys: Iterable[Key]) -> Iterable[Key]:
    if isinstance(keys, (str, bytes)):
        raise TypeError("expected a list of keys, not one key")
    return keys


def pairs(items: Items) -> Iterable[tuple[Key, Value]]:
    return items.items() if isinstance(items, Mapping) else items


def get(key: Key) -> Operation:
    return Operation(_native.GET, key, (), _native.ALLOCATE)


def get_into(key: Key, buffer: Value, offset: Optional[int] = None) -> Operation:
    if offset is None:
        return Operation(_native.GET, key, pieces_of(buffer))
    return Operation(_native.GET, key, pieces_of(buffer), _native.RANGE, offset=offset)


def put(key: Key, value: Value, ttl: Optional[Seconds], if_absent: bool = False,
        if_present: bool = False, if_version: Optional[int] = None,
        keep_ttl: bool = False) -> Operation:
    if keep_ttl and ttl is not None:
        raise ValueError("give ttl or keep_ttl, not both")
    flags = ((_native.IF_ABSENT if if_absent else 0) | (_native.IF_PRESENT if if_present else 0)
             | (0 if if_version is None else _native.IF_VERSION)
             | (_native.KEEP_EXPIRY if keep_ttl else 0))
    return Operation(_native.PUT, key, pieces_of(value), flags, milliseconds(ttl), if_version or 0)


def delete(key: Key, if_version: Optional[int] = None) -> Operation:
    flags = 0 if if_version is None else _native.IF_VERSION
    return Operation(_native.DELETE, key, (), flags, 0, if_version or 0)


def exists(key: Key) -> Operation:
    return Operation(_native.EXISTS_OP, key)


def stat(key: Key) -> Operation:
    return Operation(_native.STAT, key)


def touch(key: Key, ttl: Optional[Seconds]) -> Operation:
    return Operation(_native.TOUCH, key, ttl_ms=milliseconds(ttl))


def incr(key: Key, by: int, ttl: Optional[Seconds]) -> Operation:
    return Operation(_native.INCR, key, ttl_ms=milliseconds(ttl), number=by)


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


def succeeded(operation: Operation) -> Operation:
    if operation.status != OK:
        raise _failure(operation)
    return operation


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


def sizes_read(operations: Sequence[Operation]) -> list[Optional[int]]:
    check_none_lent(operations)
    return [size_read(one) for one in operations]


def versions(operations: Sequence[Operation]) -> list[int]:
    check_none_lent(operations)
    return [succeeded(one).version for one in operations]


def info(operation: Operation) -> Optional[Info]:
    if not found(operation):
        return None
    return Info(operation.value_size, operation.version, operation.expires_at_ms / 1000 or None,
                operation.user_flags)


def leading(operations: Sequence[Operation]) -> int:
    return next((i for i, one in enumerate(operations) if not found(one)), len(operations))
