"""Who waits for whom in memcached's protocols, while the disk hangs or a cache is full."""

import contextlib
import random
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
import memcached_binary as binary
from memcached_client import Client, exchange, found, serve, store

LARGE = random.Random(1).randbytes(300000)
STORED = b"STORED\r\n"
QUIET_S = 0.3


class Rig:
    """A kvd with some long-synced keys, whose disk can hang."""

    def __init__(self, make_kvd, directory, stack, sync, settings):
        self.flag = directory / "hung"
        self.stack = stack
        env = {"LD_PRELOAD": harness.BUILD / "tests/hung_disk.so", "HUNG_DISK": self.flag,
               "ASAN_OPTIONS": "verify_asan_link_order=0"}
        self.kvd = serve(lambda all: make_kvd(all, env=env),
                         {"storage.dir": directory / "data", "storage.sync": sync, **settings})
        stack.callback(self.recover)
        # Enough large values to be in every queue of every worker.
        self.old = {b"old": b"1", **{b"old%d" % n: LARGE[:5000 + n] for n in range(64)}}
        assert exchange(self.kvd, *(store(*each) for each in self.old.items())) == STORED * 65

    def hang(self):
        self.flag.touch()

    def recover(self):
        self.flag.unlink(missing_ok=True)

    def hang_until_writes_wait(self):
        """kvd takes no more writes once a worker's oldest unsynced change is a second old."""
        self.hang()
        before = self.kvd.stats()["puts"]
        for number in range(16):
            self.send(store(b"lag%d" % number, b"1"))
        harness.wait_until(lambda: self.kvd.stats()["puts"] == before + 16)
        time.sleep(1.2)
        self.check_old_keys_answer()  # an idle worker sees how late it is only once it wakes

    def connect(self, kind=Client):
        return self.stack.enter_context(kind(self.kvd.port))

    def send(self, commands, kind=Client):
        """Sends commands on a new connection. finish() gets their answers."""
        client = self.connect(kind)
        client.sender = threading.Thread(target=client.send, args=(commands + client.END,))
        client.sender.start()
        if len(commands) < 20000:
            client.sender.join()
        return client

    def check_old_keys_answer(self):
        with Client(self.kvd.port) as text, binary.Client(self.kvd.port) as packets:
            assert text.exchange(b"get %s missing\r\n" % b" ".join(self.old)) == b"".join(
                found(*each) for each in self.old.items()) + b"END\r\n"
            assert text.exchange(b"version\r\n").startswith(b"VERSION 1.6.18")
            assert int(text.stats()["curr_items"]) > 0
            answers = packets.exchange(*(binary.packet(binary.GETQ, key) for key in self.old))
            assert [each.value for each in answers] == list(self.old.values())
            assert int(packets.stats()["curr_items"]) > 0


