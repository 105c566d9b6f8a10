"""The same packets go to the real memcached and to kvd, and the answers must agree.

The random commands steer clear of the differences that docs/memcached.md lists. KVD_SEED replays a
run, and KVD_MEMCACHED_ROUNDS makes it longer.
"""

import os
import random
import re
import time

import pytest

import memcached_binary as binary
from memcached_binary import Client, count, exchange, packet, store, timed
from memcached_client import serve

ROUNDS = int(os.environ.get("KVD_MEMCACHED_ROUNDS", 100))
TEXT_KEYS = [b"a", b"key:with:a:longer:name", b"\0 \r\n\xff", b"k" * 250]
NUMBER_KEYS = [b"n1", b"n2"]
KEYS = TEXT_KEYS + NUMBER_KEYS
NO_CAS = 2**64 - 1


class Script:
    """Random commands. Each is a key and a packet."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def exptime(self):
        """None that is near, so that a slow run sees the same as a fast one."""
        return self.pick([0, 0, 1000, 2592000, int(time.time()) + 5000, 2**31 + 5] * 2 + [2592001])

    def value(self, key):
        if key in NUMBER_KEYS:
            return self.pick([b"0", b"9", b"100", b"%d" % 2**62, b"%d" % 2**64, b"-1", b"+5"])
        size = self.pick([0, 1, 7, 30, 200] * 8 + [4095, 4096, 4097, 33000, 250000])
        return (b"v" + self.random.randbytes(size))[:size] if self.random.random() > 0.01 else (
            bytes(2**20 + 1))

    def store(self):
        key = self.pick(KEYS)
        opcode = self.pick([binary.SET, binary.SETQ] * 2 + [
            binary.ADD, binary.ADDQ, binary.REPLACE, binary.REPLACEQ])
        return key, store(key, self.value(key), opcode, self.pick([0, 1, 2**32 - 1]),
                          self.exptime())

    def extend(self):
        key = self.pick(TEXT_KEYS)
        opcode = self.pick([binary.APPEND, binary.APPENDQ, binary.PREPEND, binary.PREPENDQ])
        return key, packet(opcode, key, value=self.value(key))

    def get(self):
        key = self.pick(KEYS)
        return key, packet(self.pick([binary.GET, binary.GETQ, binary.GETK, binary.GETKQ]), key)

    def touch(self):
        key = self.pick(KEYS)
        opcode = self.pick([binary.TOUCH, binary.GAT, binary.GATQ, binary.GATK, binary.GATKQ])
        return key, timed(opcode, key, self.exptime())

    def delete(self):
        key = self.pick(KEYS)
        return key, packet(self.pick([binary.DELETE, binary.DELETEQ]), key)

    def count(self):
        key = self.pick(NUMBER_KEYS)
        opcode = self.pick([binary.INCR, binary.INCRQ, binary.DECR, binary.DECRQ])
        return key, count(key, opcode, self.pick([0, 1, 95, 2**40]), self.pick([0, 99]),
                          self.pick([self.exptime(), 2**32 - 1]))

    def other(self):
        return b"", self.pick([
            packet(binary.NOOP), packet(binary.VERBOSITY), packet(binary.SASL_LIST), packet(0xff),
            packet(binary.SASL_AUTH, b"PLAIN", value=b"\0me\0word"), packet(0x30, value=b"body"),
            packet(binary.STAT, b"sizes"), packet(binary.STAT, b"bogus"), packet(binary.FLUSHQ),
            packet(binary.STAT, b"reset"), packet(binary.STAT, b"cachedump 1 0"),
            timed(binary.FLUSH, b"", 0)])

    def round(self):
        """A list of keys, packets, and whether to send no cas unique, the key's or a wrong one."""
        makers = [self.store] * 5 + [self.get] * 5 + [self.extend, self.touch, self.count] * 2 + [
            self.delete, self.other]
        return [(*self.pick(makers)(), self.pick([None] * 6 + ["right"] * 3 + ["wrong"]))
                for _ in range(self.pick([1, 5, 40, 150]))]

    def split(self, data):
        cuts = sorted(self.random.sample(range(len(data)), min(len(data), self.pick([0, 3, 300]))))
        return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)])]


