"""The scheduler's side of the connector, which decides what is loaded and what is stored."""

import dataclasses
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, Optional

from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

from ._cache import Cache
from ._lookups import Lookup, Lookups
from ._settings import Settings
from ._vllm_messages import Released, Step, Transfer

# Stores wait while this share of the engine's blocks is held for earlier ones.
_MOST_HELD_FOR_STORES = 0.25


@dataclasses.dataclass
class _Request:
    request: Any
    lookup: Optional[Lookup] = None
    may_ask_again: bool = True
    present: Optional[int] = None  # the leading blocks that the lookup found
    local: int = 0  # the leading blocks that the engine had itself
    stored: int = 0  # the leading blocks that need no store
    loading: bool = False


@dataclasses.dataclass
class _Held:
    blocks: list[Any]
    workers: int  # that have yet to release them
    for_store: bool


class Scheduler:
    def __init__(self, settings: Settings, vllm_config: Any, kv_cache_config: Any) -> None:
        self.pool: Any = None  # vLLM's BlockPool
        self.namespaces: list[str] = []  # one for each different part of a block
        self._settings = settings
        self._reads = vllm_config.kv_transfer_config.is_kv_consumer
        self._writes = vllm_config.kv_transfer_config.is_kv_producer
        self._block_size: int = resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)[0]
        parallel = vllm_config.parallel_config
        # With an external launcher, each worker has a scheduler of its own.
        alone = parallel.distributed_executor_backend == "external_launcher"
        if alone and parallel.world_size > 1:
            raise ValueError("KvdConnector needs one scheduler for all ranks; use another "
                             "distributed_executor_backend than external_launcher")
        self._workers = parallel.world_size
        self._most_held = _MOST_HELD_FOR_STORES * kv_cache_config.num_blocks
        self._lookups = Lookups(settings)
        self._requests: dict[str, _Request] = {}
        self._step = Step()
        self._numbers = itertools.count()
        self._held: dict[int, _Held] = {}
        self._held_for_stores = 0

    @property
    def is_storing(self) -> bool:
        return self._held_for_stores > 0

    def _ask(self, state: _Request) -> Lookup:
        """Blocks that the engine has itself are looked up too, so that kvd keeps them."""
        hashes = state.request.block_hashes if self._reads else ()
        state.present = None
        state.lookup = self._lookups.ask([namespace + block_hash.hex() for block_hash in hashes
                                          for namespace in self.namespaces])
        return state.lookup

    def add(self, request: Any) -> None:
        """Asks at once, so that the answer is mostly there when the request is first scheduled."""
        self._requests[request.request_id] = state = _Request(request)
        self._ask(state)

    def forget(self, request: Any) -> None:
        self._requests.pop(request.request_id, None)

    def _count_present(self, state: _Request) -> Optional[int]:
        lookup = state.lookup or self._ask(state)
        lease = self._settings.lease
        # A request that has waited in the queue has lost its leases. Asking only once more keeps
        # it from waiting for ever in an engine whose steps are longer than a lease.
        if state.may_ask_again and lease and time.monotonic() > lookup.began + lease:
            state.may_ask_again = False
            lookup = self._ask(state)
        if lookup.found is None:
            self._lookups.poll()
        if state.present is None and lookup.found is not None:
            leading = (lookup.found + [False]).index(False)
            state.present = leading // max(len(self.namespaces), 1)
        return state.present

    def loadable_tokens(self, request: Any, local_tokens: int) -> Optional[int]:
        """The tokens after the engine's own that kvd has, or None until that is known."""
        state = self._requests[request.request_id]
        if request.skip_reading_external_kv:
            return 0
        present = self._count_present(state)
        if present is None:
            return None
        state.local = local_tokens // self._block_size
        # The last token must be computed, for its logits.
        usable: int = min(present, (request.num_tokens - 1) // self._block_size)
        return max(usable - state.local, 0) * self._block_size

    def _hold(self, request: Any, first: int, blocks: Sequence[Any], for_store: bool) -> Transfer:
        """Blocks that have left a sliding window are null, and are left out."""
        pairs = [(block_hash, block) for block_hash, block
                 in zip(request.block_hashes[first:first + len(blocks)], blocks)
                 if not block.is_null]
        held = [block for _, block in pairs]
        self.pool.touch(held)
        number = next(self._numbers)
        self._held[number] = _Held(held, self._workers, for_store)
        self._held_for_stores += len(held) * for_store
        return Transfer(number, request.request_id, [block_hash for block_hash, _ in pairs],
                        [block.block_id for block in held])

    def admit(self, request: Any, blocks: Sequence[Any], tokens_to_load: int) -> None:
        """vLLM calls once more after a load, and again after each preemption."""
        state = self._requests[request.request_id]
        if request.has_failed_kv_load:
            state.stored = 0
        elif not state.loading:
            state.stored = state.present or 0
        state.loading = tokens_to_load > 0
        state.lookup, state.present, state.may_ask_again = None, None, True
        if tokens_to_load:
            to_load = blocks[state.local:state.local + math.ceil(tokens_to_load / self._block_size)]
            self._step.loads.append(self._hold(request, state.local, to_load, False))

    def _plan_store(self, state: _Request, scheduled_tokens: int, block_state: Any) -> None:
        request = state.request
        computed = min(request.num_computed_tokens + scheduled_tokens, request.num_tokens)
        full = min(computed // self._block_size, len(request.block_hashes))
        if full > state.stored and self._held_for_stores < self._most_held:
            block_ids = block_state.get_block_ids(request.request_id)[0][state.stored:full]
            blocks = [self.pool.blocks[block_id] for block_id in block_ids]
            self._step.stores.append(self._hold(request, state.stored, blocks, True))
            state.stored = full

    def end_step(self, output: Any) -> Step:
        """Returns the step's loads, and stores of the blocks that are full once it has run."""
        self._lookups.poll()
        if self._writes:
            for request_id, tokens in output.num_scheduled_tokens.items():
                self._plan_store(self._requests[request_id], tokens,
                                 output.kv_connector_block_state)
        step, self._step = self._step, Step()
        return step

    def release(self, released: Released) -> None:
        for number in released.numbers:
            held = self._held[number]
            held.workers -= 1
            if not held.workers:
                del self._held[number]
                self._held_for_stores -= len(held.blocks) * held.for_store
                self.pool.free_blocks(reversed(held.blocks))

    def clear(self) -> bool:
        """Deletes this model's blocks, as after a change of its weights. It waits for kvd."""
        if self.is_storing:
            return False
        for state in self._requests.values():
            state.lookup, state.present, state.stored = None, None, 0
        cache = Cache(self._settings)
        cleared = all([cache.clear(namespace) for namespace in self.namespaces])
        cache.close()
        return cleared

    def close(self) -> None:
        self._lookups.close()
