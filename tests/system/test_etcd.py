"""The daemon's client of etcd, against the real one and against servers that misbehave."""

import base64
import contextlib
import http.server
import json
import signal
import subprocess
import threading

import pytest

import harness
from etcd_server import Authority

ABSENT = '{"header": {}}'
SWAPPED = '{"header": {}, "succeeded": true}'


class Caller:
    """Each call returns the outcome, and the value or the message."""

    def __init__(self, process):
        self.process = process

    def swap(self, wanted, expected=""):
        print(f"{wanted},{expected}", file=self.process.stdin, flush=True)
        return tuple(self.process.stdout.readline().rstrip("\n").split("\t"))

    def read(self):
        return self.swap("")


@pytest.fixture
def connect():
    processes = []

    def connect(settings, env=None):
        options = [f"{name}={value}" for name, value in settings.items() if value is not None]
        processes.append(subprocess.Popen(
            [harness.BUILD / "tests/etcd_caller", "listen=127.0.0.1", *options], text=True,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=harness.environment(env)))
        return Caller(processes[-1])

    yield connect
    for process in processes:
        process.communicate(timeout=harness.TIMEOUT)
        assert process.returncode == 0


@pytest.fixture
def pretend():
    """pretend(*replies) gives the URL of a server that sends each (status, body) in turn.

    For a reply of None it closes the connection, and after the last reply it stops listening.
    """
    with contextlib.ExitStack() as stack:
        def pretend(*replies):
            left = list(replies)

            class Handler(http.server.BaseHTTPRequestHandler):
                protocol_version = "HTTP/1.1"

                def do_POST(self):
                    self.rfile.read(int(self.headers["Content-Length"]))
                    reply = left.pop(0)
                    if not left:
                        server.server_close()
                    self.close_connection = not left or reply is None
                    if reply:
                        self.send_response(reply[0])
                        self.send_header("Content-Length", len(reply[1]))
                        self.end_headers()
                        with contextlib.suppress(ConnectionError):
                            self.wfile.write(reply[1].encode())

            def serve():
                while left:
                    server.handle_request()

            server = stack.enter_context(
                http.server.HTTPServer(("127.0.0.1", harness.free_port()), Handler))
            threading.Thread(target=serve, daemon=True).start()
            return f"http://127.0.0.1:{server.server_port}"

        yield pretend


def fails(result, outcome, *words):
    assert result[0] == outcome and all(word in result[1] for word in words), result


def test_a_swap_takes_effect_only_on_its_condition(etcd, connect):
    caller = connect(etcd.settings)
    large = "x" * (192 << 10)
    assert caller.read() == ("read", "")
    assert caller.swap("new", "old") == ("read", "")
    assert caller.swap("first") == ("swapped", "")
    assert caller.swap("second") == ("read", "first")
    assert caller.swap("second", "other") == ("read", "first")
    assert etcd.get() == b"first"
    assert caller.swap(large, "first") == ("swapped", "")
    assert caller.swap(large + "y", large) == ("swapped", "")
    assert caller.read() == ("read", large + "y")
    assert connect({**etcd.settings, "cluster.name": "other"}).read() == ("read", "")
    etcd.put(b"")
    assert caller.read() == ("read", "\0")


def test_servers_that_are_down_are_passed_over_and_so_are_proxies(etcd, connect):
    down = f"http://{harness.free_endpoint()}"
    caller = connect({"cluster.etcd": f"{down},{etcd.url}"},
                     env={"http_proxy": down, "ALL_PROXY": down, "no_proxy": "", "NO_PROXY": ""})
    assert caller.swap("first") == ("swapped", "")
    etcd.kill()
    fails(caller.read(), "not done", "etcd at http://", "start etcd, or correct cluster.etcd")
    fails(caller.swap("second", "first"), "not done")
    etcd.start()
    assert caller.read() == ("read", "first")


def test_a_swap_that_gets_no_answer_is_unknown(etcd, connect):
    caller = connect(etcd.settings)
    assert caller.swap("first") == ("swapped", "")
    etcd.signal(signal.SIGSTOP)
    fails(caller.swap("second", "first"), "unknown", "does not answer", "timed out")
    etcd.signal(signal.SIGCONT)
    assert caller.swap("second", "first") in [("swapped", ""), ("read", "second")]


@pytest.mark.unsanitized
def test_a_slow_etcd_is_given_more_time(etcd, connect):
    caller = connect(etcd.settings)
    etcd.signal(signal.SIGSTOP)
    fails(caller.read(), "not done", "timed out")
    threading.Timer(2.2, etcd.signal, [signal.SIGCONT]).start()
    assert caller.read() == ("read", "")


