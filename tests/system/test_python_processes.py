"""Python clients in several processes: pickling, and the recipes in the docs as written."""

import asyncio
import copy
import functools
import multiprocessing
import pickle
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

import harness
from clusters import SECRET, secret_file
from installed import code_blocks
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

PROCESSES = 4
ROUNDS = 100


@functools.cache
def recipes(client):
    names = {"kvd": pykvd, "client": client}
    for block in code_blocks(harness.ROOT / "docs/python.md", "python"):
        if "def update(" in block or "def lock(" in block:
            exec(block, names)
    return names


def in_processes(method, work, client):
    """Runs work(client, number) in processes that start it at the same moment."""
    context = multiprocessing.get_context(method)
    with ProcessPoolExecutor(PROCESSES, context) as pool:
        calls = [pool.submit(start_together, work, client, number) for number in range(PROCESSES)]
        return [call.result(2 * harness.TIMEOUT) for call in calls]


def start_together(work, client, number):
    client.incr("ready")
    harness.wait_until(lambda: int(client.get("ready")) == PROCESSES, "the other processes")
    return work(client, number)


def append_with_update(client, number):
    """Returns how often another process came first."""
    def append(value):
        reads.append(value)
        time.sleep(0.0005)
        return (value or b"") + b"%d" % number

    reads = []
    for _ in range(ROUNDS):
        recipes(client)["update"](client, "shared", append)
    return len(reads) - ROUNDS


def append_under_the_lock(client, number):
    for _ in range(ROUNDS):
        with recipes(client)["lock"](client, "lock") as renew:
            value = client.get("shared") or b""
            time.sleep(0.0005)
            renew()
            client.put("shared", value + b"%d" % number)


def appended(client):
    return [client.get("shared").count(b"%d" % number) for number in range(PROCESSES)]


@pytest.fixture
def guarded(make_kvd, tmp_path):
    return make_kvd({"listen": harness.free_endpoint(), "auth.secret_file": secret_file(tmp_path)})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_docs_update_loses_no_change(guarded, method):
    client = pykvd.Client(guarded.tcp, secret=SECRET, timeout=60)
    assert sum(in_processes(method, append_with_update, client)) > 0
    assert appended(client) == [ROUNDS] * PROCESSES


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_docs_lock_admits_one_at_a_time(kvd, method):
    client = pykvd.Client(kvd.socket, timeout=60)
    in_processes(method, append_under_the_lock, client)
    assert appended(client) == [ROUNDS] * PROCESSES and not client.exists("lock")


def test_the_docs_update_keeps_the_expiry_and_the_flags(kvd):
    client = pykvd.Client(kvd.socket)
    client.put("key", b"a", flags=7, expires_at=4e9)
    assert recipes(client)["update"](client, "key", bytes.upper) == client.get("key") == b"A"
    assert client.stat("key")[2:] == (4e9, 7)


def test_a_late_holder_of_the_docs_lock_leaves_the_next_ones_alone(kvd):
    client = pykvd.Client(kvd.socket)
    lock, lost = recipes(client)["lock"], recipes(client)["LockLost"]
    late = lock(client, "lock", ttl=0.01)
    renew = late.__enter__()
    with lock(client, "lock"):
        held = client.stat("lock")
        for call in renew, lambda: late.__exit__(None, None, None):
            with pytest.raises(lost):
                call()
        with pytest.raises(TimeoutError), lock(client, "lock", wait=0):
            pass
        assert client.stat("lock") == held


def test_a_copy_connects_by_itself_at_its_first_call(kvd):
    client = pykvd.Client(kvd.socket)
    client.register(bytearray(8192))
    client.label = "kept"
    pickled = pickle.dumps(client)
    client.close()
    kvd.stop()
    twin = pickle.loads(pickled)
    with pytest.raises(pykvd.Unavailable):
        twin.get("key")
    kvd.start()
    assert twin.incr("n") == 1 and twin.label == "kept"
    with pytest.raises(pykvd.InvalidArgument, match="closed"):
        pickle.loads(pickle.dumps(client)).get("key")


def test_an_asyncio_client_pickles_while_it_is_in_use(kvd):
    async def use(client):
        await client.ping()
        return await client.incr("n"), pickle.dumps(client)

    _, pickled = asyncio.run(use(pykvd.AsyncClient(kvd.socket)))
    assert asyncio.run(use(pickle.loads(pickled)))[0] == 2


def test_a_plain_pickle_never_holds_the_secret(guarded):
    pickled = pickle.dumps(pykvd.Client(guarded.tcp,
                                        secret_file=guarded.settings["auth.secret_file"]))
    assert SECRET not in pickled
    pickle.loads(pickled).ping()

    client = pykvd.Client(guarded.tcp, secret=SECRET)
    with pytest.raises(TypeError, match="give secret_file= instead"):
        pickle.dumps(client)
    assert SECRET.decode() not in repr(vars(client))
    copy.copy(client).ping()
    copy.deepcopy(client).ping()
