"""Clients are refused before they take the descriptors, mappings or memory that kvd needs."""

import contextlib
import os
import re
import resource
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

import harness
import raw_client
import raw_shm_client as raw
from python_package import pykvd

LIMIT = 512
LARGE = bytes(100_000)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def kvd(make_kvd, tmp_path):
    settings = {name: harness.free_endpoint()
                for name in ("listen", "memcached.listen", "metrics.listen")}
    return make_kvd({**settings, "storage.dir": tmp_path / "data"},
                    wrapper=["prlimit", f"--nofile={LIMIT}"])


def connect(kvd, setting):
    host, port = kvd.settings[setting].split(":")
    return socket.create_connection((host, int(port)), harness.TIMEOUT)


def join_memcached(kvd, stack):
    """Each of these returns None if the client got in, and else what it was told."""
    link = stack.enter_context(connect(kvd, "memcached.listen"))
    link.sendall(b"version\r\n")
    answer = link.recv(100)
    return None if answer.startswith(b"VERSION") else answer


def shake_hands(ask):
    answer = ask(raw_client.hello())
    if answer[0] == raw_client.CHALLENGE:
        answer = ask(bytes([raw_client.PROOF, 0]) + bytes(32))
    return None if answer[0] == raw_client.WELCOME else answer


def join_tcp(kvd, stack):
    return shake_hands(raw_client.RawClient(stack.enter_context(connect(kvd, "listen"))).ask)


def join_shm(kvd, stack):
    link = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    link.settimeout(harness.TIMEOUT)
    link.connect(kvd.socket)
    return shake_hands(lambda message: link.send(message) and link.recv(8192))


def crowd(join, kvd, stack):
    """Adds clients until one is refused, and returns how many got in."""
    for count in range(LIMIT):
        if join(kvd, stack):
            return count
    raise AssertionError("nobody was refused")


def promised_clients(kvd):
    return int(re.findall(r"open files allows (\d+) clients", kvd.log())[-1])


