"""SGLang's own loader, cache controller, threads and host pools, with kvd behind them.

The tests play the scheduler, and fill the host pools in place of a GPU's copies.
"""

import contextlib
import json
import threading
from array import array

import pytest
import sglang_without_gpu  # noqa: F401
import torch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import (build_kv_host_pool,
                                                                     build_pool_entry)
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_context, get_parallel

import harness

PAGE, LAYERS, DEVICE_TOKENS = 16, 4, 1024
TOKENS = RadixKey(array("q", range(1000, 1000 + 20 * PAGE)))


@pytest.fixture(scope="module", autouse=True)
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0,
                                         world_size=1)
    yield
    torch.distributed.destroy_process_group()


def device_pool(mla, dtype):
    shared = dict(size=DEVICE_TOKENS, page_size=PAGE, dtype=dtype, layer_num=LAYERS, device="cpu",
                  enable_memory_saver=False)
    if mla:
        return MLATokenToKVPool(kv_lora_rank=512, qk_rope_head_dim=64, **shared)
    return MHATokenToKVPool(head_num=4, head_dim=128, enable_alt_stream=False, **shared)


class Rank:
    """One rank's host pools and cache controller."""

    def __init__(self, address, *, layout="page_first", mla=False, dtype=torch.bfloat16,
                 model="org/model", rank=0, window=False, **settings):
        text = json.dumps({"backend_name": "kvd", "module_path": "kvd.engines.sglang",
                           "class_name": "KvdStorage", "address": address, **settings})
        names = [PoolName.KV, PoolName.SWA] if window else [PoolName.KV]
        with get_context().override_server_args(hicache_mem_layout=layout, hicache_ratio=2.0,
                                                hicache_io_backend="direct"), \
                get_parallel().override(tp_size=2, attn_tp_size=2, moe_tp_size=2, tp_rank=rank,
                                        attn_tp_rank=rank, moe_tp_rank=rank, pp_rank=0,
                                        attn_dcp_rank=0):
            devices = [device_pool(mla, dtype) for _ in names]
            self.pools = [build_kv_host_pool(kv_pool=one, page_size=PAGE) for one in devices]
            for pool in self.pools:
                pool.pin_memory = False
            group = HostPoolGroup([build_pool_entry(
                name=name, host_pool=host, device_pool=device, is_anchor=name == PoolName.KV,
                layer_mapping={layer: layer for layer in range(LAYERS)},
                transfer_layer_id_max=LAYERS)
                for name, host, device in zip(names, self.pools, devices)])
            self.controller = HybridCacheController(
                PagedTokenToKVPoolAllocator(DEVICE_TOKENS, PAGE, dtype, "cpu", devices[0], False),
                group, PAGE, torch.distributed.group.WORLD, threading.Event(), io_backend="direct",
                storage_backend="dynamic", model_name=model, storage_backend_extra_config=(
                    HybridCacheController.parse_storage_backend_extra_config(text)[0]))

    def close(self):
        assert self.controller.dead_storage_workers() == []
        self.controller.detach_storage_backend()

    def pages(self, indices, pool=0):
        return [self.pools[pool].get_data_page(first).view(torch.uint8).numpy().tobytes()
                for first in indices[::PAGE].tolist()]

    def compute(self, pages, pool=0):
        """Gives random pages in the host pool, which do not start at its start."""
        self.pools[pool].alloc(3 * PAGE)
        self.pools[pool].kv_buffer.view(torch.uint8).random_()
        return self.pools[pool].alloc(pages * PAGE)

    def store(self, indices, extra_pools=None):
        """Returns the number of pages that were stored."""
        tokens = TOKENS[:len(indices)]
        self.controller.write_storage(indices, tokens, get_storage_hash_str(tokens, page_size=PAGE),
                                      extra_pools=extra_pools)
        return self.controller.ack_backup_queue.get(timeout=60).completed_tokens // PAGE

    def look_up(self, extra_pools=None):
        self.controller.prefetch(CacheRequestHandle("request", 0), TOKENS, extra_pools=extra_pools)
        return self.controller.prefetch_hit_queue.get(timeout=60)

    def load(self, operation):
        """Returns the pages that were loaded."""
        operation.host_indices = self.pools[0].alloc(operation.storage_hit_count)
        self.controller.prefetch_buffer.put(operation)
        tokens = 0
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=60)).completed_req:
            tokens = ack.completed_tokens or tokens
        return self.pages(operation.host_indices[:tokens])


