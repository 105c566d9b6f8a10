"""kvd as the storage back end of SGLang's HiCache. docs/llm-caching.md has the settings."""

from collections.abc import Sequence
from typing import Any, Optional

from sglang.srt.mem_cache.hicache_storage import (HiCacheStorage, PoolHitPolicy, PoolName,
                                                  PoolTransferResult)

from .._pieces import Pieces
from ._cache import Cache
from ._settings import Settings, log

__all__ = ["KvdStorage"]

# Each rank has its own bytes in these pools, even where all ranks have the same attention cache.
_OWN_TO_EACH_RANK = ("mamba",)
_DRAFTS = ("draft", "draft_swa")


def _leading(found: Sequence[bool]) -> int:
    return [*found, False].index(False)


def _usable_lengths(transfer: Any, found: Sequence[bool]) -> Sequence[int]:
    """The numbers of leading pages that can be restored, with these pages of a side pool."""
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        window, run, lengths = max(len(transfer.keys or ()), 1), 0, []
        for length, ok in enumerate(found, 1):
            run = run + 1 if ok else 0
            if run >= min(window, length):
                lengths.append(length)
        return lengths
    # A pool of block groups has a value under the last page of each block.
    step = max(transfer.block_pages, 1) if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS else 1
    return range(step, _leading(found[step - 1::step]) * step + 1, step)


def _tensor_pieces(tensor: Any) -> Pieces:
    return Pieces([tensor.data_ptr()], [tensor.numel() * tensor.element_size()], owner=tensor)


class KvdStorage(HiCacheStorage):
    """Each rank has one. SGLang calls it from its own threads for lookups, loads and stores."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, kwargs: Optional[dict[str, Any]] = None) -> None:
        self._config = storage_config
        given = storage_config.extra_config
        # SGLang reads this after making the back end. Without it, it copies each page once more.
        self._in_place = bool(given.setdefault("interface_v1", 1))
        self._cache = Cache(Settings.of(given, among_others=True))
        self._pools: dict[str, Any] = {}
        self._namespaces: dict[str, str] = {}

    def _name(self, name: str, pool: Any) -> str:
        config = self._config
        is_own = (not config.is_rank_replicated or name in _OWN_TO_EACH_RANK
                  or (name in _DRAFTS and any(kind.__name__ == "MHATokenToKVPoolHost"
                                              for kind in type(pool).__mro__)))
        # The model's name, as SGLang gives it, ends with the cache's format and data type.
        return self._cache.settings.namespace(
            "sglang", config.model_name or "", pool=name, kind=type(pool).__name__,
            layout=pool.layout, dtype=getattr(pool, "dtype", None), page_size=pool.page_size,
            token_bytes=getattr(pool, "size_per_token", None),
            layers=(getattr(pool, "start_layer", None), getattr(pool, "end_layer", None)),
            in_place=self._in_place, tensor_rank=is_own and (config.tp_rank, config.tp_size),
            pipeline_rank=(config.pp_rank, config.pp_size),
            context_rank=(config.attn_cp_rank, config.attn_cp_size, config.dcp_rank,
                          config.dcp_size))

    def _adopt(self, name: str, pool: Any) -> None:
        self._pools[name], self._namespaces[name] = pool, self._name(name, pool)
        listed = getattr(pool, "get_hybrid_pool_buffer", None)
        for buffer in listed() if listed else [getattr(pool, "kv_buffer", None)]:
            for tensor in buffer if isinstance(buffer, (list, tuple)) else [buffer]:
                if tensor is not None:
                    self._cache.add_tensor(tensor)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._adopt(PoolName.KV.value, mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if str(host_pool_name) != PoolName.KV.value:
            self._adopt(str(host_pool_name), host_pool)

    def on_host_pools_registered(self) -> None:
        self._cache.connect()

    def _keys(self, keys: Sequence[str], name: str = PoolName.KV.value) -> list[str]:
        namespace = self._namespaces[name]
        return [namespace + key for key in keys]

    def _pages(self, name: str, count: int, indices: Any) -> list[Pieces]:
        # A pool that only numbers the pages has no memory, and its values are empty.
        addresses, sizes = self._pools[name].get_page_buffer_meta(indices) or ((), ())
        each, rest = divmod(len(addresses), count)
        if rest:
            raise ValueError(f"the pool {name} gives {len(addresses)} pieces for {count} pages")
        return [Pieces(addresses[at * each:(at + 1) * each], sizes[at * each:(at + 1) * each])
                for at in range(count)]

    def _move(self, is_load: bool, name: str, keys: Sequence[str], indices: Any) -> list[bool]:
        try:
            named = self._keys(keys, name)
            pages = self._pages(name, len(keys), indices) if keys else []
        except Exception:
            log.exception("kvd cannot find the pages in the pool %s, and skips them", name)
            return [False] * len(keys)
        if is_load:
            return self._cache.load_safely(named, pages)
        return [written is not None for written in self._cache.store(named, pages)]

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return _leading(self._cache.lookup(self._keys(keys)))

    def batch_get_v1(self, keys: list[str], host_indices: Any,
                     extra_info: Any = None) -> list[bool]:
        return self._move(True, PoolName.KV.value, keys, host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: Any,
                     extra_info: Any = None) -> list[bool]:
        return self._move(False, PoolName.KV.value, keys, host_indices)

    def batch_exists_v2(self, keys: list[str], pool_transfers: Optional[list[Any]] = None,
                        extra_info: Any = None) -> Any:
        pages = self.batch_exists(keys)
        transfers = pool_transfers or []
        found = self._cache.lookup([key for transfer in transfers
                                    for key in self._keys(keys[:pages], transfer.name)])
        hits = {PoolName.KV.value: pages}
        restorable = set(range(1, pages + 1))
        for at, transfer in enumerate(transfers):
            lengths = _usable_lengths(transfer, found[at * pages:(at + 1) * pages])
            hits[transfer.name] = max(lengths, default=0)
            if transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS:
                restorable.intersection_update(lengths)
        return PoolTransferResult(max(restorable, default=0),
                                  {name: count for name, count in hits.items() if count},
                                  sorted(restorable))

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._move(True, one.name, one.keys or [], one.host_indices)
                for one in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._move(False, one.name, one.keys or [], one.host_indices)
                for one in transfers}

    # With "interface_v1": 0, SGLang hands over each page as a flat tensor of its own.

    def batch_get(self, keys: list[str], target_locations: Any = None,
                  target_sizes: Any = None) -> list[Any]:
        found = self._cache.load_safely(self._keys(keys),
                                        [_tensor_pieces(one) for one in target_locations])
        return [tensor if ok else None for tensor, ok in zip(target_locations, found)]

    def batch_set(self, keys: list[str], values: Any = None, target_locations: Any = None,
                  target_sizes: Any = None) -> bool:
        return None not in self._cache.store(self._keys(keys),
                                             [_tensor_pieces(one.contiguous()) for one in values])

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(self, key: str, value: Any = None, target_location: Any = None,
            target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def clear(self) -> None:
        """Deletes this rank's pages of this model, and nothing else."""
        for namespace in self._namespaces.values():
            self._cache.clear(namespace)

    def close(self) -> None:
        self._cache.close()
