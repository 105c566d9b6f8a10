"""kvd as an L2 adapter of LMCache's server. docs/llm-caching.md has the settings."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, Callable

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.platform.event_notifier import create_event_notifier

from .._pieces import Pieces
from ._background import Background
from ._cache import Cache
from ._settings import Settings

__all__ = ["KvdAdapter"]

_CLOSE_TIMEOUTS = 3
_NAMESPACES_KEPT = 4096

_Layout = tuple[tuple[tuple[int, ...], str], ...]  # the shape and the type of each tensor


def _layout(shapes: list[Any], dtypes: list[Any]) -> _Layout:
    return tuple(zip(map(tuple, shapes), map(str, dtypes)))


def _blocks(objects: list[Any]) -> list[Pieces]:
    return [Pieces([one.data_ptr], [one.get_size()], owner=one) for one in objects]


def _bitmap(found: list[bool]) -> Any:
    bitmap = Bitmap(len(found))
    bitmap.batched_set([at for at, ok in enumerate(found) if ok])
    return bitmap


class _Tasks:
    """The tasks of one kind: their thread, their results, and the descriptor that tells of them."""

    def __init__(self, name: str) -> None:
        self.thread = Background(name)
        self.notifier = create_event_notifier()
        self.results: dict[int, Any] = {}
        self._numbers = itertools.count()

    def submit(self, fallback: Any, call: Callable[..., Any], *arguments: Any) -> int:
        number = next(self._numbers)

        def finish(future: Any) -> None:
            self.results[number] = future.result()
            self.notifier.notify()

        self.thread.submit(fallback, call, *arguments).add_done_callback(finish)
        return number


class KvdAdapter(L2AdapterInterface):
    """Any of LMCache's threads may call. kvd evicts by itself, so no usage is reported."""

    def __init__(self, params: Mapping[str, Any], l1_memory_desc: Any = None) -> None:
        super().__init__()
        self._cache = Cache(Settings.of(params))
        if l1_memory_desc:
            self._cache.add_pool(l1_memory_desc.ptr, l1_memory_desc.size, None)
        self._cache.connect()
        self._namespace = functools.lru_cache(_NAMESPACES_KEPT)(self._name)
        # The layout that each model's groups were last seen with. A touch comes with none.
        self._layouts: dict[tuple[str, int], _Layout] = {}
        self._stores = _Tasks("kvd-stores")
        self._lookups = _Tasks("kvd-lookups")
        self._loads = _Tasks("kvd-loads")

    def _name(self, model: str, rank: int, group: int, salt: str, layout: _Layout) -> str:
        return self._cache.settings.namespace("lmcache", model, rank=rank, group=group, salt=salt,
                                              layout=layout)

    def _key(self, key: Any, layout: _Layout) -> str:
        self._layouts[key.model_name, key.object_group_id] = layout
        return self._namespace(key.model_name, key.kv_rank, key.object_group_id, key.cache_salt,
                               layout) + str(key.chunk_hash.hex())

    def _keys_of(self, keys: list[Any], objects: list[Any]) -> list[str]:
        return [self._key(key, _layout(one.get_shapes(), one.get_dtypes()))
                for key, one in zip(keys, objects)]

    def _store(self, keys: list[Any], objects: list[Any]) -> Any:
        written = self._cache.store(self._keys_of(keys, objects), _blocks(objects))
        return L2StoreResult(None not in written, sum(size or 0 for size in written))

    def _lookup(self, keys: list[Any], descriptions: dict[int, Any]) -> Any:
        layouts = {group: _layout(one.shapes, one.dtypes) for group, one in descriptions.items()}
        return _bitmap(self._cache.lookup([self._key(key, layouts[key.object_group_id])
                                           for key in keys]))

    def _load(self, keys: list[Any], objects: list[Any]) -> Any:
        return _bitmap(self._cache.load_safely(self._keys_of(keys, objects), _blocks(objects)))

    def _touch(self, keys: list[Any]) -> None:
        layouts = [self._layouts.get((key.model_name, key.object_group_id)) for key in keys]
        self._cache.lookup([self._key(key, layout) for key, layout in zip(keys, layouts) if layout],
                           lease=False)

    def get_store_event_fd(self) -> int:
        return int(self._stores.notifier.fileno())

    def get_lookup_and_lock_event_fd(self) -> int:
        return int(self._lookups.notifier.fileno())

    def get_load_event_fd(self) -> int:
        return int(self._loads.notifier.fileno())

    def submit_store_task(self, keys: list[Any], objects: list[Any]) -> int:
        return self._stores.submit(L2StoreResult(False, 0), self._store, keys, objects)

    def pop_completed_store_tasks(self) -> dict[int, Any]:
        results = self._stores.results
        return {number: results.pop(number) for number in list(results)}

    def submit_lookup_and_lock_task(self, keys: list[Any],
                                    group_layout_descs: dict[int, Any]) -> int:
        return self._lookups.submit(Bitmap(len(keys)), self._lookup, keys, group_layout_descs)

    def query_lookup_and_lock_result(self, task_id: int) -> Any:
        return self._lookups.results.pop(task_id, None)

    def submit_unlock(self, keys: list[Any]) -> None:
        """The lock is a lease, which ends by itself."""

    def submit_load_task(self, keys: list[Any], objects: list[Any]) -> int:
        return self._loads.submit(Bitmap(len(keys)), self._load, keys, objects)

    def query_load_result(self, task_id: int) -> Any:
        return self._loads.results.pop(task_id, None)

    def submit_touch(self, keys: list[Any]) -> None:
        """Chunks that LMCache serves from its own pool would otherwise grow cold in kvd."""
        super().submit_touch(keys)
        self._lookups.thread.submit(None, self._touch, keys)

    def get_memory_tags(self) -> Any:
        return MemoryTags(MemorySegment.STORAGE, MemoryResidency.REMOTE)

    def report_status(self) -> dict[str, Any]:
        """LMCache works without kvd, so an outage must not fail the server's health check."""
        return {"is_healthy": True, "type": "kvd", "address": self._cache.settings.address}

    def close(self) -> None:
        every_kind = (self._stores, self._lookups, self._loads)
        for tasks in every_kind:
            tasks.thread.close(_CLOSE_TIMEOUTS * self._cache.settings.timeout)
        self._cache.close()
        for tasks in every_kind:
            tasks.notifier.close()
