"""A thread that makes blocking calls for an engine that must not wait."""

import queue
import threading
from concurrent.futures import Future
from typing import Any, Callable, Optional, TypeVar

from ._settings import log

T = TypeVar("T")


class Background:
    """Runs calls in the order given. Unlike an executor's, its thread never holds up an exit."""

    def __init__(self, name: str) -> None:
        self._calls: "queue.SimpleQueue[Optional[Callable[[], None]]]" = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while call := self._calls.get():
            call()
            del call  # It may refer to the engine's memory.

    def submit(self, fallback: T, call: Callable[..., T], *arguments: Any) -> "Future[T]":
        """The future has the call's result, or the fallback if the call raised."""
        future: "Future[T]" = Future()

        def run() -> None:
            result = fallback
            try:
                result = call(*arguments)
            except Exception:
                log.exception("a call of kvd's back end failed, and counts as a miss")
            future.set_result(result)

        self._calls.put(run)
        return future

    def close(self, patience: Optional[float] = None) -> None:
        """Waits for the calls that were submitted, for up to so many seconds."""
        self._calls.put(None)
        self._thread.join(patience)
