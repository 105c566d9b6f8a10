"""Exceptions. Each carries the library's message, which names the cause and the remedy."""

from typing import Optional


class Error(Exception):
    """The base of them all. status is the C library's kvd_status."""

    status: int = 0
    key: Optional[bytes] = None
    deleted: int = 0  # After clear() fails, at least this many keys are gone.


class NotFound(Error):
    """A conditional put needs a key that is not there. Reads return None instead."""


class Exists(Error):
    """if_absent was given, and the key is there."""


class VersionMismatch(Error):
    """if_version was given, and the key has another."""


class BufferTooSmall(Error):
    """The value has `needed` bytes, which do not fit."""

    needed: int = 0


class Full(Error):
    """The store's memory or its disk is used up."""


class InvalidArgument(Error, ValueError):
    """A key, an address or a buffer is wrong."""


class TooLarge(InvalidArgument):
    """A key, a value or a list of pieces is above its limit."""


class NotANumber(Error):
    """incr found no whole number, or the sum does not fit in 64 signed bits."""


class Unavailable(Error, ConnectionError):
    """The key's node cannot be reached. Nothing has changed."""


class OutcomeUnknown(Error, ConnectionError):
    """The connection broke, and the write may have taken effect."""


class Timeout(Error, TimeoutError):
    """The node fell silent, and a write may have taken effect."""


class BufferLent(Timeout):
    """A stalled daemon may still finish one copy: call wait_for() before using the buffer."""


class Denied(Error, PermissionError):
    """The secret is missing or wrong, a user's rule forbids it, or the socket is not ours."""


class Unsupported(Error):
    """One end lacks the device or the feature."""


_BY_STATUS: dict[int, type[Error]] = {
    1: NotFound, 2: Exists, 3: VersionMismatch, 4: BufferTooSmall, 5: Full, 6: TooLarge,
    7: NotANumber, 8: NotANumber, 9: InvalidArgument, 10: Unavailable, 11: Timeout,
    12: OutcomeUnknown, 13: Denied, 16: Unsupported, 18: Full, 21: BufferLent,
}


def error_for(status: int, message: str) -> Error:
    error = _BY_STATUS.get(status, Error)(message)
    error.status = status
    return error
