"""What caches need from Python: jobs, pieces by address, pools of pages, and shared buffers."""

import gc
import itertools
import os
import select
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import harness
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

LARGE = 600_000


@pytest.fixture(params=["shm", "tcp"])
def client(kvd, request):
    with pykvd.Client(kvd.socket if request.param == "shm" else kvd.tcp, timeout=60) as client:
        yield client


def numbered(*shape, dtype=np.uint32):
    return np.arange(np.prod(shape), dtype=dtype).reshape(shape)


def test_each_job_comes_back_once_with_a_result_for_each_key(client):
    value, buffer = os.urandom(LARGE), bytearray(LARGE)
    client.put("old", value)
    stores = client.submit(pykvd.Batch().put("old", b"", if_absent=True)
                           .put("new", b"", if_absent=True), context="stores")
    loads = client.submit(pykvd.Batch().get_into("old", buffer).get("none").lookup("new", lease=1))
    empty = client.submit(pykvd.Batch())
    with pytest.raises(RuntimeError, match="not done"):
        loads.results()
    assert client.exists("old"), "a blocking call may come between"

    ended = []
    while jobs := client.poll(None):
        ended += jobs
    assert len(ended) == 3 and set(ended) == {stores, loads, empty}
    assert all(job.done for job in ended) and stores.context == "stores"
    assert loads.results() == [LARGE, None, True] and buffer == value and empty.results() == []
    refusal, version = stores.results(return_exceptions=True)
    assert isinstance(refusal, pykvd.Exists) and version == client.stat("new").version
    with pytest.raises(pykvd.Exists):
        stores.results()


def test_a_silent_daemon_holds_up_neither_submit_nor_poll(client, kvd):
    client.put("key", b"value")
    kvd.signal(signal.SIGSTOP)
    os.waitpid(kvd.pid, os.WUNTRACED)
    job = client.submit(pykvd.Batch().get("key"))
    assert client.poll() == client.poll(0.06) == [] and not job.done
    kvd.signal(signal.SIGCONT)
    while not client.poll():
        assert select.select([client], [], [], 60)[0]
    assert job.results() == [b"value"]


def test_an_idle_poll_quietens_the_descriptor(client, kvd):
    client.submit(pykvd.Batch().get("key"))
    assert client.poll(None)
    kvd.kill()
    harness.wait_until(lambda: client.poll() == [] and not select.select([client], [], [], 0)[0])


@pytest.mark.parametrize("call", ["submit", "poll"])
def test_an_interrupt_loses_no_job(client, call):
    """A signal's handler may raise before or after any call of C. This tries each place in turn."""
    def interrupt(frame, event, argument):
        if event in ("c_call", "c_return") and frame.f_code.co_filename.endswith("_jobs.py"):
            if argument.__name__ != "__exit__" and next(calls) == place:
                raise KeyboardInterrupt

    batch = pykvd.Batch().get("a").get("b")
    for place in range(100):
        calls, jobs = itertools.count(), [client.submit(batch), client.submit(batch)]
        client.get_many(["a", "b"])
        sys.setprofile(interrupt)
        try:
            client.poll() if call == "poll" else client.submit(batch)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        client.get_many(["a", "b"])
        ended = client.poll(5)
        assert [ended.count(job) for job in jobs] == [1, 1]
        assert not client._jobs._running, "close() would wait for ever"
    assert 0 < place < 99


def test_closing_waits_for_jobs(client):
    job = client.submit(pykvd.Batch().put("key", bytes(LARGE)).stat("key"))
    client.close()
    assert job.results()[1].size == LARGE


def test_a_job_fails_key_by_key_when_the_daemon_dies(client, kvd):
    kvd.kill()
    client.submit(pykvd.Batch().get("a").lookup("b"))
    job, = client.poll(None)
    assert [type(one) for one in job.results(return_exceptions=True)] == [pykvd.Unavailable] * 2


