"""What the engines' back ends share, against a real kvd. tests/engines has the engines."""

import contextlib
import importlib
import os
import signal
import time

import numpy as np
import pytest

import harness
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

Background = importlib.import_module("kvd.engines._background").Background
Cache = importlib.import_module("kvd.engines._cache").Cache
Lookups = importlib.import_module("kvd.engines._lookups").Lookups
Settings = importlib.import_module("kvd.engines._settings").Settings

BLOCK = 1 << 19
KEYS = ["a", "b", "c"]


class Engine:
    """A pool of eight random blocks, and a cache that has registered it."""

    def __init__(self, address, **settings):
        self.pool = np.frombuffer(bytearray(os.urandom(8 * BLOCK)), np.uint8).reshape(8, BLOCK)
        self.cache = Cache(Settings(address, **{"timeout": 60, **settings}))
        self.cache.add_pool(self.pool.ctypes.data, self.pool.nbytes, self.pool)
        self.cache.connect()
        self.close = self.cache.close

    def blocks(self, *numbers):
        return [pykvd.Pages([self.pool])[number] for number in numbers]


@pytest.fixture
def make_engine():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(
            contextlib.closing(Engine(*args, **settings)))


def answer(lookups, keys):
    lookup = lookups.ask(keys)
    harness.wait_until(lambda: lookups.poll() or lookup.found is not None, "the answer")
    return lookup.found


def freeze(kvd):
    kvd.signal(signal.SIGSTOP)
    os.waitpid(kvd.pid, os.WUNTRACED)


def test_one_engine_loads_what_another_stored_only_once(make_kvd, make_engine, caplog):
    kvd = make_kvd({"listen": harness.free_endpoint(), "when_full": "evict"})
    writer, reader = make_engine(kvd.tcp, ttl=3600), make_engine(kvd.socket)
    assert writer.cache.store(KEYS[:2], writer.blocks(0, 1)) == [BLOCK, BLOCK]
    assert writer.cache.store([*KEYS, "c"], writer.blocks(5, 6, 2, 2)) == [0, 0, BLOCK, 0]
    assert reader.cache.lookup(["a", "none", "c"]) == [True, False, True]
    assert reader.cache.load([*KEYS, "none"], reader.blocks(7, 6, 5, 4)) == ([True] * 3 + [False],
                                                                             [])
    assert (reader.pool[:4:-1] == writer.pool[:3]).all()
    stats = kvd.stats()
    assert (stats["puts"], stats["lookup_leases"]) == (3, 2) and not caplog.records
    with pykvd.Client(kvd.socket) as client:
        assert client.stat("a").expires_at > time.time()


def test_a_value_of_another_size_is_a_miss(kvd, make_engine):
    engine = make_engine(kvd.socket)
    for key, size in zip(KEYS, (BLOCK - 1, BLOCK + 1, BLOCK)):
        kvd.ctl("put", key, input=bytes(size))
    assert engine.cache.load_safely(KEYS, engine.blocks(0, 1, 2)) == [False, False, True]


def test_a_full_store_and_a_wrong_block_cost_only_their_own_keys(make_kvd, make_engine, caplog):
    engine = make_engine(make_kvd({"memory": "16M", "workers": 1}).socket)
    scattered = pykvd.Pieces([engine.pool.ctypes.data] * 513, [1] * 513)
    written = engine.cache.store(list(map(str, range(50))), [scattered, *engine.blocks(*[0] * 49)])
    assert written[0] is None and set(written[1:]) == {BLOCK, None}
    assert engine.cache.lookup([None]) == [False]
    assert len(caplog.records) == 2, "stores and lookups each complain once"


