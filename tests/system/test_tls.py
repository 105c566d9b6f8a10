"""tls://, against relays that listen, alter, splice and strip, and clients that never finish."""

import contextlib
import json
import random
import ssl
import subprocess
from pathlib import Path

import pytest

import harness
import raw_client as wire
import releases
from clusters import SECRET, secret_file
from managed import Load
from python_package import pykvd
from relay import Capture, Relay, both_ways

KEY, VALUE = b"a-telling-key", b"a telling value."


@pytest.fixture
def secret(tmp_path):
    return secret_file(tmp_path)


@pytest.fixture
def node(make_kvd, secret):
    return make_kvd({"listen": harness.free_endpoint(), "rdma.enable": False,
                     "auth.secret_file": secret})


def unchecked_client_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@pytest.mark.parametrize("scheme, is_readable", [("tcp", True), ("tls", False)])
def test_a_capture_holds_no_key_or_value(node, secret, scheme, is_readable):
    with Capture(node.settings["listen"]) as capture, \
            pykvd.Client(f"{scheme}://{capture.endpoint}", secret_file=secret) as client:
        for count in (1, 300, 5000, 200_000):
            client.put(KEY, VALUE * count)
            assert client.get(KEY) == VALUE * count
        assert list(client.keys()) == [KEY] and client.transport == scheme
        assert node.stats()["sessions_tls"] == (not is_readable)
    assert len(capture.seen) > 6_000_000
    assert (KEY in capture.seen, VALUE in capture.seen) == (is_readable, is_readable)


@pytest.mark.parametrize("load", ["--keys 2000 --value-size 0-600 --ops 100K",
                                  "--keys 40 --value-size 1K-300K --ops 3000 --depth 32",
                                  "--keys 4 --value-size 1M-6M --ops 60 --buffers heap"])
def test_a_verified_load(node, secret, load):
    report = harness.kvbench(node.tls, "--secret-file", secret, "-q", "--verify", "--reads", 50,
                             *load.split())
    assert report["errors"] == 0 and report["transport"] == "tls"


@pytest.mark.parametrize("direction", ["upward", "downward"])
@pytest.mark.parametrize("after", [0, 20_000])
def test_an_altered_byte_ends_the_session(node, secret, direction, after):
    left = None

    def alter(data):
        nonlocal left
        if left is None:
            return data
        at, left = left, left - len(data)
        if left >= 0:
            return data
        left = None
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1:]

    with Relay(node.settings["listen"], both_ways(**{direction: alter})) as relay, \
            pykvd.Client(f"tls://{relay.endpoint}", secret_file=secret) as client:
        client.put(KEY, VALUE * 4000)
        left = after + 10
        with pytest.raises(pykvd.Error):
            client.put(KEY, bytes(64000)) if direction == "upward" else client.get(KEY)
        assert client.get(KEY) == VALUE * 4000 and client.client_stats()["reconnects"] == 1


def test_records_from_another_session_end_it(node, secret):
    servers, splicing = [], False

    def serve(client, server):
        def divert(data):
            if splicing and server is servers[0]:
                servers[1].sendall(data)
                return b""
            return data

        servers.append(server)
        both_ways(divert)(client, server)

    with Relay(node.settings["listen"], serve) as relay, contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(pykvd.Client(
            f"tls://{relay.endpoint}", secret_file=secret, timeout=1)) for _ in range(2))
        for client in (first, second):
            client.put(KEY, VALUE)
        splicing = True
        with pytest.raises(pykvd.Timeout):
            first.put(KEY, b"spliced")
        node.wait_for_log("TLS session was damaged")
        assert second.get(KEY) == VALUE and second.client_stats()["reconnects"] == 1


