"""kvd as vLLM's KV cache. docs/llm-caching.md has the settings.

KvdConnector moves blocks between kvd and the engine's own pages. KvdTier lies behind the host pool
of vLLM's OffloadingConnector.
"""

from typing import Any, Optional

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from ._settings import Settings
from ._vllm_scheduler import Scheduler
from ._vllm_tier import KvdTier
from ._vllm_worker import Worker

__all__ = ["KvdConnector", "KvdTier"]


class KvdConnector(KVConnectorBase_V1):
    """vLLM makes one in its scheduler and one in each worker. Each passes on its own side's calls.

    Loads and stores run beside the model's steps, and neither side ever waits for kvd.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if len(kv_cache_config.kv_cache_groups) != 1 or kv_cache_config.has_mamba_layers:
            raise ValueError("KvdConnector needs a model whose layers all have one kind of "
                             "attention cache; for this one, use KvdTier")
        transfer = vllm_config.kv_transfer_config
        # vLLM's default would end a request whose block was evicted after the lookup.
        transfer.kv_load_failure_policy = "recompute"
        settings = Settings.of(transfer.kv_connector_extra_config)
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = Scheduler(settings, vllm_config, kv_cache_config)
        else:
            self._worker = Worker(settings, vllm_config, kv_cache_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """A NIC reaches the pages by registration, and a daemon on this host by CUDA's IPC."""
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    def shutdown(self) -> None:
        if self.role == KVConnectorRole.SCHEDULER:
            self._scheduler.close()
        else:
            self._worker.close()

    # The scheduler's side.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._scheduler.pool = gpu_block_pool

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Any]) -> None:
        self._scheduler.namespaces = sorted({shard.namespace for shard in metadata.values()})

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Any,
                                   num_computed_tokens: int) -> tuple[Optional[int], bool]:
        tokens = self._scheduler.loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks.blocks[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        return self._scheduler.end_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta:
            self._scheduler.release(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.forget(request)
        return False, None

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.is_storing

    def has_pending_push_work(self) -> bool:
        return self._scheduler.is_storing

    def reset_cache(self) -> bool:
        return self._scheduler.clear()

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.adopt(kv_caches)

    def get_handshake_metadata(self) -> Any:
        return self._worker.shard

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any,
                      **kwargs: Any) -> None:
        """A block is stored with all its layers, after the step."""

    def wait_for_save(self) -> None:
        self._worker.start_stores(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.ended_loads()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_missed_blocks()

    def build_connector_worker_meta(self) -> Any:
        return self._worker.released()