def test_an_engine_starts_without_kvd_and_outlives_it(make_kvd, make_engine, caplog):
    def all_are_misses():
        return (engine.cache.store(KEYS, blocks), engine.cache.lookup(KEYS),
                engine.cache.load_safely(KEYS, blocks), answer(lookups, KEYS)) == (
                    [None] * 3, [False] * 3, [False] * 3, [False] * 3)

    kvd = make_kvd(start=False)
    engine, lookups = make_engine(kvd.socket), Lookups(Settings(kvd.socket))
    blocks = engine.blocks(0, 1, 2)
    assert all_are_misses() and kvd.socket in caplog.text
    for _ in range(2):
        kvd.start()
        harness.wait_until(lambda: None not in engine.cache.store(KEYS, blocks)
                           and all(engine.cache.lookup(KEYS) + answer(lookups, KEYS)
                                   + engine.cache.load_safely(KEYS, blocks)))
        kvd.kill()
        assert all_are_misses()
    lookups.close()


def test_a_frozen_kvd_holds_up_no_scheduler_and_is_then_left_alone(kvd):
    lookups = Lookups(Settings(kvd.socket, timeout=0.5))
    kvd.ctl("put", "a", "")
    harness.wait_until(lambda: answer(lookups, ["a"]) == [True])
    freeze(kvd)
    lookup = lookups.ask(["a"])
    assert lookup.found is None
    harness.wait_until(lambda: lookups.poll() or lookup.found == [False])
    assert lookups.ask(["a"]).found == [False], "the next one is not even sent"
    kvd.signal(signal.SIGCONT)
    harness.wait_until(lambda: answer(lookups, ["a"]) == [True])
    lookups.close()


def test_blocks_that_a_frozen_kvd_was_filling_are_lent_until_it_dies(kvd):
    with pykvd.Client(kvd.socket) as client:
        pool = client.allocate(16 << 20)
        client.put("a", pool)
    blocks = [pykvd.Pieces([pool.address], [pool.size])] * 400
    # kvd may be frozen between two copies, and then nothing is lent.
    for _ in range(20):
        cache, thread = Cache(Settings(kvd.socket, timeout=0.5)), Background("load")
        hits = kvd.stats()["hits"]
        cache.add_pool(pool.address, pool.size, pool)
        load = thread.submit(None, cache.load, ["a"] * len(blocks), blocks)
        harness.wait_until(lambda: load.done() or kvd.stats()["hits"] > hits)
        freeze(kvd)
        thread.close()
        found, lent = load.result()
        if lent:
            break
        kvd.signal(signal.SIGCONT)
        cache.close()
    assert 0 < len(lent) <= found.count(False) and not cache.is_back(lent)
    kvd.kill()
    harness.wait_until(lambda: cache.is_back(lent))
    cache.close()


def test_a_namespace_changes_with_every_fact_and_not_with_the_host():
    def name(model="org/model", prefix="", **facts):
        return Settings(prefix=prefix).namespace("engine", model, **{"a": 1, "b": (2, 3), **facts})

    assert name().startswith("engine:model:") and name(prefix="x:") == "x:" + name()
    assert name() == Settings().namespace("engine", "org/model", b=[2, 3], a=1)
    assert len({name(), name("other/model"), name(a=2), name(b=(3, 2)), name(c=None)}) == 5
    cached = "{}/hub/models--org--model/snapshots/{}".format
    assert name(cached("/a", "0f")) == name(cached("/b", "0f")) != name(cached("/a", "1f"))


@pytest.mark.parametrize("wrong", [{"timeout": 0}, {"timeout": None}, {"lease": "5s"}, {"ttl": -1},
                                   {"prefix": "x" * 201}, {"address": 7611}], ids=str)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ValueError, match=f"kvd's {next(iter(wrong))} is"):
        Settings.of(wrong)


def test_an_unknown_setting_is_named_unless_it_may_be_the_engines(caplog):
    assert Settings.of({"theirs": 1, "lease": None}, among_others=True).lease is None
    assert not caplog.records
    Settings.of({"adress": "a"})
    assert "kvd ignores adress" in caplog.text


def test_a_background_thread_outlives_a_call_that_raises(caplog):
    thread = Background("test")
    futures = [thread.submit("miss", int, text) for text in ("wrong", "7")]
    thread.close()
    assert [future.result(0) for future in futures] == ["miss", 7] and "wrong" in caplog.text
