"""Drives a handle from an asyncio event loop."""

import asyncio
import contextlib
from typing import Optional

from ._native import Handle, Operation


class _Call:
    def __init__(self, count: int, done: "asyncio.Future[None]") -> None:
        self.count = count
        self.done = done


class Pump:
    """The loop watches the handle only while operations are under way."""

    def __init__(self, handle: Handle, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._handle = handle
        self._calls: dict[Operation, _Call] = {}
        self._scheduled: Optional[asyncio.Handle] = None

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def submit(self, operations: list[Operation]) -> "asyncio.Future[None]":
        call = _Call(len(operations), self.loop.create_future())
        if not self._calls:
            self.loop.add_reader(self._handle.fileno(), self._poll_soon)
        self._calls.update(dict.fromkeys(operations, call))
        self._handle.submit(*operations)
        # Polling sends the frames. Putting it off lets all calls of this turn share them.
        self._poll_soon()
        return call.done

    async def drain(self) -> None:
        while self._calls:
            await asyncio.wait([call.done for call in self._calls.values()])

    def wake(self) -> None:
        """Makes the loop poll again. Any thread may call this."""
        if self._calls and not self._handle.inherited():
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self.loop.call_soon_threadsafe(self._poll_soon)

    def _poll_soon(self) -> None:
        if not self._scheduled:
            self._scheduled = self.loop.call_soon(self._poll)

    def _poll(self) -> None:
        self._scheduled = None
        completed: list[Operation] = []
        if not self._calls or self._handle.poll(completed):
            return
        for operation in completed:
            # Nobody waits for an operation that was submitted on a loop that has since closed.
            call = self._calls.pop(operation, None)
            if call:
                call.count -= 1
                if call.count == 0:
                    call.done.set_result(None)
        if self._calls:
            self._poll_soon()
        else:
            self.loop.remove_reader(self._handle.fileno())
