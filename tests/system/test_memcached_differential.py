"""The same commands go to the real memcached and to kvd, and the replies must agree.

DIFFERENCES has one case for each row of the table in docs/memcached.md. The random commands steer
clear of those, or their replies are put in a form that hides them, and nothing else is forgiven.
test_memcached_binary_differential.py does the same for the binary protocol.
KVD_SEED replays a run, and KVD_MEMCACHED_ROUNDS makes it longer.
"""

import base64
import os
import random
import re
import time

import pytest

import harness
import memcached_binary as binary
from memcached_client import Client, exchange, serve, store

ROUNDS = int(os.environ.get("KVD_MEMCACHED_ROUNDS", 100))
TEXT_KEYS = [b"a", b"b", b"key:with:a:longer:name", b"\xc3\xa9\x01\t", b"k" * 250]
NUMBER_KEYS = [b"n1", b"n2"]
BINARY_KEY = base64.b64encode(b"\0 \r\n\xff")
NO_CAS = b"%d" % (2**64 - 1)

MALFORMED = [line.replace(b"|", b"\r\n") + b"\r\n" for line in [
    b"", b" ", b"g", b"get", b"gat", b"gat 0", b"gat x a", b"GET a", b"get\ta", b"get a\0b",
    b"bogus", b"mx a", b"get a HTTP/1.1", b"set HTTP/1.1", b"mn x", b"mn\r", b"shutdown",
    b"set a 0 0", b"set a 0 0 1 x|x", b"set a 0 0 1 noreply x|x", b"set a x 0 1 noreply|x",
    b"set a -1 0 1|x", b"set a +1 +0 +1|x", b"set a 4294967297 0 1|x", b"set a 0 0 -1|x",
    b"set a 18446744073709551616 0 1|x", b"set a 0 9223372036854775808 1|x",
    b"set a 0 0 2147483646|x", b"set a 0 0 1|xy", b"set a 0 0 3 noreply|x|", b"set a \t0 0 1\tx|x",
    b"cas a 0 0 1|x", b"cas a 0 0 1 x|x", b"cas a 0 0 1 0|x", b"cas a 0 0 1 noreply|x",
    b"delete", b"delete a 0", b"delete a 1", b"delete a 0 noreply", b"delete a 1 noreply",
    b"delete a noreply 0", b"delete a 0 0 0", b"delete noreply", b"incr n1", b"incr n1 x",
    b"incr n1 -1", b"incr n1 1 x", b"incr n1 1 x y", b"incr n1 noreply", b"touch a", b"touch a x",
    b"touch a 0 x", b"touch a 0 x y", b"flush_all x", b"flush_all noreply x", b"flush_all 0 0 0",
    b"verbosity", b"verbosity x", b"verbosity 0", b"verbosity 0 noreply", b"verbosity 0 0 0",
    b"stats x", b"stats noreply", b"stats sizes", b"stats reset", b"mg", b"ms", b"md", b"ma", b"me",
    b"stats cachedump", b"stats cachedump 1", b"stats cachedump x 0", b"stats cachedump 63 x",
    b"stats cachedump 0 0", b"stats cachedump 63 0 x", b"stats cachedump 64 0", b"stats detail",
    b"stats detail x", b"stats detail off", b"stats detail dump", b"stats extstore", b"stats maps",
    b"lru_crawler", b"lru_crawler x", b"lru_crawler metadump", b"lru_crawler metadump all x",
    b"lru_crawler crawl 0", b"lru_crawler crawl 1,64", b"lru_crawler crawl x",
    b"lru_crawler mgdump all", b"cache_memlimit", b"cache_memlimit 64 noreply",
    b"lru", b"slabs", b"config get cluster",
    b"ms a", b"ms a x|x", b"ms a 1|xy", b"mg YQ b", b"ms YQ 1 b|x", b"md YQ b", b"me YQ b",
    b"mg a O" + b"o" * 32, b"ms a 1 O" + b"o" * 32 + b"|x", b"md a O" + b"o" * 32,
    *(command + b" v" * 18 for command in (b"mg a", b"ms a 1", b"md a", b"ma a")),
    *(form % (b"k" * 251) for form in (
        b"set %s 0 0 1|x", b"set %s 0 0 1 noreply|x", b"delete %s", b"delete %s 1", b"incr %s x",
        b"touch %s x", b"mg %s", b"ms %s 1|x", b"md %s", b"ma %s", b"me %s")),
]]
BAD_FLAGS = [b"z", b"\xff", b"~", b"Tx", b"T", b"Nx", b"Rx", b"Cx", b"Fx", b"F-1", b"Dx", b"Jx",
             b"M", b"Mxx", b"Mx", b"q q", b"Pa", b"La"]
