"""kvd as a cache of blocks, in which every failure is a miss or a block that is not stored."""

import time
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Optional

from .._client import Client
from .._errors import BufferLent, Exists
from .._pieces import Pieces
from ._link import Link
from ._settings import Settings

_LENT_POLL_SECONDS = 0.05


class Loaded(NamedTuple):
    found: list[bool]
    # A daemon that stalled in the middle of a copy may yet write to these. See Cache.is_back().
    lent: list[Pieces]


class Cache:
    """The calls block, and none raises. Lookups, loads and stores do not wait for each other."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._pools: list[Pieces] = []
        self._lookups = Link(settings, "lookups")
        self._loads = Link(settings, "loads", self._pools)
        self._stores = Link(settings, "stores", self._pools)
        self._lender: Optional[Client] = None

    def add_pool(self, address: int, size: int, owner: object, on_device: bool = False) -> None:
        """Registers this memory, in which blocks lie. A pool may be given again."""
        if size and all(known._memories()[0].address != address for known in self._pools):
            self._pools.append(Pieces([address], [size], owner=owner, on_device=on_device))

    def add_tensor(self, tensor: Any) -> None:
        """The same for all the memory of which a torch tensor is a view."""
        storage = tensor.untyped_storage()
        self.add_pool(storage.data_ptr(), storage.nbytes(), storage, tensor.is_cuda)

    def connect(self) -> None:
        """Connects and registers the pools now, so that the first request does not have to."""
        if self._loads.client():
            self._stores.client()

    @staticmethod
    def _attempt(link: Link, count: int, call: Callable[[Client], Sequence[Any]]) -> Sequence[Any]:
        """The call's result for each key, or None for each."""
        try:
            if count and (client := link.client()):
                began = time.monotonic()
                results = call(client)
                link.note(results, began)
                return results
        except Exception as error:
            link.complain(error)
        return [None] * count

    def _find(self, link: Link, keys: Sequence[str], lease: Optional[float]) -> Sequence[Any]:
        return self._attempt(link, len(keys), lambda client: client.lookup_many(
            keys, lease=lease, return_exceptions=True))

    def lookup(self, keys: Sequence[str], *, lease: bool = True) -> list[bool]:
        results = self._find(self._lookups, keys, self.settings.lease if lease else None)
        return [result is True for result in results]

    def load(self, keys: Sequence[str], blocks: Sequence[Pieces]) -> Loaded:
        """A value of another size than its block is a miss. A miss may have changed its block."""
        def call(client: Client) -> Sequence[Any]:
            self._lender = client
            return client.get_many_into(zip(keys, blocks), return_exceptions=True)

        pairs = list(zip(self._attempt(self._loads, len(keys), call), blocks))
        return Loaded([result == block.size for result, block in pairs],
                      [block for result, block in pairs if isinstance(result, BufferLent)])

    def is_back(self, lent: list[Pieces]) -> bool:
        """Whether the daemon has gone on or died, so that the blocks may be used again."""
        client = self._lender
        return not client or all(client.wait_for(block, 0) for block in lent)

    def load_safely(self, keys: Sequence[str], blocks: Sequence[Pieces]) -> list[bool]:
        """As load(), for an engine that cannot set blocks aside. It waits until none is lent."""
        found, lent = self.load(keys, blocks)
        while not self.is_back(lent):
            time.sleep(_LENT_POLL_SECONDS)
        return found

    def store(self, keys: Sequence[str], blocks: Sequence[Pieces]) -> list[Optional[int]]:
        """For each key the bytes written, which are 0 if it was there already, or else None."""
        there = self._find(self._stores, keys, None)
        written: list[Optional[int]] = [0 if result is True else None for result in there]
        missing = [at for at, result in enumerate(there) if result is False]
        results = self._attempt(self._stores, len(missing), lambda client: client.put_many(
            [(keys[at], blocks[at]) for at in missing], ttl=self.settings.ttl, if_absent=True,
            return_exceptions=True))
        for at, result in zip(missing, results):
            if isinstance(result, (int, Exists)):
                written[at] = blocks[at].size if isinstance(result, int) else 0
        return written

    def clear(self, namespace: str) -> bool:
        """Whether all the keys that start so are gone."""
        return self._attempt(self._stores, 1, lambda client: [client.clear(namespace)]) != [None]

    def close(self) -> None:
        self._lender = None
        for link in (self._lookups, self._loads, self._stores):
            link.close()
        self._pools.clear()