class Server:
    """Plays rounds to one server, and puts its answers in a form that both must share."""

    def __init__(self, client):
        self.client = client
        self.uniques = {}

    def play(self, commands, split):
        hits = self.client.exchange(*(packet(binary.GETKQ, key) for key in KEYS))
        current = {hit.key: hit.cas for hit in hits}
        data = b""
        for number, (key, sent, unique) in enumerate(commands):
            cas = {None: 0, "right": current.get(key, NO_CAS), "wrong": NO_CAS}[unique]
            data += sent[:12] + number.to_bytes(4, "big") + cas.to_bytes(8, "big") + sent[24:]
        return [self.normal(answer, commands[answer.opaque][0])
                for answer in self.client.exchange(*split(data))]

    def normal(self, answer, key):
        if answer.cas != 0:
            answer = answer._replace(
                cas=self.uniques.setdefault((key, answer.cas), len(self.uniques) + 1))
        if key in NUMBER_KEYS and answer.extras:
            answer = answer._replace(value=answer.value.rstrip(b" "))
        return answer


@pytest.mark.parametrize("workers", [1, 3])
def test_random_commands_get_the_same_answers(make_kvd, memcached, workers):
    seed = int(os.environ.get("KVD_SEED", workers))
    print(f"KVD_SEED={seed}")
    script = Script(seed)
    kvd = serve(make_kvd, {"workers": workers})
    with Client(memcached.port) as theirs, Client(kvd.port) as ours:
        servers = Server(theirs), Server(ours)
        for number in range(ROUNDS):
            commands = script.round()
            expected, got = (server.play(commands, script.split) for server in servers)
            for want, have in zip(expected, got):
                if want != have:
                    sent = [(key[:9], data[:60].hex(), unique)
                            for key, data, unique in commands[:want.opaque + 1]]
                    pytest.fail(f"round {number}, after {sent[-8:]}:\n"
                                f"memcached: {want!r:.300}\nkvd: {have!r:.300}", False)
            assert len(got) == len(expected)


def test_packets_cut_after_every_byte_get_the_same_answers(make_kvd, memcached):
    def without_uniques(answers):
        return [answer._replace(cas=0) for answer in answers]

    kvd = serve(make_kvd)
    data = store(b"a", b"41", flags=5) + count(b"a") + packet(binary.GETK, b"a")
    expected = without_uniques(exchange(memcached, data))
    for cut in range(1, len(data)):
        with Client(kvd.port) as client:
            client.send(data[:cut])
            time.sleep(0.002)
            assert without_uniques(client.exchange(data[cut:])) == expected, cut


def test_quitting_and_malformed_packets_end_the_connection_alike(make_kvd, memcached):
    kvd = serve(make_kvd)
    too_short = packet(binary.GET, b"key")[:8] + bytes(16) + b"key"
    for data in [
            packet(binary.QUIT), packet(binary.QUITQ), packet(binary.QUIT, b"k"), too_short,
            packet(binary.GET), packet(binary.GETQ, b"k" * 251), packet(binary.GET, b"k", b"x"),
            packet(binary.GET, b"k", value=b"x"), packet(binary.SETQ, b"k"), store(b"", b"x"),
            packet(binary.APPEND, b"k", bytes(8)), packet(binary.DELETE, b"k", bytes(4)),
            packet(binary.INCR, b"k", bytes(19)), packet(binary.TOUCH, b"k"),
            packet(0xff, b"k" * 251),
            packet(binary.FLUSH, extras=bytes(8)), packet(binary.NOOP, value=b"x"),
            packet(binary.VERSION, b"k"), packet(binary.STAT, extras=bytes(4))]:
        said = []
        for server in memcached, kvd:
            with Client(server.port) as client:
                client.send(packet(binary.NOOP) + data)
                said.append(binary.answers(client.read()))
        assert said[1] == said[0], data


def test_counts_are_the_same(make_kvd, memcached):
    data = [store(b"a", b"1"), store(b"a", b"1", binary.ADDQ), store(b"a", b"1", cas=NO_CAS),
            store(b"b", b"1", cas=NO_CAS), store(b"c", bytes(2 << 20), binary.ADD)]
    for key in b"a", b"b":
        data += [packet(binary.GETQ, key), timed(binary.TOUCH, key, 0), timed(binary.GAT, key, 0),
                 count(key, exptime=2**32 - 1), count(key, binary.DECR, exptime=2**32 - 1),
                 packet(binary.APPEND, key, value=b"1"), packet(binary.DELETE, key)]
    reports = []
    for server in memcached, serve(make_kvd):
        with Client(server.port) as client:
            client.exchange(*data, packet(binary.FLUSH))
            reports.append({name: value for name, value in client.stats().items() if re.match(
                r"cmd_|curr_items|.*_(hits|misses|badval)$", name)})
    assert reports[1] == reports[0]
