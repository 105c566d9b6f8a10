"""A managed cluster where something runs out: a backup's memory, or a node's sessions."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
import raw_shm_client as raw
from python_package import pykvd
from raw_client import FEATURE_MANAGED

pytestmark = pytest.mark.unsanitized


@pytest.mark.parametrize("size", [1000, 200_000])
def test_a_write_that_a_backup_has_no_room_for_is_refused_and_costs_no_copy(make_managed, size):
    cluster = make_managed()
    cluster.add("a", {"memory": "128M"})
    cluster.add("b", {"memory": "32M"})
    cluster.start("ab")
    epoch = cluster.stats_of("a")["cluster_epoch"]

    stored, refusals = [], 0
    with cluster.client() as client:
        for first in range(0, (64 << 20) // size, 32):
            keys = [f"key{number}" for number in range(first, first + 32)]
            for key, result in zip(keys, client.put_many(dict.fromkeys(keys, bytes(size)),
                                                         return_exceptions=True)):
                if isinstance(result, Exception):
                    assert isinstance(result, pykvd.Full), result
                    refusals += 1
                else:
                    stored.append(key)
            if refusals > 100:
                break
        assert refusals > 100 and len(stored) * size > 24 << 20
        assert cluster.stats_of("a")["cluster_epoch"] == epoch

        cluster["a"].kill()
        assert all(client.exists_many(stored)) and cluster.stats_of("b")["keys"] == len(stored)


def test_an_upload_that_fills_a_backup_for_a_moment_costs_no_copy(make_managed):
    cluster = make_managed(settings={"cluster.lease": "3s"})
    cluster.add("a", {"memory": "128M"})
    cluster.add("b", {"memory": "32M"})
    cluster.start("ab")
    epoch = cluster.stats_of("a")["cluster_epoch"]

    def is_stored(key):
        with contextlib.suppress(pykvd.Full):
            client.put(key, bytes(2 << 20))
            return client.delete(key)

    def is_refused_by_the_backup(key):
        """Until the next heartbeat, "a" believes that "b" has the room."""
        harness.wait_until(lambda: is_stored(key))
        with raw.RawShmClient(cluster["b"], FEATURE_MANAGED) as hog:
            assert any(hog.status_of(raw.reserve(mib << 20)) == raw.OK for mib in range(32, 0, -1))
            before = cluster.stats_of("b")["rejected_full"]
            put = pool.submit(is_stored, key)
            harness.wait_until(lambda: put.done() or
                               cluster.stats_of("b")["rejected_full"] > before)
        return put.result()

    with cluster.client() as client, ThreadPoolExecutor(1) as pool:
        key = next(key for key in map(str, range(100)) if client.node_of(key) == "a")
        harness.wait_until(lambda: is_refused_by_the_backup(key))
    assert cluster.stats_of("a")["cluster_epoch"] == epoch


def test_clients_that_use_up_the_sessions_keep_no_member_out(make_managed):
    cluster = make_managed(settings={"sessions.max": 4}).start("a")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(cluster.client())]
        with pytest.raises(pykvd.Error, match="sessions.max"):
            for _ in range(4):
                clients.append(stack.enter_context(cluster.client()))
        clients[0].put("key", b"value")

        joiner = cluster.add("b").start()
        harness.wait_until(lambda: cluster.stats_of("b")["slots_primary"] > 0, "a hand-over")
        assert "does not answer" not in joiner.log()