def test_a_swap_that_was_sent_before_a_refused_connection_is_unknown(pretend, connect):
    urls = pretend((200, ABSENT), None), pretend((200, SWAPPED))
    caller = connect({"cluster.etcd": ",".join(urls)})
    assert caller.read() == ("read", "")
    fails(caller.swap("first"), "unknown")
    assert caller.swap("first") == ("swapped", "")


@pytest.mark.parametrize("found, outcome", [("first", "swapped"), ("later", "unknown")])
def test_a_swap_that_was_sent_twice_may_have_landed_the_first_time(pretend, connect, found,
                                                                   outcome):
    kvs = [{"value": base64.b64encode(found.encode()).decode()}]
    refused = json.dumps({"header": {}, "responses": [{"response_range": {"kvs": kvs}}]})
    caller = connect({"cluster.etcd": pretend((200, ABSENT), None, (200, refused))})
    assert caller.read() == ("read", "")
    assert caller.swap("first")[0] == outcome


@pytest.mark.parametrize("status, body, outcome, said", [
    (200, "{}", "unknown", "no reply of etcd's"),
    (200, "[" * 100000, "unknown", "no reply of etcd's"),
    (200, " " * (5 << 20), "unknown", "more than 4 MiB"),
    (200, ABSENT, "unknown", "no result"),
    (200, '{"header": {}, "responses": [{"response_range": {"kvs": [{"value": "?"}]}}]}',
     "unknown", "not base64"),
    (404, "404 page not found", "not done", "enable-grpc-gateway"),
    (502, "", "unknown", "HTTP status 502"),
    (503, '{"code": 14, "message": "etcdserver: no leader"}', "not done", "most of etcd's members"),
    (503, '{"code": 14, "message": "etcdserver: request timed out\\n"}', "unknown", "out\\n"),
], ids=lambda value: str(value)[:24])
def test_an_odd_reply_is_a_failure_with_a_cause(pretend, connect, status, body, outcome, said):
    fails(connect({"cluster.etcd": pretend((status, body))}).swap("first"), outcome, said)


def test_a_full_quota_is_named_and_each_outcome_is_true(make_etcd, connect):
    etcd = make_etcd("--quota-backend-bytes", 2 << 20)
    caller, value = connect(etcd.settings), ""
    for number in range(1000):
        wanted = str(number).ljust(100_000, "x")
        if (result := caller.swap(wanted, value))[0] != "swapped":
            break
        value = wanted
    fails(result, "not done", "quota is full", "etcdctl compact")
    assert etcd.get() == value.encode()
    assert caller.read() == ("read", value)


def test_a_token_from_before_etcd_lost_its_data_is_given_up(etcd, connect):
    # The token is then from further on in etcd's log than the new etcd gets.
    for _ in range(10):
        etcd.put("value", key="other")
    etcd.require_users()
    caller = connect(etcd.settings)
    assert caller.swap("first") == ("swapped", "")
    etcd.lose_data()
    etcd.start().require_users()
    caller.read()
    assert caller.read() == ("read", "")


def test_tls_with_users(make_etcd, connect, tmp_path):
    authority, stranger = Authority(tmp_path), Authority(tmp_path, "stranger")
    etcd = make_etcd(authority=authority)

    def denied(changes, *words):
        fails(connect({**etcd.settings, **changes}).swap("other", "first"), "not done",
              "access denied", *words)

    def showing(pem, key):
        return {"cluster.etcd_cert": pem, "cluster.etcd_key": key}

    assert connect(etcd.settings).swap("first") == ("swapped", "")
    denied({"cluster.etcd_ca": stranger.pem}, "set cluster.etcd_ca")
    denied({"cluster.etcd_ca": None}, "set cluster.etcd_ca")
    denied({"cluster.etcd_key": stranger.key}, "a pair of PEM files")
    fails(connect({**etcd.settings, **showing(None, None)}).read(), "not done", "cluster.etcd_cert")
    fails(connect({"cluster.etcd": etcd.url.replace("https", "http")}).read(), "not done",
          "https://")

    etcd.require_users()
    (tmp_path / "wrong").write_text("wrong")
    denied({"cluster.etcd_password_file": tmp_path / "wrong"}, 'refuses the user "kvd"')
    denied({"cluster.etcd_user": None, "cluster.etcd_password_file": None}, "cluster.etcd_user")
    denied({"cluster.name": "other"}, "/kvd/other/map", "readwrite")
    denied(showing(*authority.issue("named", "/CN=kvd")), "Common Name")

    caller = connect(etcd.settings)
    assert caller.swap("second", "first") == ("swapped", "")
    # A user's tokens end when its password is set.
    etcd.call("auth/user/changepw", name="kvd", password="kvd's \"password\"")
    assert caller.swap("third", "second") == ("swapped", "")
