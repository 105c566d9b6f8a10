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
    """A batch that was submitted. Its buffers are kvd's until poll() has returned it.

    Only Client.submit() makes one. context is what that call was given.
    """

    def __init__(self, operations: list[Operation], read: Reader, context: Any) -> None:
        self.context = context
        self._operations = operations
        self._read = read
        self._left = set(operations)

    @property
    def done(self) -> bool:
        return not self._left

    def results(self, *, return_exceptions: bool = False) -> list[Any]:
        """What run() would have returned or raised."""
        if self._left:
            raise RuntimeError("the job is not done; call poll() until it returns the job")
        return _calls.results(self._operations, self._read, return_exceptions)


class Jobs:
    """The jobs that are under way on one handle.

    KeyboardInterrupt may come between any two steps here. So each step can be repeated, and an
    operation is forgotten only after its job has been told. Otherwise drain() would never end.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[Operation, Job] = {}
        self._completed: list[Operation] = []  # The handle has given these back.
        self._finished: dict[Job, None] = {}  # a set that keeps its order

    def submit(self, handle: Handle, job: Job) -> None:
        # The lock keeps another thread's poll from taking operations that are not yet noted.
        with self._lock:
            handle.submit(*job._operations)
            self._running.update(dict.fromkeys(job._operations, job))
            if job.done:
                self._finished[job] = None
        handle.flush()

    def _take_completed(self) -> None:
        with self._lock:
            completed = self._completed[:]
            for operation in completed:
                if job := self._running.get(operation):
                    job._left.discard(operation)
                    if not job._left:
                        self._finished[job] = None
                    del self._running[operation]
            del self._completed[:len(completed)]

    def poll(self, handle: Handle, timeout: Optional[float]) -> list[Job]:
        """It polls the handle even with no job, or the descriptor could stay readable for ever."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        wait_ms = 0
        while True:
            armed = handle.poll(self._completed, wait_ms)
            self._take_completed()
            wait_ms = 0
            if armed:
                left = deadline - time.monotonic()
                if self._finished or not self._running or left <= 0:
                    break
                wait_ms = math.ceil(min(left * 1000, _WAIT_STEP_MS))
        with self._lock:
            finished, self._finished = [*self._finished], {}
        return finished

    def drain(self, handle: Handle) -> None:
        while self._running:
            self.poll(handle, None)
