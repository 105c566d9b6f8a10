"""The asyncio client."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Iterable
from typing import Callable, Optional

from . import _calls
from ._calls import Info, Items, Key, Seconds, Value
from ._connection import Connection
from ._native import Handle, Operation
from ._pump import Pump

_LENT_POLL_SECONDS = 0.01


class AsyncClient(Connection):
    """Client's calls as coroutines, for one event loop at a time. Calls made together share frames.

    It connects at `async with`, at connect() or at its first call. A call that is cancelled may
    still take effect. If it was given buffers, it stays until kvd has finished with them.
    """

    _pump: Optional[Pump] = None
    _dialing: "Optional[asyncio.Future[Handle]]" = None

    async def connect(self) -> "AsyncClient":
        await self._start()
        return self

    async def __aenter__(self) -> "AsyncClient":
        return await self.connect()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Waits for the calls that are under way."""
        self._closed = True
        if self._pump and not self._pump.loop.is_closed():
            await self._pump.drain()
        self._pump = self._dialing = None
        self._close()

    def _forget_parent(self) -> None:
        self._pump = self._dialing = None
        super()._forget_parent()

    def _waker(self) -> Callable[[], None]:
        reference = weakref.ref(self)

        def wake() -> None:
            client = reference()
            if client and client._pump:
                client._pump.wake()

        return wake

    async def _dial(self, loop: asyncio.AbstractEventLoop) -> None:
        """Calls share one attempt, so that they keep their order and wait for one timeout."""
        dialing = self._dialing
        if not dialing or dialing.get_loop() is not loop:
            dialing = self._dialing = loop.run_in_executor(None, self._connect)
            dialing.add_done_callback(self._end_dial)
        await asyncio.shield(dialing)

    def _end_dial(self, dialing: "asyncio.Future[Handle]") -> None:
        self._dialing = None
        if not dialing.cancelled():
            # Reading the exception keeps asyncio from logging it when every caller was cancelled.
            dialing.exception()

    async def _start(self) -> Pump:
        loop = asyncio.get_running_loop()
        if not self._handle or self._dialing:
            await self._dial(loop)
        handle = self._connect()
        if self._pump and self._pump.loop is not loop:
            if self._pump.busy and not self._pump.loop.is_closed():
                raise RuntimeError("this client is in use by another event loop; make one for each")
            self._pump = None
        self._pump = self._pump or Pump(handle, loop)
        return self._pump

    async def _run_all(self, operations: list[Operation]) -> list[Operation]:
        pump = await self._start()
        if not operations:
            return operations
        done = pump.submit(operations)
        try:
            await asyncio.shield(done)
        except asyncio.CancelledError:
            # The caller may reuse its buffers as soon as we return. The timeout bounds this wait.
            while not done.done() and any(operation.capacity for operation in operations):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.shield(done)
            _calls.check_none_lent(operations)
            raise
        return operations

    async def _run(self, operation: Operation) -> Operation:
        await self._run_all([operation])
        return operation

    async def get(self, key: Key) -> Optional[bytes]:
        return _calls.value(await self._run(_calls.get(key)))

    async def get_into(self, key: Key, buffer: Value, *,
                       offset: Optional[int] = None) -> Optional[int]:
        return _calls.size_read(await self._run(_calls.get_into(key, buffer, offset)), offset)

    async def put(self, key: Key, value: Value, *, ttl: Optional[Seconds] = None,
                  if_absent: bool = False, if_present: bool = False,
                  if_version: Optional[int] = None, keep_ttl: bool = False) -> int:
        operation = _calls.put(key, value, ttl, if_absent, if_present, if_version, keep_ttl)
        return _calls.succeeded(await self._run(operation)).version

    async def delete(self, key: Key, *, if_version: Optional[int] = None) -> bool:
        return _calls.found(await self._run(_calls.delete(key, if_version)))

    async def exists(self, key: Key) -> bool:
        return _calls.found(await self._run(_calls.exists(key)))

    async def stat(self, key: Key) -> Optional[Info]:
        return _calls.info(await self._run(_calls.stat(key)))

    async def touch(self, key: Key, ttl: Optional[Seconds]) -> bool:
        return _calls.found(await self._run(_calls.touch(key, ttl)))

    async def incr(self, key: Key, by: int = 1, *, ttl: Optional[Seconds] = None) -> int:
        return _calls.succeeded(await self._run(_calls.incr(key, by, ttl))).number

    async def get_many(self, keys: Iterable[Key]) -> list[Optional[bytes]]:
        operations = await self._run_all([_calls.get(key) for key in _calls.each(keys)])
        return [_calls.value(one) for one in operations]

    async def get_many_into(self, items: Items) -> list[Optional[int]]:
        operations = await self._run_all([_calls.get_into(*item) for item in _calls.pairs(items)])
        return _calls.sizes_read(operations)

    async def put_many(self, items: Items, *, ttl: Optional[Seconds] = None) -> list[int]:
        operations = await self._run_all([_calls.put(*item, ttl) for item in _calls.pairs(items)])
        return _calls.versions(operations)

    async def delete_many(self, keys: Iterable[Key]) -> list[bool]:
        operations = await self._run_all([_calls.delete(key) for key in _calls.each(keys)])
        return [_calls.found(one) for one in operations]

    async def exists_many(self, keys: Iterable[Key]) -> list[bool]:
        operations = await self._run_all([_calls.exists(key) for key in _calls.each(keys)])
        return [_calls.found(one) for one in operations]

    async def count_prefix(self, keys: Iterable[Key]) -> int:
        operations = await self._run_all([_calls.exists(key) for key in _calls.each(keys)])
        return _calls.leading(operations)

    async def wait_for(self, buffer: Value, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self._buffer_is_back(buffer, 0):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(_LENT_POLL_SECONDS)
        return True
