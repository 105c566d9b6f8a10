"""A worker's side of the connector, which moves its part of each block."""

from concurrent.futures import Future
from typing import Any, Optional

import torch
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.platforms import current_platform

from .._native import MAX_PIECES
from .._pieces import Pages, Pieces
from ._background import Background
from ._cache import Cache, Loaded
from ._settings import Settings, model_name
from ._vllm_messages import Released, Shard, Step, Transfer

# These entries of a model's configuration say where it came from, and not what it computes.
_ORIGIN = ("_name_or_path", "transformers_version")
_CLOSE_TIMEOUTS = 3


def _describe_model(model: Any) -> dict[str, Any]:
    config = {name: value for name, value in model.hf_config.to_dict().items()
              if name not in _ORIGIN}
    return {"revision": getattr(model.hf_config, "_commit_hash", None) or model.revision,
            "config": config, "dtype": model.dtype, "quantization": model.quantization}


class Worker:
    def __init__(self, settings: Settings, vllm_config: Any, kv_cache_config: Any) -> None:
        self.shard = Shard("")
        self._vllm_config = vllm_config
        self._kv_cache_config = kv_cache_config
        self._cache = Cache(settings)
        self._loader = Background("kvd-loads")
        self._storer = Background("kvd-stores")
        self._pages: Optional[Pages] = None
        self._device: Any = None
        self._writes = True
        self._loads: list[tuple[Transfer, "Future[Loaded]"]] = []
        self._stores: list[tuple[int, "Future[None]"]] = []
        self._lent: list[tuple[int, "Future[bool]", list[Pieces]]] = []
        self._missed_blocks: set[int] = set()
        self._released: list[int] = []

    def _name_shard(self, layers: dict[str, Any]) -> str:
        config, parallel = self._vllm_config, self._vllm_config.parallel_config
        part, replica = divmod(get_tp_group().rank_in_group, self._kv_cache_config.kv_tp_replicas)
        # Without decode context parallelism, the ranks that share a prefill hold the same bytes.
        context_rank = get_pcp_group().rank_in_group
        context_is_split = parallel.decode_context_parallel_size > 1
        self._writes = replica == 0 and (context_is_split or context_rank == 0)
        draft = getattr(config.speculative_config, "draft_model_config", None)
        return self._cache.settings.namespace(
            "vllm", config.model_config.model, described=_describe_model(config.model_config),
            draft=draft and (model_name(draft.model), _describe_model(draft)),
            cache_dtype=config.cache_config.cache_dtype,
            layout=self._kv_cache_config.kv_cache_layout, platform=current_platform.device_name,
            attention=sorted(one.get_name() for one in get_current_attn_backends(config)),
            layers={name: (layer.dtype, layer.shape[1:]) for name, layer in layers.items()},
            tensor_rank=(part, parallel.tensor_parallel_size),
            pipeline_rank=(get_pp_group().rank_in_group, parallel.pipeline_parallel_size),
            context_rank=context_is_split and (context_rank, parallel.prefill_context_parallel_size,
                                               parallel.decode_context_parallel_size,
                                               parallel.cp_kv_cache_interleave_size))

    def adopt(self, kv_caches: dict[str, Any]) -> None:
        # An attention kernel may see each block as several smaller ones.
        layers = {name: kv_caches[name].unflatten(0, (self._kv_cache_config.num_blocks, -1))
                  for name in self._kv_cache_config.kv_cache_groups[0].layer_names}
        self._pages = Pages(layers.values())
        if self._pages.pieces_per_page > MAX_PIECES:
            raise ValueError(f"a block has {self._pages.pieces_per_page} pieces in this layout, "
                             f"and kvd takes {MAX_PIECES}; use KvdTier, or another layout in "
                             "VLLM_KV_CACHE_LAYOUT")
        self.shard = Shard(self._name_shard(layers))
        for layer in layers.values():
            self._cache.add_tensor(layer)
            self._device = layer.device if layer.is_cuda else None
        self._cache.connect()

    def _work_so_far(self) -> Any:
        """An event after the GPU's queued work, which may still write the blocks of a transfer."""
        if self._device is None:
            return None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _prepare(self, transfer: Transfer, event: Any) -> tuple[list[str], list[Pieces]]:
        pages = self._pages
        assert pages is not None
        if event is not None:
            event.synchronize()
        return ([self.shard.namespace + block_hash.hex() for block_hash in transfer.hashes],
                [pages[block_id] for block_id in transfer.block_ids])

    def _load(self, transfer: Transfer, event: Any) -> Loaded:
        return self._cache.load(*self._prepare(transfer, event))

    def _store(self, transfer: Transfer, event: Any) -> None:
        self._cache.store(*self._prepare(transfer, event))

    def start_loads(self, step: Step) -> None:
        event = self._work_so_far() if step.loads else None
        for load in step.loads:
            missed = Loaded([False] * len(load.hashes), [])
            self._loads.append((load, self._loader.submit(missed, self._load, load, event)))

    def start_stores(self, step: Step) -> None:
        if not self._writes:
            self._released += [store.number for store in step.stores]
            return
        event = self._work_so_far() if step.stores else None
        for store in step.stores:
            self._stores.append((store.number,
                                 self._storer.submit(None, self._store, store, event)))

    def _watch(self, number: int, lent: list[Pieces]) -> None:
        self._lent.append((number, self._loader.submit(False, self._cache.is_back, lent), lent))

    def ended_loads(self) -> Any:
        results = KVConnectorTransferResults()
        while self._loads and self._loads[0][1].done():
            load, future = self._loads.pop(0)
            found, lent = future.result()
            results.finished_recving.add(load.request_id)
            if lent:
                # The request starts over in other blocks, and these stay held.
                results.failed_recving.add(load.request_id)
                self._watch(load.number, lent)
            else:
                self._missed_blocks.update(block_id for block_id, ok in zip(load.block_ids, found)
                                           if not ok)
                self._released.append(load.number)
        return results

    def take_missed_blocks(self) -> set[int]:
        missed, self._missed_blocks = self._missed_blocks, set()
        return missed

    def released(self) -> Optional[Released]:
        while self._stores and self._stores[0][1].done():
            self._released.append(self._stores.pop(0)[0])
        if self._lent and self._lent[0][1].done():
            number, is_back, lent = self._lent.pop(0)
            if is_back.result():
                self._released.append(number)
            else:
                self._watch(number, lent)
        numbers, self._released = self._released, []
        return Released(numbers) if numbers else None

    def close(self) -> None:
        for thread in (self._loader, self._storer):
            thread.close(_CLOSE_TIMEOUTS * self._cache.settings.timeout)
        self._cache.close()
        self._pages = None
