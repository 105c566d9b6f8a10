"""memcached's binary protocol: what it shares with other clients, and its limits.

test_memcached_binary_differential.py compares its answers with memcached's.
"""

import json
import random
import struct

import pytest

import harness
import memcached_binary as binary
import memcached_client as text
from memcached_binary import Client, count, exchange, packet, store, timed
from memcached_client import serve


@pytest.fixture
def server(make_kvd):
    return serve(make_kvd)


def results(answers):
    return [each.result for each in answers]


@pytest.mark.parametrize("size", [0, 10, 4096, 4097, 5 << 20])
def test_values_flags_and_versions_cross_between_protocols(make_kvd, size):
    server = serve(make_kvd, {"memcached.max_value": "8M"})
    value = random.Random(size).randbytes(size)

    [stored] = exchange(server, store(b"ours", value, flags=7))
    assert server.ctl("get", "ours").stdout == value
    assert text.exchange(server, b"gets ours\r\n") == (
        b"VALUE ours 7 %d %d\r\n%s\r\nEND\r\n" % (size, stored.cas, value))

    server.ctl("put", "any \n bytes", input=value)
    [hit] = exchange(server, packet(binary.GETK, b"any \n bytes", opaque=9))
    assert (hit.opaque, hit.extras, hit.key, hit.value) == (9, bytes(4), b"any \n bytes", value)


@pytest.mark.parametrize("expiry", [2**31, 2**32 - 2])
def test_expiry_after_2038_is_kept(server, expiry):
    old = store(b"k", b"1")
    for command in (store(b"k", b"1", exptime=expiry), count(b"k", exptime=expiry),
                    old + timed(binary.TOUCH, b"k", expiry), old + timed(binary.GAT, b"k", expiry),
                    store(b"k", b"1", exptime=expiry) + timed(binary.FLUSH, b"", expiry)):
        exchange(server, packet(binary.DELETE, b"k") + command)
        stat = json.loads(server.ctl("stat", "--json", "k").stdout)
        assert stat["expires_at_ms"] == expiry * 1000


def test_delayed_flush_takes_the_keys_later(server):
    get = packet(binary.GET, b"k")
    assert results(exchange(server, store(b"k", b"1") + timed(binary.FLUSH, b"", 2) + get)) == (
        [binary.OK] * 3)
    harness.wait_until(lambda: results(exchange(server, get)) == [binary.NOT_FOUND])


def test_version_and_figures_are_those_of_the_text_protocol(server):
    with Client(server.port) as ours, text.Client(server.port) as theirs:
        [version] = ours.exchange(store(b"k", b"1", binary.SETQ) + packet(binary.VERSION))
        assert theirs.exchange(b"version\r\n") == b"VERSION %s\r\n" % version.value
        for report in b"settings", b"items", b"sizes":
            assert ours.stats(report) == theirs.stats(report) != {}
        assert ours.stats().keys() == theirs.stats().keys()
        assert theirs.stats()["cmd_set"] == "1"
        assert ours.stats(b"reset") == {} and theirs.stats()["cmd_set"] == "0"


def test_every_unknown_command_is_refused_and_its_body_skipped(server):
    unknown = [binary.VERBOSITY, *range(0x1f, 0x23), *range(0x25, 0x100)]
    answers = exchange(server, *(packet(opcode, b"key", b"four", b"value") for opcode in unknown))
    assert [(each.opcode, each.result) for each in answers] == [
        (opcode, binary.UNKNOWN_COMMAND) for opcode in unknown]


def test_quiet_command_still_reports_a_full_store(make_kvd):
    server = serve(make_kvd, {"memory": "16M"})
    answers = exchange(server, *(store(b"key%d" % i, bytes(1 << 20), binary.SETQ, opaque=i)
                                 for i in range(20)))
    assert set(results(answers)) == {binary.NO_MEMORY} and answers[-1].opaque == 19


def test_value_beyond_the_buffers_gets_an_error_and_the_connection_goes_on(make_kvd):
    server = serve(make_kvd, {"sessions.memory": "8M", "memcached.max_value": "8M"})
    server.ctl("put", "big", input=bytes(5 << 20))
    assert results(exchange(server, store(b"a", bytes(5 << 20), binary.SETQ),
                            packet(binary.GETKQ, b"big"), timed(binary.TOUCH, b"big", 0))) == [
        binary.NO_MEMORY, binary.NO_MEMORY, binary.OK]


def test_junk_ends_only_its_own_connection(server):
    with Client(server.port) as client:
        assert client.exchange(packet(binary.GETQ, b"a") + b"get a\r\n" * 4) == [binary.CLOSED]
    server.wait_for_log("it began with the binary protocol, and then sent something else")
    for seed in range(50):
        with Client(server.port) as junk:
            junk.send(bytes([0x80, seed]) + random.Random(seed).randbytes(70000))
    assert exchange(server, count(b"n", initial=5))[0].value == struct.pack(">Q", 5)
    harness.wait_until(lambda: server.stats()["sessions_memcached"] == 0)
