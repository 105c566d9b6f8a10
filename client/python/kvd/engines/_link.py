"""A client that an engine can do without: kvd may be down at its start, or at any time later."""

import math
import threading
import time
from collections.abc import Sequence
from typing import Any, Optional

from .._calls import Value
from .._client import Client
from .._errors import Error, Exists
from ._settings import Settings, log

# Each call to a silent kvd takes the whole timeout. So after one, calls are misses for a while.
_REST_TIMEOUTS = 3
_REDIAL_SECONDS = 1
_COMPLAINT_SECONDS = 30


class Link:
    """Any thread may call. Threads that should not wait for each other need a link each."""

    def __init__(self, settings: Settings, job: str, pools: Sequence[Value] = ()) -> None:
        """The link registers the pools, including those that the caller appends later."""
        self._settings = settings
        self._job = job
        self._pools = pools
        self._registered = 0
        self._client: Optional[Client] = None
        self._lock = threading.Lock()
        self._rest_until = -math.inf
        self._quiet_until = -math.inf
        self._closed = False

    def complain(self, error: BaseException) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _COMPLAINT_SECONDS
            log.warning("kvd's %s fail, and the engine goes on without them: %s", self._job, error,
                        exc_info=None if isinstance(error, Error) else error)

    def note(self, results: Sequence[Any], began: float) -> None:
        """Takes the results of a batch that began at this monotonic time."""
        failures = [one for one in results if isinstance(one, Error) and type(one) is not Exists]
        if not failures:
            return
        self.complain(failures[0])
        now, timeout = time.monotonic(), self._settings.timeout
        if len(failures) == len(results) and now - began >= timeout:
            self._rest_until = now + _REST_TIMEOUTS * timeout

    def _is_resting(self) -> bool:
        return self._closed or time.monotonic() < self._rest_until

    def _dial(self) -> None:
        settings, began = self._settings, time.monotonic()
        try:
            self._client = Client(settings.address, timeout=settings.timeout,
                                  secret_file=settings.secret_file,
                                  rdma_device=settings.rdma_device, user=settings.user)
        except Error as error:
            self._rest_until = time.monotonic() + _REDIAL_SECONDS
            self.note([error], began)

    def _register(self, client: Client) -> None:
        for pool in self._pools[self._registered:]:
            try:
                client.register(pool)
            except (ConnectionError, TimeoutError) as error:
                self.complain(error)
                return
            except Error as error:
                log.warning("kvd cannot reach the engine's pool directly, so its %s take one more "
                            "copy: %s", self._job, error)
            self._registered += 1

    def client(self) -> Optional[Client]:
        """Connects if need be. None means that this call is a miss."""
        with self._lock:
            if not self._client and not self._is_resting():
                self._dial()
            if not self._client or self._is_resting():
                return None
            self._register(self._client)
            return self._client

    def client_at_once(self) -> Optional[Client]:
        """As client(), but it never waits, and connects in the background."""
        if self._is_resting():
            return None
        if not self._client and not self._lock.locked():
            threading.Thread(target=self.client, name="kvd-connect", daemon=True).start()
        return self._client

    def close(self) -> None:
        self._closed = True
        with self._lock:
            if self._client:
                self._client.close()
            self._client = None