@pytest.fixture
def make_rank():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(Rank(*args, **options)))


@pytest.mark.parametrize("options", [
    {"layout": "page_first"}, {"layout": "layer_first"}, {"layout": "page_first_direct"},
    {"mla": True}, {"interface_v1": 0}], ids=str)
def test_one_server_fetches_what_another_stored(cache, make_rank, options):
    writer, reader = make_rank(cache.socket, **options), make_rank(cache.tcp, **options)
    assert reader.look_up().storage_hit_count == 0
    indices = writer.compute(12)
    assert writer.store(indices) == 12
    assert reader.load(reader.look_up()) == writer.pages(indices)

    puts = cache.stats()["puts"]
    assert writer.store(indices) == 12
    assert cache.stats()["puts"] == puts == 12


def test_keys_name_the_model_the_type_the_layout_and_the_rank(cache, make_rank):
    writer = make_rank(cache.socket)
    writer.store(writer.compute(2))
    assert make_rank(cache.socket).look_up().storage_hit_count == 2 * PAGE
    for other in ({"model": "other/model"}, {"dtype": torch.float16}, {"layout": "layer_first"},
                  {"rank": 1}, {"prefix": "tenant:"}):
        assert make_rank(cache.socket, **other).look_up().storage_hit_count == 0, other


def test_the_ranks_of_an_mla_model_share_one_copy(cache, make_rank):
    writer, reader = (make_rank(cache.socket, mla=True, rank=rank) for rank in (0, 1))
    indices = writer.compute(3)
    writer.store(indices)
    assert reader.load(reader.look_up()) == writer.pages(indices)


def test_a_hit_ends_where_the_sliding_window_was_stored(cache, make_rank):
    def window(keys, indices):
        return [PoolTransfer(PoolName.SWA, indices, keys=keys,
                             hit_policy=PoolHitPolicy.TRAILING_PAGES)]

    writer, reader = (make_rank(cache.socket, window=True) for _ in range(2))
    indices, last_two = writer.compute(10), writer.compute(2, pool=1)
    writer.store(indices[:6 * PAGE],
                 window(get_storage_hash_str(TOKENS, page_size=PAGE)[4:6], last_two))
    writer.store(indices)

    target = reader.pools[1].alloc(2 * PAGE)
    assert reader.load(reader.look_up(window(["", ""], target))) == writer.pages(indices)[:6]
    assert reader.pages(target, pool=1) == writer.pages(last_two, pool=1)


def test_clearing_spares_other_keys(cache, make_rank):
    rank = make_rank(cache.socket)
    rank.store(rank.compute(2))
    cache.ctl("put", "other", "value")
    rank.controller.clear_storage_backend()
    assert cache.ctl("keys").stdout == b"other\n"


def test_without_kvd_all_is_a_miss_and_every_thread_lives_on(cache, make_rank):
    rank = make_rank(cache.socket)
    indices = rank.compute(4)
    rank.store(indices)
    found = rank.look_up()
    cache.kill()
    assert found.storage_hit_count == 4 * PAGE and rank.load(found) == []
    assert rank.look_up().storage_hit_count == 0 and rank.store(indices) == 0

    cache.start()
    harness.wait_until(lambda: rank.store(indices) == 4 and rank.look_up().storage_hit_count)
    harness.wait_until(lambda: rank.load(rank.look_up()) == rank.pages(indices))