@pytest.fixture
def make_rig(make_kvd, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda sync, settings={}: Rig(make_kvd, tmp_path, stack, sync, settings)


def have_answers(*clients):
    """The places of the clients that have been sent anything."""
    time.sleep(QUIET_S)
    ready = select.select([each.socket for each in clients], [], [], 0)[0]
    return [place for place, each in enumerate(clients) if each.socket in ready]


def finish(client):
    reply = client.read(client.END_REPLY)
    client.sender.join()
    return binary.answers(reply) if isinstance(client, binary.Client) else reply


# Each has a key of its own, whose value is "5" at first: the command, and its answer.
WRITES = {
    b"set": (store(b"set", b"6"), STORED),
    b"quiet": (b"set quiet 0 0 1 noreply\r\n6\r\n", b""),
    b"large": (store(b"large", LARGE), STORED),
    b"append": (store(b"append", b"6", b"append"), STORED),
    b"grow": (store(b"grow", LARGE, b"append"), STORED),
    b"incr": (b"incr incr 2\r\n", b"7\r\n"),
    b"delete": (b"delete delete\r\n", b"DELETED\r\n"),
    b"touch": (b"touch touch 1000\r\n", b"TOUCHED\r\n"),
    b"gat": (b"gat 1000 gat\r\n", found(b"gat", b"5") + b"END\r\n"),
    b"mg": (b"mg mg h\r\n", b"HD h0\r\n"),
}
PACKETS = {
    b"b-set": (binary.store(b"b-set", b"6"), 1),
    b"b-quiet": (binary.store(b"b-quiet", b"6", binary.SETQ), 0),
    b"b-large": (binary.store(b"b-large", LARGE), 1),
    b"b-incr": (binary.count(b"b-incr", binary.INCRQ, 2), 0),
}
AFTER = {b"set": b"6", b"quiet": b"6", b"large": LARGE, b"append": b"56", b"grow": b"5" + LARGE,
         b"incr": b"7", b"touch": b"5", b"gat": b"5", b"mg": b"5", b"b-set": b"6",
         b"b-quiet": b"6", b"b-large": LARGE, b"b-incr": b"7"}


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("sync, deferred", [("always", False), ("always", True), ("second", True)])
def test_every_kind_of_write_waits_and_no_read_waits_behind_it(make_rig, sync, deferred, workers):
    rig = make_rig(sync, {"workers": workers})
    keys = [*WRITES, *PACKETS]
    exchange(rig.kvd, *(store(key, b"5") for key in keys))
    rig.hang_until_writes_wait() if deferred else rig.hang()
    texts = [rig.send(command) for command, _ in WRITES.values()]
    packets = [rig.send(command, binary.Client) for command, _ in PACKETS.values()]

    assert have_answers(*texts, *packets) == []
    rig.check_old_keys_answer()
    time.sleep(0.6)  # until large writes have left their queues, and started again
    rig.check_old_keys_answer()
    assert have_answers(*texts, *packets) == []

    rig.recover()
    assert [finish(each) for each in texts] == [answer for _, answer in WRITES.values()]
    for client, (_, count) in zip(packets, PACKETS.values()):
        assert [each.result for each in finish(client)] == [binary.OK] * count
    if sync == "always":
        rig.kvd.kill()
        rig.kvd.start()
    assert exchange(rig.kvd, b"get %s\r\n" % b" ".join(keys)) == b"".join(
        found(*each) for each in AFTER.items()) + b"END\r\n"


def test_nothing_waits_for_the_disk_when_only_a_stop_writes_to_it(make_rig):
    rig = make_rig("shutdown")
    rig.hang()
    assert exchange(rig.kvd, store(b"a", b"1") + store(b"b", LARGE)) == STORED * 2
    rig.check_old_keys_answer()


def test_an_answer_that_has_seen_an_unsynced_change_waits(make_rig):
    rig = make_rig("always", {"workers": 3})
    exchange(rig.kvd, store(b"gone", b"1"))
    before = rig.kvd.stats()
    large = LARGE[:10000]  # fits in the room that the journal has set aside before the hang
    rig.hang()
    for command in store(b"new", b"x"), store(b"large", large), b"delete gone\r\n":
        rig.send(command)
    harness.wait_until(lambda: [rig.kvd.stats()[name] - before[name]
                                for name in ("puts", "deletes")] == [2, 1])
    expected = {
        b"get new\r\n": found(b"new", b"x") + b"END\r\n",
        b"get large\r\n": found(b"large", large) + b"END\r\n",
        b"get gone\r\n": b"END\r\n",
        b"mg large s\r\n": b"HD s%d\r\n" % len(large),
        store(b"new", b"y", b"add"): b"NOT_STORED\r\n",
        store(b"gone", b"y", b"append"): b"NOT_STORED\r\n",
        b"cas new 0 0 1 1\r\ny\r\n": b"EXISTS\r\n",
        b"delete gone\r\n": b"NOT_FOUND\r\n",
        b"incr gone 1\r\n": b"NOT_FOUND\r\n",
    }
    # Connections go to the workers in turn, so each command also starts away from its key.
    clients = [rig.send(command) for command in expected for _ in range(3)]
    miss = rig.send(binary.packet(binary.GETQ, b"gone"), binary.Client)

    assert have_answers(*clients, miss) == []
    rig.check_old_keys_answer()
    rig.recover()
    assert [finish(each) for each in clients] == [
        answer for answer in expected.values() for _ in range(3)]
    assert finish(miss) == []


@pytest.mark.parametrize("sync", ["always", "second"])
@pytest.mark.parametrize("key", [b"old", b"old7"])
def test_a_read_does_not_wait_for_a_later_write_of_its_connection(make_rig, sync, key):
    rig = make_rig(sync, {"workers": 1})
    rig.hang() if sync == "always" else rig.hang_until_writes_wait()
    client = rig.send(b"get %s\r\n" % key + store(b"a", b"2") + b"version\r\n")

    assert client.read(b"END\r\n") == found(key, rig.old[key])
    assert have_answers(client) == []
    rig.recover()
    assert finish(client).startswith(STORED + b"VERSION")


@pytest.mark.parametrize("sync", ["always", "second"])
def test_flush_all_and_listings_hold_up_no_read(make_rig, sync):
    rig = make_rig(sync)
    rig.hang_until_writes_wait()
    listing = rig.send(b"lru_crawler metadump all\r\n")
    if sync == "always":
        assert have_answers(listing) == []
        rig.check_old_keys_answer()
        rig.recover()
    assert finish(listing).count(b"key=") == 65 + 16
    if sync == "always":
        rig.hang_until_writes_wait()

    flush = rig.send(b"flush_all\r\n")
    assert have_answers(flush) == []
    rig.check_old_keys_answer()
    rig.recover()
    assert finish(flush) == b"OK\r\n"
    assert rig.kvd.stats()["keys"] == 0


def test_flush_all_is_answered_only_once_it_is_safe(make_rig):
    rig = make_rig("always")
    rig.hang()
    flush = rig.send(b"flush_all\r\n")
    assert have_answers(flush) == []
    rig.recover()
    assert finish(flush) == b"OK\r\n"
    rig.kvd.kill()
    assert rig.kvd.start().stats()["keys"] == 0


def test_the_longest_inline_value_and_its_mark_pass_the_smallest_ring(make_rig):
    rig = make_rig("always", {"workers": 8, "sessions.memory": "8M"})
    values = {b"k%d" % number: LARGE[number:number + 4096] for number in range(8)}
    puts = rig.kvd.stats()["puts"]
    rig.hang()
    for each in values.items():
        rig.send(store(*each))
    harness.wait_until(lambda: rig.kvd.stats()["puts"] == puts + len(values))
    readers = [rig.send(b"get %s\r\n" % b" ".join(values)) for _ in range(8)]

    assert have_answers(*readers) == []
    for client in [rig.connect() for _ in range(8)]:
        assert client.exchange(b"get %s\r\n" % b" ".join(rig.old)).count(b"VALUE old") == 65
    rig.recover()
    for reader in readers:
        assert finish(reader) == b"".join(found(*each) for each in values.items()) + b"END\r\n"


@pytest.mark.parametrize("sync", ["always", "second"])
def test_deferred_commands_run_once_and_in_order(make_rig, sync):
    seed = random.randrange(1 << 32)
    print("seed", seed)
    rig = make_rig(sync, {"workers": 3})

    def script(number):
        chance, model, commands, answers = random.Random(seed + number), {}, b"", b""
        for step in range(150):
            key = b"%d-%d" % (number, chance.randrange(4))
            value = b"%d," % step * chance.choice([1, 1, 1, 2000])
            verb = chance.choice([b"set", b"set", b"add", b"append", b"delete", b"get", b"get"])
            if verb == b"get":
                commands += b"get %s\r\n" % key
                answers += (found(key, model[key]) if key in model else b"") + b"END\r\n"
            elif verb == b"delete":
                commands += b"delete %s\r\n" % key
                answers += b"DELETED\r\n" if model.pop(key, None) else b"NOT_FOUND\r\n"
            else:
                commands += store(key, value, verb)
                stores = verb == b"set" or (key in model) == (verb == b"append")
                answers += STORED if stores else b"NOT_STORED\r\n"
                if stores:
                    model[key] = model[key] + value if verb == b"append" else value
        return commands, answers

    scripts = [script(number) for number in range(40)]
    rig.hang_until_writes_wait()
    clients = [rig.send(commands) for commands, _ in scripts]
    rig.check_old_keys_answer()
    rig.recover()
    for client, (_, answers) in zip(clients, scripts):
        assert finish(client) == answers


def test_stalled_large_writes_leave_memory_for_reads(make_rig):
    rig = make_rig("second", {"sessions.memory": "32M"})
    value = LARGE * 3
    exchange(rig.kvd, store(b"big", value))
    rig.hang_until_writes_wait()
    writers = [rig.send(store(b"w%d" % number, value)) for number in range(24)]
    harness.wait_until(lambda: rig.kvd.stats()["sessions_memory"] > 14 << 20)

    assert have_answers(*writers) == []
    assert exchange(rig.kvd, b"get big\r\n") == found(b"big", value) + b"END\r\n"
    rig.recover()
    assert [finish(each) for each in writers] == [STORED] * len(writers)


def test_held_answers_give_their_memory_up_to_other_reads(make_rig):
    rig = make_rig("always", {"sessions.memory": "16M"})
    value = LARGE * 3
    exchange(rig.kvd, store(b"big", value), store(b"new", value))
    rig.hang()
    assert have_answers(rig.send(b"touch new 1000\r\n")) == []
    readers = [rig.send(b"get new\r\n") for _ in range(10)]

    assert have_answers(*readers) == []
    assert exchange(rig.kvd, b"get big\r\n") == found(b"big", value) + b"END\r\n"
    assert "it waited for the disk with a large value" in rig.kvd.log()
    rig.recover()
    assert {finish(each) for each in readers} <= {b"<closed>", found(b"new", value) + b"END\r\n"}


@pytest.mark.parametrize("deferred", [False, True])
def test_clients_that_gave_up_do_not_keep_others_out(make_rig, deferred):
    rig = make_rig("always", {"sessions.max": 80})
    rig.hang_until_writes_wait() if deferred else rig.hang()
    patient = rig.send(store(b"patient", b"1"))
    before = rig.kvd.stats()["sessions_memcached"]
    for number in range(55):
        with Client(rig.kvd.port) as client:
            client.send(store(b"k%d" % number, LARGE[:10000 if number % 2 else 1]))
    rig.kvd.wait_for_log("it hung up while its commands waited for the disk")
    harness.wait_until(lambda: rig.kvd.stats()["sessions_memcached"] <= max(before, 40), timeout=30)

    rig.check_old_keys_answer()
    rig.recover()
    assert finish(patient) == STORED


def test_a_client_that_only_stops_sending_gets_its_answer_after_a_hang(make_rig):
    rig = make_rig("always")
    rig.hang()
    client = rig.send(store(b"a", b"1"))
    client.socket.shutdown(socket.SHUT_WR)
    time.sleep(2.5)
    rig.recover()
    assert finish(client) == STORED


def test_a_stop_while_commands_wait_answers_none_that_is_lost(make_rig):
    rig = make_rig("always")
    rig.hang_until_writes_wait()
    clients = {key: rig.send(store(key, value)) for key, value in ((b"a", b"1"), (b"b", LARGE))}
    assert have_answers(*clients.values()) == []
    threading.Timer(QUIET_S, rig.recover).start()
    rig.kvd.restart()
    for key, client in clients.items():
        assert STORED not in finish(client) or exchange(rig.kvd, b"mg %s\r\n" % key) == b"HD\r\n"


def test_a_read_that_also_writes_gets_past_the_keys_writers(make_kvd):
    server = serve(make_kvd)
    writes = (store(b"hot", b"1") + store(b"hot", b"2", b"append")) * 2000

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(exchange, server, writes) for _ in range(4)]
        answers = exchange(server, b"mg hot h N0\r\n" * 4000).splitlines()
        assert [each.result() for each in writers] == [STORED * 4000] * 4
    assert [each[:4] for each in answers] == [b"HD h"] * 4000


def test_sets_that_wait_for_a_cache_to_evict_hold_up_no_read(make_rig):
    rig = make_rig("second", {"when_full": "evict", "memcached.max_value": "32M"})
    rig.hang_until_writes_wait()
    writers = [rig.send(store(b"w%d" % number, bytes(12 << 20))) for number in range(12)]
    harness.wait_until(lambda: not any(each.sender.is_alive() for each in writers))

    assert have_answers(*writers) == []
    for key, value in rig.old.items():
        assert exchange(rig.kvd, b"get %s\r\n" % key).removeprefix(found(key, value)) == b"END\r\n"
    rig.recover()
    assert [finish(each) for each in writers] == [STORED] * len(writers)


def test_large_sets_wait_their_turn_in_a_full_cache(make_kvd):
    server = serve(make_kvd, {"memory": "64M", "when_full": "evict", "workers": 4,
                              "memcached.max_value": "32M"})
    value = bytes(16 << 20)

    def work(number):
        with Client(server.port) as client:
            return [client.exchange(store(b"%d-%d" % (number, turn), value)) for turn in range(4)]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(work, range(12))) == [[STORED] * 4] * 12
    assert server.stats()["rejected_full"] == 0
