"""Batches that run while their caller does other work, with no event loop and no thread."""

import math
import threading
import time
from typing import Any, Optional

from . import _calls
from ._calls import Reader
from ._native import Handle, Operation

# A poll waits in steps of this length, between which signals and other threads get their turn.
_WAIT_STEP_MS = 50


class Job:
    """A batch that was submitted. Its buffers are kvd's until poll() has returned it."""

    def __init__(self, operations: list[Operation], read: Reader, context: Any) -> None:
        self.context = context
        self._operations = operations
        self._read = read
        self._left = len(operations)

    @property
    def done(self) -> bool:
        return self._left == 0

    def results(self, *, return_exceptions: bool = False) -> list[Any]:
        """What run() would have returned or raised."""
        if self._left:
            raise RuntimeError("the job is not done; call poll() until it returns the job")
        return _calls.results(self._operations, self._read, return_exceptions)


class Jobs:
    """The jobs that are under way on one handle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[Operation, Job] = {}
        self._finished: list[Job] = []

    def submit(self, handle: Handle, job: Job) -> None:
        with self._lock:
            self._running.update(dict.fromkeys(job._operations, job))
            if job.done:
                self._finished.append(job)
        handle.submit(*job._operations)
        handle.flush()

    def _take(self, completed: tuple[Operation, ...]) -> None:
        with self._lock:
            for operation in completed:
                job = self._running.pop(operation)
                job._left -= 1
                if not job._left:
                    self._finished.append(job)

    def poll(self, handle: Handle, timeout: Optional[float]) -> list[Job]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        wait_ms = 0
        while self._running:
            completed = handle.poll(wait_ms)
            wait_ms = 0
            if completed is not None:
                self._take(completed)
            elif self._finished or (left := deadline - time.monotonic()) <= 0:
                break
            else:
                wait_ms = math.ceil(min(left * 1000, _WAIT_STEP_MS))
        with self._lock:
            finished, self._finished = self._finished, []
        return finished

    def drain(self, handle: Handle) -> None:
        while self._running:
            self.poll(handle, None)
