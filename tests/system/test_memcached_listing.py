"""stats cachedump and lru_crawler metadump."""

import base64
import re
import socket
import urllib.parse

import pytest

import harness
from memcached_client import Client, exchange, serve, store

CACHEDUMP = b"stats cachedump 1 0\r\n"
METADUMP = b"lru_crawler metadump all\r\n"


@pytest.fixture
def server(make_kvd):
    return serve(make_kvd, {"workers": 3})


def keys_in(listing):
    assert listing.endswith(b"END\r\n")
    found = re.findall(rb"^(?:ITEM |key=)(\S+) ", listing, re.MULTILINE)
    assert len(found) == listing.count(b"\n") - 1
    return sorted(found)


def test_lines_describe_the_value(server):
    exchange(server, store(b"a", bytes(5000), exptime=2**32))
    unique = exchange(server, b"mg a c\r\n")[4:-2]
    assert exchange(server, CACHEDUMP) == b"ITEM a [5000 b; %d s]\r\nEND\r\n" % 2**32
    assert re.fullmatch(rb"key=a exp=%d la=\d+ cas=%s fetch=no cls=1 size=5000\nEND\r\n"
                        % (2**32, unique), exchange(server, METADUMP))


@pytest.mark.parametrize("command", [CACHEDUMP, METADUMP])
def test_every_key_comes_once_and_counts_as_no_hit(server, command):
    server.bench("--keys", 30000, "--duration", 0)
    exchange(server, store(b"expired", b"1", exptime=-1))
    reply = exchange(server, b"mn\r\n" + command + b"mn\r\n")
    assert reply.startswith(b"MN\r\n") and reply.endswith(b"MN\r\n")
    assert keys_in(reply[4:-4]) == [b"%016d" % i for i in range(30000)]
    assert server.stats()["hits"] == 0


def test_only_the_first_class_has_keys(server):
    exchange(server, store(b"a", b"1"))
    for classes, keys in (b"hash", [b"a"]), (b"1", [b"a"]), (b"5,1", [b"a"]), (b"2,63", []):
        assert keys_in(exchange(server, b"lru_crawler metadump %s\r\n" % classes)) == keys
    assert exchange(server, b"lru_crawler metadump 1,64\r\n") == b"BADCLASS invalid class id\r\n"
    assert exchange(server, b"stats cachedump 2 0\r\n") == b"END\r\n"


def test_cachedump_stops_at_its_limit(server):
    server.bench("--keys", 3000, "--duration", 0)
    for limit in 1, 1500, 2999, 3000, 3001:
        keys = keys_in(exchange(server, b"stats cachedump 1 %d\r\n" % limit))
        assert len(keys) == len(set(keys)) == min(limit, 3000)


def test_odd_keys_cannot_break_a_line(server):
    odd = [b"a b", b"x\r\nEND\r\n", b"\0\x1b[2J", b"\x7f", b"\n" * 180]
    plain = [b"100%", "é".encode(), b"%" * 250]
    exchange(server, *(b"ms %s 0 b\r\n\r\n" % base64.b64encode(key) for key in odd),
             *(store(key, b"") for key in plain))
    server.ctl("put", "k" * 251, "too long for this protocol")
    assert keys_in(exchange(server, CACHEDUMP)) == sorted(plain)
    assert sorted(map(urllib.parse.unquote_to_bytes, keys_in(exchange(server, METADUMP)))) == (
        sorted(odd + plain))


def test_client_that_does_not_read_takes_no_memory_and_holds_up_nobody(server):
    server.bench("--keys", 40000, "--key-size", 200, "--duration", 0)
    with Client(server.port) as slow, Client(server.port) as gone, Client(server.port) as other:
        assert slow.exchange() == gone.exchange() == other.exchange() == b""
        before = server.stats()["sessions_memory"]
        for client in slow, gone:
            client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            client.send(METADUMP)
        harness.wait_until(lambda: list(other.stats(b"conns").values()).count("conn_mwrite") == 2)
        harness.wait_until(lambda: server.stats()["sessions_memory"] <= before)
        gone.socket.close()
        harness.wait_until(lambda: server.stats()["sessions_memcached"] == 2)

        # Keys that stay are listed once, however the others and the index change meanwhile.
        other.exchange(*(b"set new%d 0 0 0 noreply\r\n\r\n" % i for i in range(20000)))
        keys = [key for key in keys_in(slow.exchange()) if not key.startswith(b"new")]
        assert keys == [b"%0200d" % i for i in range(40000)]


def test_daemon_stops_cleanly_in_mid_listing(server):
    server.bench("--keys", 30000, "--duration", 0)
    with Client(server.port) as client:
        client.send(METADUMP * 20)
        assert client.socket.recv(4) == b"key="
        server.stop()
