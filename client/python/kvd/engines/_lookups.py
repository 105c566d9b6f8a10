"""Lookups for a scheduler, which may not wait. They need no thread."""

import time
from collections.abc import Sequence
from typing import Optional

from .._batch import Batch
from .._client import Client
from ._link import Link
from ._settings import Settings


class Lookup:
    def __init__(self) -> None:
        self.began = time.monotonic()
        self.found: Optional[list[bool]] = None  # None until the answer has come


class Lookups:
    """For one thread at a time. Only the constructor and close() wait."""

    def __init__(self, settings: Settings) -> None:
        self._lease = settings.lease
        self._link = Link(settings, "lookups")
        self._client: Optional[Client] = self._link.client()

    def ask(self, keys: Sequence[str], *, lease: bool = True) -> Lookup:
        lookup = Lookup()
        if keys and (client := self._link.client_at_once()):
            batch, seconds = Batch(), self._lease if lease else None
            for key in keys:
                batch.lookup(key, lease=seconds)
            self._client = client
            client.submit(batch, context=lookup)
        else:
            lookup.found = [False] * len(keys)
        return lookup

    def poll(self) -> None:
        """Fills in the answers that have come."""
        for job in self._client.poll() if self._client else ():
            results = job.results(return_exceptions=True)
            self._link.note(results, job.context.began)
            job.context.found = [result is True for result in results]

    def close(self) -> None:
        self._client = None
        self._link.close()