@pytest.mark.parametrize("onward", ["in the clear", "in another channel"])
def test_a_relay_that_ends_the_clients_channel_gets_no_session(node, secret, tmp_path, onward):
    pem = tmp_path / "relay.pem"
    subprocess.run(["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=kvd",
                    "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    answers = []

    def serve(client, server):
        with context.wrap_socket(client.dup(), server_side=True) as near, server.dup() as far:
            with far if onward == "in the clear" else \
                    unchecked_client_context().wrap_socket(far) as onward_link:
                ends = wire.RawClient(near), wire.RawClient(onward_link)
                for _ in range(2):
                    answers.append(ends[1].ask(ends[0].receive()))
                    near.sendall(wire.frame(answers[-1]))

    with Relay(node.settings["listen"], serve) as relay:
        harness.kvctl(f"tls://{relay.endpoint}", "put", KEY, VALUE, "--secret-file", secret,
                      status=3)
    assert [answer[0] for answer in answers] == [wire.CHALLENGE, wire.REFUSAL]
    node.ctl("exists", KEY, status=1)


def test_it_never_falls_back(kvd, node, secret):
    with Capture(kvd.settings["listen"]) as capture:
        errors = harness.kvctl(f"tls://{capture.endpoint}", "ping", "--secret-file", secret,
                               status=3).stderr
    assert b"auth.secret_file" in errors and wire.MAGIC not in capture.seen
    assert b"TLS needs a secret" in harness.kvctl(node.tls, "ping", status=3).stderr


def client_hello():
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        unchecked_client_context().wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    return outgoing.read()


def test_stalled_and_junk_handshakes_keep_nobody_waiting(node, secret):
    generator, hello = random.Random(20), client_hello()
    starts = [hello[:generator.randrange(1, len(hello))] for _ in range(100)] + [hello] * 100
    starts += [b"\x16\x03\x01" + generator.randbytes(generator.randrange(400)) for _ in range(100)]
    starts += [hello + generator.randbytes(100) for _ in range(50)]
    generator.shuffle(starts)
    with pykvd.Client(node.tls, secret_file=secret) as early, contextlib.ExitStack() as stack:
        for data in starts:
            stack.enter_context(wire.RawClient.to(node).link).sendall(data)
            early.put(KEY, VALUE)
        # None of them has reached its 10 seconds by now, so these have not waited for any.
        for address in (node.tls, node.tcp):
            assert harness.kvctl(address, "get", KEY, "--secret-file", secret, "--timeout",
                                 "5s").stdout == VALUE
        assert early.client_stats()["reconnects"] == 0
        node.restart()


def test_a_stranger_cannot_make_a_node_work_hard(node):
    def s_client(*options, feed=()):
        command = ["openssl", "s_client", "-connect", node.settings["listen"], *options]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL,
                              stderr=subprocess.DEVNULL, bufsize=0) as client:
            with contextlib.suppress(BrokenPipeError):
                for line in feed:
                    client.stdin.write(line)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        client.wait(0.05)

    s_client("-groups", "ffdhe8192")
    node.wait_for_log("no suitable key share")
    s_client(feed=[b"k\n"] * 100)
    node.wait_for_log("far more TLS messages")

    # A frame that has not ended, in records of one byte.
    with unchecked_client_context().wrap_socket(wire.RawClient.to(node).link) as link, \
            contextlib.suppress(OSError):
        for byte in wire.frame(bytes(8000))[:-1]:
            link.sendall(bytes([byte]))
    harness.wait_until(lambda: node.log().count("far more TLS messages") == 2, timeout=9)


def cpu_ns(pid, name):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks
               if (task / "comm").read_text().strip() == name)


def test_handshakes_run_off_the_workers_and_take_only_tls_1_3(node):
    before = cpu_ns(node.pid, "kvd-tls")
    context = unchecked_client_context()
    with context.wrap_socket(wire.RawClient.to(node).link) as link:
        assert link.version() == "TLSv1.3"
        # This proof is not bound to the channel.
        assert wire.RawClient(link).shake_hands(SECRET)[0] == wire.REFUSAL
    assert cpu_ns(node.pid, "kvd-tls") > before
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        context.wrap_socket(wire.RawClient.to(node).link)


def test_where_it_is_required_others_are_told_why(node, secret):
    node.settings["tls.required"] = True
    node.restart()
    env = {"KVD_SECRET_FILE": secret}
    assert b"requires TLS" in harness.kvctl(node.tcp, "ping", env=env, status=3).stderr
    for address in (node.tls, node.settings["listen"]):
        assert b"tls" in harness.kvctl(address, "ping", env=env).stdout
        harness.run("kvctl", "doctor", address, env=env)
    node.ctl("ping")
    with wire.RawClient.to(node).link as link:
        assert b"requires TLS" in wire.RawClient(link).shake_hands(SECRET)


@pytest.mark.parametrize("version", releases.COMMITS)
def test_a_released_client_works_unless_it_is_required(node, secret, version):
    old = releases.build_of(version) / "bin" / "kvctl"
    words = (old, "-s", node.tcp, "--secret-file", secret, "put", KEY, VALUE)
    harness.run(*words)
    node.settings["tls.required"] = True
    node.restart()
    assert b"requires TLS" in harness.run(*words, status=3).stderr


@pytest.mark.parametrize("others", [{"tls.required": True}, {"tls.required": False}])
def test_nothing_passes_between_nodes_in_the_clear(make_managed, others):
    cluster = make_managed(settings=others)
    listen = harness.free_endpoint()
    with Capture(listen) as capture:
        cluster.add("a", {"listen": listen, "advertise": capture.endpoint, "tls.required": True})
        cluster.start("ab")
        with Load(cluster, sizes=(200, 70_000)) as load:
            load.advance()
        sessions = json.loads(cluster.ctl("clients", "--json").stdout)
        for node in cluster.nodes.values():
            node.stop()
    assert {each["link"] for each in sessions if each["member"]} == {"tls"}
    assert len(capture.seen) > 1_000_000 and b"key-" not in capture.seen