def test_pieces_by_address(client):
    source, target = np.frombuffer(os.urandom(LARGE), np.uint8), np.zeros(LARGE, np.uint8)
    start = source.ctypes.data
    value = pykvd.Pieces([start + 1000, start], [LARGE - 1000, 1000], owner=source)
    client.put("key", value)
    assert value.size == LARGE and client.get("key") == np.roll(source, -1000).tobytes()
    client.put("joined", [b"head", value])
    assert client.get("joined") == b"head" + client.get("key")

    whole = pykvd.Pieces([target.ctypes.data], [LARGE])
    client.register(whole)
    back = pykvd.Pieces(np.array([1000, 0]) + target.ctypes.data, [LARGE - 1000, 1000])
    assert client.get_into("key", back) == LARGE and (target == source).all()
    assert client.wait_for(back, 0)
    client.unregister(whole)

    with pytest.raises(ValueError, match="2 addresses, but 1 sizes"):
        pykvd.Pieces([start, start], [1])
    with pytest.raises(OverflowError):
        pykvd.Pieces([start], [-1])
    with pytest.raises(pykvd.TooLarge):
        client.put("key", pykvd.Pieces([start] * 513, [1] * 513))


@pytest.mark.parametrize("layers, axis, pieces", [
    (lambda: list(numbered(3, 5, 4096)), 0, 3),
    (lambda: list(numbered(3, 2, 5, 4096)), 1, 6),
    (lambda: list(numbered(5, 3, 4096).transpose(1, 0, 2)), 0, 1),
    (lambda: [numbered(4, 2, 5, 700).transpose(2, 0, 1, 3)[..., :600]], 0, 8),
    (lambda: [memoryview(numbered(5, 64)), numbered(5, 9, dtype=np.uint16)], 0, 2),
], ids=["layers-first", "halves-first", "pages-first", "padded", "mixed"])
def test_a_page_is_its_slice_of_every_array(client, layers, axis, pieces):
    def page(number):
        return b"".join(np.take(layer, number, axis).tobytes() for layer in arrays)

    arrays = layers()
    pages, before = pykvd.Pages(arrays, axis=axis), [page(number) for number in range(5)]
    assert (len(pages), pages.page_size, pages.pieces_per_page) == (5, len(before[0]), pieces)
    client.put("key", pages[3])
    assert client.get("key") == before[3]
    assert client.get_many_into([("key", pages[np.int64(1)])]) == [pages.page_size]
    assert [page(number) for number in range(5)] == [before[0], before[3], *before[2:]]


def test_pages_keep_their_arrays_and_refuse_what_is_not_theirs():
    array = numbered(4, 8)
    alive, page = weakref.ref(array), pykvd.Pages([array])[3]
    for number in (-1, 4):
        with pytest.raises(IndexError):
            pykvd.Pages([array])[number]
    for wrong in ([], [array, array[:2]], [array[::-1]], [bytes(8)], [array.astype(object)]):
        with pytest.raises(ValueError):
            pykvd.Pages(wrong)
    with pytest.raises(TypeError, match="list of arrays"):
        pykvd.Pages(array)
    del array, wrong
    gc.collect()
    assert alive() is not None
    del page
    assert alive() is None


def test_the_clients_of_several_threads_share_a_buffer_that_outlives_its_maker(kvd):
    def move(number):
        with pykvd.Client(kvd.socket, timeout=60) as client:
            client.register(pool)
            pool[number] = number + 1
            client.put(str(number), pages[number])
            client.get_into(str(number), pages[number + 4])
            return client.client_stats()

    with pykvd.Client(kvd.socket) as maker:
        pool = np.frombuffer(maker.allocate(8 * LARGE), np.uint8).reshape(8, LARGE)
    pages = pykvd.Pages([pool])
    with ThreadPoolExecutor(4) as threads:
        for counters in threads.map(move, range(4)):
            assert (counters["bytes_direct"], counters["bytes_staged"]) == (2 * LARGE, 0)
    assert (pool.T == [1, 2, 3, 4] * 2).all()


@pytest.mark.parametrize("piece", [100, 4099, 1 << 15])
def test_a_large_value_of_short_pieces_moves_whole_in_kvds_own_buffer(kvd, piece):
    with pykvd.Client(kvd.socket) as client:
        pool = np.frombuffer(client.allocate(300 * 3 * piece), np.uint8).reshape(300, 3, piece)
        pool.flat = np.frombuffer(os.urandom(pool.size), np.uint8)
        client.put("key", pykvd.Pages([pool], axis=1)[2])
        assert client.get("key") == pool[:, 2].tobytes()
        expected = pool[:, [0, 2, 2]]
        client.get_into("key", pykvd.Pages([pool], axis=1)[1])
        assert (pool == expected).all()
