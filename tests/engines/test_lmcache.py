"""LMCache's own loader, storage manager, controllers and host pool, with kvd behind them.

The tests play the engine, and fill the pool's chunks in place of a GPU's copies.
"""

import contextlib
import json

import pytest
import torch
from lmcache.v1.distributed.api import (GroupedObjectKeys, MemoryLayoutDesc, ObjectKey,
                                        PrefetchTaskSpec)
from lmcache.v1.distributed.config import parse_args
from lmcache.v1.distributed.storage_manager import StorageManager, l1_owners_of
from lmcache.v1.multiprocess.token_hasher import TokenHasher

import harness

CHUNK_TOKENS = 256
SHAPE = (2, 4, CHUNK_TOKENS, 256)
HASHES = TokenHasher(CHUNK_TOKENS).compute_chunk_hashes(list(range(8 * CHUNK_TOKENS)))


def keys(count=8, model_name="org/model", kv_rank=0, **fields):
    return [ObjectKey(one, model_name, kv_rank, **fields) for one in HASHES[:count]]


def layout(shape=SHAPE, dtype=torch.bfloat16):
    return MemoryLayoutDesc([torch.Size(shape)], [dtype])


def contents(chunks):
    return [bytes(chunk.byte_array) for chunk in chunks]


class Server:
    def __init__(self, address):
        adapter = {"type": "plugin", "module_path": "kvd.engines.lmcache",
                   "class_name": "KvdAdapter", "adapter_params": {"address": address}}
        self.manager = StorageManager(parse_args([
            "--l1-size-gb", "0.125", "--no-l1-use-lazy", "--eviction-policy", "LRU",
            "--l2-adapter", json.dumps(adapter)]))

    def close(self):
        healthy = self.manager.report_status()["is_healthy"]
        self.manager.close()
        assert healthy

    def store(self, names):
        """Returns the chunks' random bytes, once the store has ended and the pool is empty."""
        chunks = self.manager.reserve_write(names, layout())
        for chunk in chunks.values():
            chunk.tensor.view(torch.uint8).random_()
        written = contents(chunks.values())
        (_, adapter), = self.manager.l2_adapters()
        ended, pop = [], adapter.pop_completed_store_tasks

        def noting():
            ended.append(results := pop())
            return results

        adapter.pop_completed_store_tasks = noting
        self.manager.finish_write(names, l1_owners_of(chunks))
        harness.wait_until(lambda: any(ended), "the store")
        del adapter.pop_completed_store_tasks
        harness.wait_until(lambda: self.manager.delete_l1_keys(names)[1] == 0, "the chunks' locks")
        return written

    def fetch(self, names, described=None):
        """Returns the bytes of the leading chunks that came from kvd."""
        handle = self.manager.submit_prefetch_task(
            PrefetchTaskSpec([GroupedObjectKeys(names, 0, described or layout())]))
        assert self.manager.wait_prefetch_status(handle, 60)
        result = self.manager.query_prefetch_status(handle)
        assert result.l1_hit_count == 0
        hits = names[:result.l2_hit_count]
        with self.manager.read_prefetched_results(hits, result.l1_owners) as chunks:
            fetched = contents(chunks)
        self.manager.finish_read_prefetched(hits, l1_owners=result.l1_owners)
        return fetched


@pytest.fixture
def server(cache):
    with contextlib.closing(Server(cache.socket)) as server:
        yield server


@pytest.mark.parametrize("link", ["socket", "tcp"])
def test_one_server_fetches_what_another_stored(cache, link):
    with contextlib.closing(Server(getattr(cache, link))) as writer:
        assert writer.fetch(keys()) == []
        written = writer.store(keys(5))
    with contextlib.closing(Server(getattr(cache, link))) as reader:
        assert reader.fetch(keys()) == written and len(set(written)) == 5


def test_what_is_stored_is_not_sent_again(cache, server):
    first = server.store(keys(3))
    second = server.store(keys(5))
    assert cache.stats()["puts"] == 5
    assert server.fetch(keys()) == first + second[3:]


def test_keys_name_the_model_the_type_the_layout_the_rank_and_the_user(server):
    server.store(keys(2))
    for other in ({"model_name": "other/model"}, {"kv_rank": 1}, {"cache_salt": "user"}):
        assert server.fetch(keys(**other)) == [], other
    assert server.fetch(keys(), layout(dtype=torch.float16)) == []
    assert server.fetch(keys(), layout(shape=(4, 2, *SHAPE[2:]))) == []
    assert len(server.fetch(keys())) == 2


def test_a_hit_in_the_servers_own_pool_is_a_use_in_kvd(cache, server):
    server.store(keys(4))
    before = cache.stats()["lookups"]
    server.manager.touch_cached_keys(keys(4))
    harness.wait_until(lambda: cache.stats()["lookups"] == before + 4)


def test_without_kvd_all_is_a_miss_and_every_thread_lives_on(cache, server):
    server.store(keys(2))
    cache.kill()
    assert server.fetch(keys()) == []
    server.store(keys(4))
    cache.start()
    harness.wait_until(lambda: server.store(keys(3)) and len(server.fetch(keys())) == 3)
