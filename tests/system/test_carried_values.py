"""Carried values over TCP: their round trips, their bounds, and clients that break them."""

import contextlib
import os
import select
import socket
import struct
import threading

import pytest

import harness
import raw_client
import raw_shm_client as raw
from python_package import pykvd

KIB = 1 << 10
FEATURE_CARRY, CONTROL_INBOX, FRAME_INBOX = 8, 9, 8
CARRY, TOO_LARGE = 1 << 13, 6
IN_FRAMES, ATTACHED = 8 * KIB, 256 * KIB
INBOX_SIZE = 512 * KIB
MOST_ATTACHMENTS = 128


@pytest.fixture
def start(make_kvd):
    def start(settings=None):
        return make_kvd({"listen": harness.free_endpoint(), "rdma.enable": False, "workers": 1,
                         **(settings or {})})

    return start


class Relay:
    """Passes one connection on, and counts how often the daemon begins to answer."""

    def __init__(self, daemon):
        self.far = raw_client.RawClient.to(daemon).link
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.settimeout(harness.TIMEOUT)
        self.address = "tcp://127.0.0.1:%d" % self.listener.getsockname()[1]
        self.round_trips = 0
        self.thread = threading.Thread(target=self._serve)
        self.thread.start()

    def _serve(self):
        with contextlib.suppress(OSError), self.listener, self.far, \
                self.listener.accept()[0] as near:
            last = near
            while data := (source := select.select([near, self.far], [], [])[0][0]).recv(1 << 20):
                self.round_trips += source is self.far and last is near
                last = source
                (near if source is self.far else self.far).sendall(data)

    def close(self):
        self.thread.join()

    def count(self, call, *args):
        before = self.round_trips
        return call(*args), self.round_trips - before


@pytest.mark.parametrize("sessions_memory, size, put_trips", [
    ("2G", 4097, 1), ("2G", ATTACHED, 1), ("2G", ATTACHED + 1, 3), ("8M", 64 * KIB, 1),
    ("8M", 64 * KIB + 1, 3), ("1M", IN_FRAMES, 1), ("1M", IN_FRAMES + 1, 3)])
def test_round_trips(start, sessions_memory, size, put_trips):
    daemon = start({"sessions.memory": sessions_memory})
    value = os.urandom(size)
    with contextlib.closing(Relay(daemon)) as relay, pykvd.Client(relay.address) as client:
        client.put("key", bytes(size))
        assert relay.count(client.put, "key", value)[1] == put_trips
        assert relay.count(client.get, "key") == (value, 1 if size <= ATTACHED else 2)


def test_a_small_inbox_is_used_again_and_again(start):
    daemon = start({"sessions.memory": "8M", "workers": 3})
    report = harness.kvbench(daemon.tcp, "--verify", "--keys", 50, "--value-size", "0-80K",
                             "--depth", 64, "--reads", 30, "--ops", 1000)
    assert report["ops"] == 1000 and report["errors"] == report["wrong"] == 0


@pytest.mark.parametrize("link, size", [("socket", IN_FRAMES), ("tcp", 5000), ("tcp", ATTACHED)])
def test_a_put_needs_no_turn_in_a_cache_that_uploads_have_filled(start, link, size):
    cache = start({"when_full": "evict", "memory": "16M"})
    with raw.RawShmClient(cache) as first, raw.RawShmClient(cache) as second, \
            pykvd.Client(getattr(cache, link)) as client:
        assert first.status_of(raw.reserve(14 << 20)) == raw.OK
        next(rest for rest in range(2 << 20, 0, -8 * KIB)
             if second.status_of(raw.reserve(rest)) == raw.OK)
        for n in range(200):
            client.put(f"key{n}", bytes([n]) * size)
            client.put(f"small{n}", b"")
            assert client.get(f"key{n - n % 3}") in (None, bytes([n - n % 3]) * size)
        assert cache.stats()["waits_in_line"] == 0 and cache.stats()["evictions"] > 0


class CarryingClient(raw_client.RawClient):
    def open(self, inbox=True):
        self.ask(raw_client.hello(features=FEATURE_CARRY))
        welcome = self.ask(bytes([raw_client.PROOF, 0]) + bytes(32))
        (self.session,) = struct.unpack_from("<Q", welcome, 34)
        assert self.ask(raw_client.open_lane())[-8:] == struct.pack("<II", IN_FRAMES, ATTACHED)
        self.sent = 0
        if inbox:
            assert self.ask(ask_for_inbox()) == ask_for_inbox()
        return self

    def send(self, payload):
        self.sent += 1
        self.link.sendall(raw_client.frame(payload, raw_client.WHOLE, self.sent, 0, self.session))

    def status_of(self, payload):
        self.send(payload)
        return self.receive()[0]


def ask_for_inbox():
    return struct.pack("<BI", CONTROL_INBOX, INBOX_SIZE)


def inbox_frame(offset, size):
    return raw_client.frame(struct.pack("<QII", offset, size, 0), FRAME_INBOX)


def attached_put(offset, size):
    return raw.op(raw.PUT, b"key", CARRY | raw.RANGE, struct.pack("<II", offset, size))


def test_a_put_reaches_only_its_own_inbox(start):
    daemon = start()
    early, client = CarryingClient.to(daemon).open(inbox=False), CarryingClient.to(daemon).open()
    with early.link, client.link:
        assert early.status_of(attached_put(0, 5000)) == raw.INVALID
        for offset in INBOX_SIZE - 4999, INBOX_SIZE, (1 << 32) - 1:
            assert client.status_of(attached_put(offset, 5000)) == raw.INVALID
        assert client.status_of(attached_put(0, ATTACHED + 1)) == TOO_LARGE
        assert daemon.stats()["keys"] == 0

        client.link.sendall(inbox_frame(INBOX_SIZE - 3, 3) + b"end")
        assert client.status_of(attached_put(INBOX_SIZE - 5000, 5000)) == raw.OK
    assert daemon.ctl("get", "key").stdout == bytes(4997) + b"end"


@pytest.mark.parametrize("inbox, message", [
    (False, inbox_frame(0, 1)), (True, inbox_frame(INBOX_SIZE - 1, 2)),
    (True, inbox_frame((1 << 64) - 1, 2)), (True, inbox_frame(0, 0)),
    (True, raw_client.frame(b"", FRAME_INBOX)), (True, raw_client.frame(ask_for_inbox()))
], ids=["none", "past the end", "wrapping", "empty", "no piece", "a second"])
def test_misusing_the_inbox_ends_the_session(start, inbox, message):
    client = CarryingClient.to(start()).open(inbox)
    with client.link:
        client.link.sendall(message)
        assert [payload[0] for payload in client.rest()] in ([], [raw_client.REFUSAL])


def test_a_client_that_reads_no_values_pins_few_and_stalls_only_itself(start):
    daemon = start()
    value = os.urandom(16 * KIB)
    daemon.ctl("put", "key", input=value)
    client = CarryingClient.to(daemon).open()
    with client.link:
        get = raw.op(raw.GET, b"key", CARRY | raw.NUMBER, struct.pack("<Q", 1 << 30))
        for _ in range(16):
            client.send(get * 250)
        harness.wait_until(lambda: daemon.stats()["pins"] > 0, "the socket to fill")
        assert daemon.ctl("get", "key").stdout == value
        assert daemon.stats()["pins"] <= MOST_ATTACHMENTS and daemon.stats()["gets"] < 4000
    harness.wait_until(lambda: daemon.stats()["pins"] == 0, "the pins to go")
