"""Lists keys without blocking the event loop."""

import asyncio
import collections
import itertools
from collections.abc import Awaitable, Iterator
from typing import Callable, Optional

from ._errors import Error

_KEYS_AT_A_TIME = 1000


class AsyncScan:
    """Reads a blocking scan ahead, in a thread. It can go on after an error or a cancellation."""

    def __init__(self, open_scan: Callable[[], Awaitable[Iterator[bytes]]]) -> None:
        self._open_scan = open_scan
        self._scan: Optional[Iterator[bytes]] = None
        self._keys: collections.deque[bytes] = collections.deque()
        self._error: Optional[Error] = None  # It is raised after the keys that came before it.
        self._reading: "Optional[asyncio.Future[None]]" = None

    def __aiter__(self) -> "AsyncScan":
        return self

    def _read_ahead(self, scan: Iterator[bytes]) -> None:
        try:
            self._keys.extend(itertools.islice(scan, _KEYS_AT_A_TIME))
        except Error as error:
            self._error = error

    async def __anext__(self) -> bytes:
        self._scan = self._scan or await self._open_scan()
        if not (self._reading or self._keys or self._error):
            loop = asyncio.get_running_loop()
            self._reading = loop.run_in_executor(None, self._read_ahead, self._scan)
        if self._reading:
            await asyncio.shield(self._reading)
            self._reading = None
        if self._keys:
            return self._keys.popleft()
        error, self._error = self._error, None
        raise error or StopAsyncIteration