def metric(kvd, name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{kvd.settings['metrics.listen']}/metrics") as page:
        return int(re.search(rf"^kvd_{name} (\d+)", page.read().decode(), re.M)[1])


def check_every_listener_refuses(kvd, stack):
    for address in kvd.socket, kvd.tcp:
        said = harness.kvctl(address, "ping", status=3).stderr.decode()
        assert f"limit of {LIMIT} open files" in said and "LimitNOFILE" in said
    assert join_memcached(kvd, stack) == b"ERROR Too many open connections\r\n"
    assert re.search(f"refused .*limit of {LIMIT} open files", kvd.log())


def check_own_work_goes_on(kvd, client):
    def overwrite_until_compacted():
        for _ in range(100):
            client.put("key", LARGE)
        return metric(kvd, "compactions_total") > 0

    harness.wait_until(overwrite_until_compacted, "a compaction")
    kvd.signal(signal.SIGHUP)
    kvd.wait_for_log("reloaded the settings")
    assert "error:" not in kvd.log() and "Too many open files" not in kvd.log()


@pytest.mark.parametrize("join", [join_shm, join_tcp, join_memcached])
def test_clients_are_refused_while_kvd_still_has_descriptors(kvd, stack, join):
    first = stack.enter_context(pykvd.Client(kvd.socket, timeout=harness.TIMEOUT))
    with contextlib.ExitStack() as others:
        assert 1 + crowd(join, kvd, others) == promised_clients(kvd) > LIMIT / 3
        check_every_listener_refuses(kvd, others)
        check_own_work_goes_on(kvd, first)
    harness.wait_until(lambda: kvd.ctl("get", "key", status=None).stdout == LARGE, "room again")


def test_silent_connections_make_way_and_are_told_why(kvd, stack):
    silent = [raw_client.RawClient(stack.enter_context(connect(kvd, "listen")))]
    for _ in range(promised_clients(kvd) - 1):
        assert not join_memcached(kvd, stack)
    for _ in range(100):
        stack.enter_context(connect(kvd, "listen"))
    assert b"open files" in silent[0].receive()
    harness.wait_until(lambda: harness.kvctl(kvd.tcp, "ping", status=None).returncode == 0)


def test_handshakes_and_sessions_together_leave_kvd_its_descriptors(kvd, stack):
    first = stack.enter_context(pykvd.Client(kvd.socket, timeout=harness.TIMEOUT))
    for _ in range(150):
        raw_client.RawClient(stack.enter_context(connect(kvd, "listen"))).ask(raw_client.hello())
    assert crowd(join_memcached, kvd, stack) < promised_clients(kvd) - 1
    check_every_listener_refuses(kvd, stack)
    check_own_work_goes_on(kvd, first)


def test_a_client_that_is_in_can_still_share_buffers(kvd, stack):
    client = stack.enter_context(raw.RawShmClient(kvd))
    crowd(join_tcp, kvd, stack)
    assert client.share(0, 4096) == raw.OK


@pytest.mark.parametrize("free", [0, 8], ids=["none is free", "only kvd's own are free"])
def test_a_buffer_with_no_descriptor_for_it_meets_a_limit(kvd, stack, free):
    client = stack.enter_context(raw.RawShmClient(kvd))
    assert client.share(0, 4096) == raw.OK
    used = set(map(int, os.listdir(f"/proc/{kvd.pid}/fd")))
    lowest = min(set(range(LIMIT)) - used)
    resource.prlimit(kvd.pid, resource.RLIMIT_NOFILE, (lowest + free, LIMIT))
    status = client.share(1, 4096)
    resource.prlimit(kvd.pid, resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
    assert status == raw.LIMIT and client.share(1, 4096) == raw.OK
    assert re.search("cannot use a buffer.*open files", kvd.log()) and "memfd" not in kvd.log()


def test_a_reload_takes_in_a_new_limit(kvd, stack):
    before = promised_clients(kvd)
    resource.prlimit(kvd.pid, resource.RLIMIT_NOFILE, (LIMIT - 100, LIMIT))
    kvd.signal(signal.SIGHUP)
    kvd.wait_for_log("reloaded the settings")
    assert crowd(join_tcp, kvd, stack) == promised_clients(kvd) < before


def test_a_very_low_limit_still_admits_a_client(make_kvd, tmp_path):
    kvd = make_kvd({"storage.dir": tmp_path}, wrapper=["prlimit", "--nofile=64"])
    assert "kvd itself may need" in kvd.log()
    kvd.ctl("put", "key", input=LARGE)
    assert kvd.ctl("get", "key").stdout == LARGE


def test_rings_and_buffers_leave_kvd_its_mappings(make_kvd, stack, tmp_path):
    (tmp_path / "limit").write_text("200\n")
    # Only this daemon reads the smaller number. The kernel's own limit stays as it is.
    wrapper = ["unshare", "-rm", "sh", "-c",
               'mount --bind "$0" /proc/sys/vm/max_map_count && exec "$@"', tmp_path / "limit"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode != 0:
        pytest.skip("no mount namespace in which to show kvd another vm.max_map_count")
    kvd = make_kvd({"listen": harness.free_endpoint()}, wrapper=wrapper)
    with raw.RawShmClient(kvd) as client:
        assert [client.share(key, 4096) for key in range(100)] == [raw.OK] * 99 + [raw.LIMIT]
        assert b"vm.max_map_count" in kvd.ctl("ping", status=3).stderr
        harness.kvctl(kvd.tcp, "put", "key", input=LARGE)
    harness.wait_until(lambda: kvd.ctl("get", "key", status=None).stdout == LARGE, "room again")


def test_sharing_untouched_buffers_makes_kvd_allocate_nothing(make_kvd):
    kvd = make_kvd()
    with raw.RawShmClient(kvd) as client:
        assert [client.share(key, 64 << 20) for key in range(4)] == [raw.OK] * 4
        status = Path(f"/proc/{kvd.pid}/status").read_text()
    assert int(re.search(r"RssShmem:\s+(\d+) kB", status)[1]) < 4096
