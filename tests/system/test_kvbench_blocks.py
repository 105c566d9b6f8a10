"""kvbench --block-trace, and how a cache does on such a trace."""

import lzma
import random
import sys

import pytest

import harness

sys.path.insert(0, str(harness.ROOT))

from bench.cache import lru_leading_hits  # noqa: E402

# Block 2 of the last request is there, but lies behind a miss.
PLAIN = b"0 1 2\n0 1 3 4\n0 5 2\n"


def replay(kvd, trace, *options):
    return harness.kvbench(kvd.socket, "--block-trace", "-", *options, input=trace)


def conversations(seed, count):
    chance = random.Random(seed)
    chats, blocks, lines = [[] for _ in range(100)], iter(range(1, 1 << 30)), []
    for _ in range(count):
        chat = chance.choice(chats)
        chat += [next(blocks) for _ in range(chance.randint(1, 4 if chat else 24))]
        lines.append(" ".join(map(str, [0, *chat])))
        if chance.random() < 0.5:
            chat.clear()
    return "\n".join(lines).encode()


@pytest.mark.parametrize("depth", [1, 64])
def test_only_leading_blocks_are_hits(make_kvd, depth):
    kvd = make_kvd()
    report = replay(kvd, PLAIN, "--depth", depth, "--verify", "--clean")
    names = "ops", "blocks", "leading_hits", "leading_hit_ratio", "gets", "puts"
    assert [report[name] for name in names] == [10, 10, 3, 0.3, 6, 7]
    assert kvd.ctl("keys").stdout == b""
    assert lru_leading_hits(PLAIN, 100) == 3 and lru_leading_hits(PLAIN, 3) == 2


def test_a_trace_as_people_save_it(make_kvd):
    kvd = make_kvd()
    for text in (PLAIN.replace(b"\n", b" \r\n"), PLAIN.replace(b"\n", b"\r"), PLAIN.strip(),
                 b"\xef\xbb\xbf" + PLAIN + b"\n \n", b"0,1,2,\n,,,\n0;1;3;4\n0\t5\t2",
                 b"[0, 1, 2]\n[00, 01, 3, 4]\n\"0\",\"5\",\"2\""):
        report = replay(kvd, text, "--clean")
        assert (report["blocks"], report["leading_hits"]) == (10, 3), text


def test_a_bad_trace_is_named(make_kvd):
    kvd = make_kvd()
    for text, cause in ((b"1 2\r\n\r\n3 4.5\r\n", b'input:3: "4.5" is not a whole number'),
                        (b"1 " + b"2" * 600, b"of up to 80 digits"),
                        (b'{"hash_ids": [1]}', b"jq -c .hash_ids"),
                        (b",\n", b"holds no keys; a trace has one request a line"),
                        (lzma.compress(PLAIN), b"xzcat FILE | kvbench --block-trace -"),
                        ("1 2".encode("utf-16"), b"iconv")):
        result = harness.run(harness.BUILD / "bin/kvbench", "-s", kvd.socket, "--block-trace", "-",
                             input=text, status=2)
        assert cause in result.stderr


def test_a_cache_of_two_workers_does_about_as_well_as_lru(make_kvd):
    kvd = make_kvd({"memory": "32M", "workers": 2, "when_full": "evict"})
    trace = conversations(seed=1, count=1000)
    report = replay(kvd, trace, "--value-size", "16K")
    stats = kvd.stats()
    assert stats["evictions"] > 2 * stats["keys"]
    assert report["leading_hits"] >= 0.95 * lru_leading_hits(trace, stats["keys"])
