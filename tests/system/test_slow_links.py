"""Over TCP, the timeout is time without progress. tests/guest has the same for RDMA."""

import contextlib
import os
import socket
import threading
import time

import pytest

import behaviour_suite
import harness
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

TIMEOUT = 1.5
SIZE = 2 << 20  # One move, so no reply comes until it has all crossed.
STEP, PAUSE = 8192, 0.016  # That takes at least 4 seconds.


class SlowLink:
    """Relays one connection to a daemon on loopback, slowly, and only while .flowing is set."""

    def __init__(self, daemon):
        host, port = daemon.settings["listen"].rsplit(":", 1)
        self.listener, self.far = socket.socket(), socket.socket()
        for end in (self.listener, self.far):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * STEP)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        self.listener.bind(("127.0.0.1", 0))
        self.listener.listen()
        self.far.connect((host, int(port)))
        self.address = "tcp://127.0.0.1:%d" % self.listener.getsockname()[1]
        self.pause = PAUSE
        self.flowing = threading.Event()
        self.flowing.set()
        self.thread = threading.Thread(target=self._serve)
        self.thread.start()

    def _relay(self, source, sink):
        with contextlib.suppress(OSError):
            while self.flowing.wait() and (data := source.recv(STEP)):
                sink.sendall(data)
                time.sleep(self.pause * len(data) / STEP)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _serve(self):
        with contextlib.suppress(OSError), self.listener.accept()[0] as near:
            back = threading.Thread(target=self._relay, args=(self.far, near))
            back.start()
            self._relay(near, self.far)
            back.join()

    def close(self):
        self.flowing.set()
        for end in (self.listener, self.far):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.thread.join()
        self.listener.close()
        self.far.close()


@pytest.fixture
def daemon(make_kvd):
    return make_kvd({"listen": harness.free_endpoint(), "rdma.enable": False})


@pytest.fixture
def link(daemon):
    with contextlib.closing(SlowLink(daemon)) as opened:
        yield opened


@pytest.fixture
def client(link):
    with pykvd.Client(link.address, timeout=TIMEOUT) as opened:
        yield opened


def test_a_value_may_take_longer_than_the_timeout_each_way(client):
    value, buffer = os.urandom(SIZE), client.allocate(SIZE)
    view = memoryview(buffer)
    view[:] = value
    client.put("key", buffer)
    view[:] = bytes(SIZE)
    assert client.get_into("key", buffer) == SIZE and view == value
    view.release()


def test_other_workers_keys_wait_behind_a_value_without_timing_out(client, daemon):
    items = {"large": client.allocate(SIZE), **{f"key{n}": bytes(4000) for n in range(200)}}
    client.put_many(items)
    assert daemon.stats()["keys"] == len(items)


def test_values_that_share_a_frame_may_take_longer_than_the_timeout_each_way(client, link):
    items = {f"key{n}": os.urandom(64 << 10) for n in range(4)}
    link.pause *= 4
    client.put_many(items)
    assert client.get_many(list(items)) == list(items.values())


def test_a_link_that_stops_in_the_middle_of_a_value_times_out(client, link, daemon):
    stop = threading.Timer(TIMEOUT / 2, link.flowing.clear)
    stop.start()
    with pytest.raises(pykvd.Timeout):
        client.put("key", client.allocate(SIZE))
    stop.join()
    assert daemon.stats()["keys"] == 0


def test_bytes_that_only_reach_a_stopped_daemons_socket_are_no_progress(daemon):
    with pykvd.Client(daemon.tcp, timeout=TIMEOUT) as client:
        client.put_many({f"key{n}": b"" for n in range(20)})
        behaviour_suite.pause(daemon)
        with pytest.raises(pykvd.Timeout) as caught:
            client.get_many([f"key{n}" for n in range(5000)])
        assert "effect" not in str(caught.value) and "write" not in str(caught.value)