TO_DAMAGE = [b"set j 0 0 3\r\nxyz\r\n", b"append j 0 0 2 noreply\r\nxy\r\n", b"gets j jj\r\n",
             b"ms j 3 k MA\r\nxyz\r\n", b"mg j s v f Oxy\r\n", b"touch j 0\r\n", b"md j q I\r\n",
             b"delete j 0\r\n", b"incr j 1\r\n", b"gat 0 j\r\n"]


class Script:
    """Random commands. <KEY> stands for the key's cas unique as of the round's start."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def maybe(self, text, chance=0.3):
        return [text] if self.random.random() < chance else []

    def exptime(self, lasting=False):
        """Whole thousands of seconds away, so that a slow run sees the same as a fast one."""
        times = [0, 0, 1000, 3000, 2592000, int(time.time()) + 5000]
        return b"%d" % self.pick(times if lasting else times * 2 + [-1, 2592001])

    def value(self, key):
        if key in NUMBER_KEYS:
            # From 2**63 up, memcached's verdict depends on the memory that follows the value.
            return self.pick([b"0", b"9", b"100", b"%d" % 2**62, b"%d" % 2**64, b"-1", b"+5"])
        size = self.pick([0, 1, 7, 30, 200] * 8 + [4095, 4096, 4097, 33000, 250000])
        if self.random.random() < 0.005:
            size = 2**20 + 1
        return (b"v" + self.random.randbytes(size).replace(b"<", b"\n"))[:size]

    def cas(self, key):
        return self.pick([b"<%s>" % key] * 4 + [NO_CAS])

    def key(self):
        return self.pick(TEXT_KEYS + NUMBER_KEYS)

    def line(self, *words, noreply=0.0):
        words = [*words, *self.maybe(b"noreply", noreply)]
        return self.pick([b" "] * 9 + [b"  "]).join(words) + self.pick([b"\r\n"] * 9 + [b"\n"])

    def classic_store(self):
        name = self.pick([b"set", b"set", b"add", b"replace", b"append", b"prepend", b"cas"])
        key = self.pick(TEXT_KEYS) if name.endswith(b"pend") else self.key()
        value = self.value(key)
        words = [key, b"%d" % self.pick([0, 1, 2**32 - 1]), self.exptime(), b"%d" % len(value)]
        words += [self.cas(key)] if name == b"cas" else []
        return self.line(name, *words, noreply=0.2) + value + b"\r\n"

    def classic_get(self):
        start = self.pick([[b"get"], [b"gets"], [b"gat", self.exptime()], [b"gats", b"0"]])
        keys = [self.key() for _ in range(self.pick([1, 1, 2, 5]))]
        if start == [b"get"] and self.random.random() < 0.1:
            keys += [self.pick([b"n1", b"absent"]) for _ in range(150)]
        return self.line(*start, *keys)

    def classic_other(self):
        delta = b"%d" % self.pick([0, 1, 95, 2**40])
        return self.line(*self.pick([
            [b"delete", self.key()], [b"touch", self.key(), self.exptime()],
            [b"incr", self.key(), delta], [b"decr", self.pick(NUMBER_KEYS), delta],
            [b"incr", self.pick(NUMBER_KEYS), delta]]), noreply=0.2)

    def meta(self, start, key, *choices):
        flags = [flag for choice in (b"q", b"Oxy", *choices) for flag in self.maybe(choice)]
        if key == BINARY_KEY:
            flags = [flag for flag in flags if flag != b"c"] + [b"b"]
        elif b"c" in flags or self.random.random() < 0.2:
            flags.append(b"k")
        for _ in range(2):
            flags += self.maybe(self.pick(BAD_FLAGS), 0.04)
        self.random.shuffle(flags)
        return self.line(*start, *flags)

    def meta_get(self):
        key = self.pick(TEXT_KEYS + [BINARY_KEY])
        changes = self.pick([[], [b"N" + self.exptime(True), b"T" + self.exptime(True), b"R2500"]])
        return self.meta([b"mg", key], key, b"v", b"v1", b"c", b"f", b"s", b"t", b"u", *changes)

    def meta_set(self):
        key = self.pick(TEXT_KEYS + [BINARY_KEY])
        value = self.value(key)
        return self.meta([b"ms", key, b"%d" % len(value)], key, b"c", b"F7", b"I", b"v",
                         b"T" + self.exptime(), b"C" + self.cas(key),
                         self.pick([b"MS", b"ME", b"MR", b"MA", b"MP"])) + value + b"\r\n"

    def meta_delete(self):
        key = self.pick(TEXT_KEYS + [BINARY_KEY])
        return self.meta([b"md", key], key, b"C" + self.cas(key), b"T" + self.exptime(), b"v",
                         *self.maybe(b"I", 0.9))

    def meta_arithmetic(self):
        key = self.pick(NUMBER_KEYS)
        return self.meta([b"ma", key], key, b"v", b"t", b"c", b"N" + self.exptime(True), b"J99",
                         b"D7", b"C" + self.cas(key), self.pick([b"MI", b"M+", b"MD", b"M-"]))

    def damaged(self):
        text = bytearray(self.pick(TO_DAMAGE))
        at = self.random.randrange(len(text))
        text[at:at + self.pick([0, 1])] = self.pick([b"", b" ", b"\r", b"\n", b"\0", b"x", b"\xff"])
        # The blank line is for a value that has lost its end to swallow.
        return bytes(text) + b" " * 8 + b"\r\n"

    def round(self):
        makers = [self.classic_store] * 5 + [self.classic_get] * 4 + [self.classic_other] * 3 + [
            self.meta_get] * 4 + [self.meta_set] * 3 + [
            self.meta_delete, self.meta_delete, self.meta_arithmetic, self.damaged,
            lambda: self.pick(MALFORMED), lambda: self.pick(MALFORMED)]
        commands = [self.pick(makers)() for _ in range(self.pick([1, 5, 40, 150]))]
        for flush in self.maybe(self.pick([b"flush_all\r\n", b"flush_all 0 noreply\r\n"]), 0.1):
            commands.insert(self.random.randrange(len(commands)), flush)
        return commands

    def split(self, text):
        count = min(len(text), self.pick([0, 3, 30, 300]))
        cuts = sorted(self.random.sample(range(len(text)), count))
        return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)])]


class Server:
    """Plays rounds to one server, and puts its replies in a form that both must share."""

    def __init__(self, client):
        self.client = client
        self.uniques = {}

    def rename(self, key, unique):
        if unique == b"0":
            return unique
        return b"#%d" % self.uniques.setdefault((key, unique), len(self.uniques))

    def value_line(self, match):
        key, rest, unique = match.groups()
        return b"VALUE %s %s %s\r\n" % (key, rest, self.rename(key, unique))

    def meta_line(self, match):
        words = match[0].split(b" ")
        key = next((word[1:] for word in words if word.startswith(b"k")), None)
        for i, word in enumerate(words):
            if re.fullmatch(rb"c\d+", word):
                words[i] = b"c" + self.rename(key, word[1:])
            elif re.fullmatch(rb"t\d+", word):
                words[i] = b"t%d" % round(int(word[1:]), -3)
        return b" ".join(words)

    def play(self, commands, split):
        text = b"".join(commands)
        for key in TEXT_KEYS + NUMBER_KEYS + [BINARY_KEY]:
            if b"<%s>" % key in text:
                flag = b" b" if key == BINARY_KEY else b""
                details = self.client.exchange(b"me %s%s\r\n" % (key, flag))
                unique = re.search(rb" cas=(\d+)", details)
                text = text.replace(b"<%s>" % key, unique[1] if unique else NO_CAS)
        reply = self.client.exchange(*split(text))
        reply = re.sub(rb"(VALUE n\d \d+) \d+( \d+)?\r\n(\S+) *\r\n", rb"\1 0\2\r\n\3\r\n", reply)
        reply = re.sub(rb"VALUE ([^ ]+) (\d+ \d+) (\d+)\r\n", self.value_line, reply)
        return re.sub(rb"(?:HD|VA \d+|EX|NS|NF) [^\r]*", self.meta_line, reply)


def shorten(lines):
    return "\n".join(repr(line[:300]) for line in lines)


@pytest.mark.parametrize("workers", [1, 3])
def test_random_commands_get_the_same_replies(make_kvd, memcached, workers):
    seed = int(os.environ.get("KVD_SEED", workers))
    print(f"KVD_SEED={seed}")
    script = Script(seed)
    kvd = serve(make_kvd, {"workers": workers})
    with Client(memcached.port) as theirs, Client(kvd.port) as ours:
        servers = Server(theirs), Server(ours)
        for number in range(ROUNDS):
            commands = MALFORMED if number == 0 else script.round()
            expected, got = (server.play(commands, script.split).split(b"\r\n")
                             for server in servers)
            if got != expected:
                at = next((i for i, (a, b) in enumerate(zip(expected, got)) if a != b), -1)
                near = slice(max(0, at - 4), at + 3)
                pytest.fail(f"round {number}:\n{shorten(commands)}\nmemcached, near line {at}:\n"
                            f"{shorten(expected[near])}\nkvd:\n{shorten(got[near])}", False)


def test_commands_cut_after_every_byte_get_the_same_replies(make_kvd, memcached):
    kvd = serve(make_kvd)
    text = (b"set a 5 0 4\r\n\r\n\r\n\r\nms b 2 k\r\nxy\r\nget a b\r\nset a 0 0 1\r\nxy\r\n"
            b"ms a 3 z\r\nxyz\r\nmg b v s\n")
    expected = exchange(memcached, text)
    for cut in range(1, len(text)):
        with Client(kvd.port) as client:
            client.send(text[:cut])
            time.sleep(0.002)
            assert client.exchange(text[cut:]) == expected, cut


@pytest.mark.parametrize("text", [
    b"quit\r\n", b"mn\r\nquit now\r\nmn\r\n", b"POST / HTTP/1.1\r\n", b"x" * 2049 + b"y" * 20000,
    b"get " + b"k" * 251 + b"\r\n", b"x" * 2000 + b"\r\n",
    store(b"n", b"%d" % (2**64 - 1)) + b"incr n 2\r\ndecr n %d\r\n" % (2**64 - 1),
    b"get " + b"absent " * 100000 + b"\r\n"], ids=lambda text: text[:12].decode())
def test_ends_and_limits_are_the_same(make_kvd, memcached, text):
    assert exchange(serve(make_kvd), text) == exchange(memcached, text)


def test_counts_are_the_same(make_kvd, memcached):
    text = (b"set a 0 0 1\r\n1\r\nget a a b\r\ngat 0 a b\r\ntouch a 0\r\nincr a 1\r\nincr b 1\r\n"
            b"decr a 1\r\ndecr b 1\r\ncas a 0 0 1 0\r\n1\r\ncas b 0 0 1 1\r\n1\r\n"
            b"add a 0 0 1\r\n1\r\nmg a v\r\nmg b\r\nmg a T0\r\nms b 1\r\n1\r\nmd b\r\n"
            b"delete b\r\nme a\r\n" + store(b"c", bytes(2 << 20)))
    reports = []
    for server in memcached, serve(make_kvd):
        with Client(server.port) as client:
            client.exchange(text)
            reports.append({name: value for name, value in client.stats().items() if re.match(
                r"cmd_|store_|curr_items|.*_(hits|misses|badval)$", name)})
    assert reports[1] == reports[0]


ONE = store(b"a", b"1")
LONG_KEY = b"k" * 251
TOO_OPAQUE = b"O" + b"o" * 32

# The row's name: commands, and patterns for the end of memcached's reply and of kvd's.
DIFFERENCES = {
    "Full memory": (b"stats settings\r\n", rb"evictions on.*", rb"evictions off.*"),
    "Odd binary packets": (binary.packet(0x30, b"k") + b"".join(map(binary.packet, (
        binary.NOOP, binary.QUITQ))), rb"^<closed>", rb"\x81\x0a\0{22}<closed>"),
    "Largest value": (store(b"a", bytes(1 << 20)), rb"too large for cache", rb"STORED"),
    "Long lines": (b"gat 0" + b" a" * 10000 + b"\r\n", rb"<closed>", rb"END"),
    "Expiry after 2038": (store(b"a", b"1", exptime=2**31) + b"mg a\r\n", rb"EN", rb"HD"),
    "cas uniques": (ONE + b"mg a c\r\n", rb"HD c\d", rb"HD c\d{3,}"),
    "Padding": (store(b"a", b"10") + b"decr a 1\r\nmg a v\r\n", rb"VA 2\r\n9 ", rb"VA 1\r\n9"),
    "Long numbers": (store(b"a", b"1" + b" " * 4096) + b"incr a 1\r\n", rb"\n2", rb"numeric value"),
    "Refused commands": (ONE + b"ma a %s\r\nmg a v\r\n" % TOO_OPAQUE, rb"\n2", rb"\n1"),
    "Long key in a get": (ONE + b"get %s\r\n" % LONG_KEY, rb"^CLIENT_ERROR.*", rb"^STORED.*format"),
    "`flush_all` with a time": (ONE + b"flush_all 2592001\r\nmg a\r\n", rb"HD", rb"EN"),
    "Meta flag `h`": (ONE + b"get a\r\nmg a h\r\n", rb"HD h1", rb"HD h0"),
    "Meta flag `l`": ((ONE, b"mg a l\r\n"), rb"HD l[1-9]\d*", rb"HD l0"),
    "Meta flag `t`": (ONE + b"mg a T-1 t\r\n", rb"HD t4\d{9}", rb"HD t0"),
    "Meta flag `b`": (ONE + b"mg YQ== b k\r\nmg Y!Q== b\r\n",
                      rb"HD ka\r\nHD", rb"HD kYQ== b\r\nCLIENT_ERROR error decoding key"),
    "`me`": (ONE + b"me a\r\n", rb"la=.* cls=1 size=\d+", rb"ME a exp=-1 cas=\d+ size=1"),
    "`version`": (b"version\r\n", rb"VERSION [\d.]+", rb"VERSION 1\.6\.18 kvd-[\d.]+"),
    "`stats`": (ONE + b"stats items\r\n", rb"number_hot.*", rb"number 1\r\nSTAT items:1:age 0.*"),
    "Listing keys": (store(b"a", bytes(5000)) + b"stats cachedump 1 0\r\n",
                     rb"STORED\r\nEND", rb"ITEM a \[5000 b; 0 s]\r\nEND"),
    "`verbosity`": (b"verbosity 1\r\nstats settings\r\nverbosity 0\r\n",
                    rb"STAT verbosity 1.*", rb"^OK(?!.*verbosity).*"),
    "Tuning commands": (b"cache_memlimit 64\r\n", rb"OK", rb"ERROR"),
}


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", DIFFERENCES)
def test_listed_difference_is_real(make_kvd, memcached, name):
    text, *patterns = DIFFERENCES[name]
    servers = memcached, serve(make_kvd, {"workers": 1})
    if isinstance(text, tuple):
        for server in servers:
            exchange(server, text[0])
        time.sleep(2.1)
        text = text[1]
    for server, pattern in zip(servers, patterns):
        assert re.search(pattern + rb"(\r\n)?\Z", exchange(server, text), re.DOTALL)


def test_docs_list_exactly_these_differences():
    section = (harness.ROOT / "docs/memcached.md").read_text().split("## Differences")[1]
    rows = re.findall(r"^\| (.+?) \|", section.split("\n## ")[0], re.MULTILINE)
    assert rows[1:] == list(DIFFERENCES)
