"""kvbench against real servers, and against one that lies."""

import json
import lzma
import random
import signal
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness


class Liar(socketserver.ThreadingTCPServer):
    """Speaks memcached's protocol, and answers each get with lie(key, every key's history)."""

    daemon_threads = True

    class Handler(socketserver.StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self):
            for line in self.rfile:
                verb, key, *rest = line.split()
                self.server.commands.append((verb, key))
                if verb == b"set":
                    value = self.rfile.read(int(rest[2]) + 2)[:-2]
                    self.server.histories.setdefault(key, []).append(value)
                    self.wfile.write(b"STORED\r\n")
                elif key in self.server.histories:
                    value = self.server.lie(key, self.server.histories)
                    self.wfile.write(b"VALUE %s 0 %d\r\n%s\r\nEND\r\n" % (key, len(value), value))
                else:
                    self.wfile.write(b"END\r\n")

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.address = f"memcached://127.0.0.1:{self.server_address[1]}"
        self.lie = lambda key, histories: histories[key][-1]
        self.histories = {}
        self.commands = []


@pytest.fixture
def liar():
    with Liar() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["shm", "tcp", "memcached"])
def target(request):
    if request.param == "memcached":
        return "memcached", "memcached://" + request.getfixturevalue("memcached").endpoint
    kvd = request.getfixturevalue("kvd")
    return request.param, kvd.socket if request.param == "shm" else kvd.tcp


def complaint(*args, status=2, **options):
    return harness.run("kvbench", *args, status=status, **options).stderr.decode()


def test_report_adds_up(target):
    transport, address = target
    report = harness.kvbench(address, "--keys", "1k", "--ops", 20000, "--reads", 75, "--verify",
                             "--threads", 3, "--connections", 2, "--depth", 33)
    assert report["transport"] == transport
    assert report["ops"] == report["gets"] + report["puts"] == 20000
    assert report["gets"] == pytest.approx(15000, abs=500)
    assert report["misses"] == report["errors"] == report["wrong"] == report["retransmits"] == 0
    assert report["ops_per_s"] * report["seconds"] == pytest.approx(20000)
    assert report["gb_per_s"] * report["seconds"] * 1e9 == pytest.approx(20000 * 32)
    assert report["ops_per_frame"] * report["counters"]["frames_sent"] == pytest.approx(20000)
    latency = report["latency_ns"]
    assert 0 < latency["p50"] <= latency["p99"] <= latency["p999"] <= latency["max"]


@pytest.mark.parametrize("style", [(), ("--meta",)])
def test_memcached_hits_and_misses_at_mixed_sizes(memcached, style):
    common = ("memcached://" + memcached.endpoint, "--value-size", "0-200K", "--verify", *style)
    harness.kvbench(*common, "--keys", 30, "--duration", 0)
    report = harness.kvbench(*common, "--keys", 50, "--no-load", "--reads", 100, "--dist",
                             "sequential", "--ops", 100)
    assert (report["ops"], report["misses"]) == (100, 40)


def test_keys_are_padded_numbers_and_the_server_counts_the_same(kvd):
    report = kvd.bench("--keys", 120, "--key-size", 3, "--value-size", 5, "--ops", 1000)
    assert (kvd.stats()["gets"], kvd.stats()["puts"]) == (report["gets"], report["puts"] + 120)
    assert sorted(kvd.ctl("keys").stdout.split()) == [b"%03d" % i for i in range(120)]
    assert len(kvd.ctl("get", "119").stdout) == 5

    report = kvd.bench("--keys", 200, "--key-size", 3, "--value-size", 5, "--no-load", "--reads",
                       100, "--dist", "sequential", "--ops", 200)
    assert report["misses"] == 80


def test_summary_is_readable_and_progress_goes_to_standard_error(kvd):
    result = harness.run("kvbench", "-s", kvd.socket, "--keys", 1000, "--ops", 1000)
    assert b"stored 1,000 keys" in result.stderr
    for part in (b"operations a second", b"p99.9", b"100.000%", b"####"):
        assert part in result.stdout


@pytest.mark.parametrize("workload, reads", zip("abcdf", (0.5, 0.95, 1, 0.95, 1)))
def test_ycsb_workloads(kvd, workload, reads):
    report = kvd.bench("--workload", workload, "--keys", 500, "--ops", 20000, "--threads", 2,
                       "--verify")
    assert (report["ops"], report["misses"]) == (20000, 0)
    assert report["gets"] / 20000 == pytest.approx(reads, abs=0.025)
    assert report["puts"] / 20000 == pytest.approx(0.5 if workload == "f" else 1 - reads, abs=0.025)
    assert kvd.stats()["keys"] == 500 + (report["puts"] if workload == "d" else 0)


def test_zipf_skews_reads_and_writes_alike_and_a_seed_repeats_a_run(liar):
    def commands():
        liar.commands.clear()
        harness.kvbench(liar.address, "--keys", 100, "--dist", "zipf:1", "--reads", 50, "--ops",
                        8000, "--no-load", "--seed", 7)
        return list(liar.commands)

    first = commands()
    expected = 4000 / sum(1 / rank for rank in range(1, 101))
    for verb in (b"get", b"set"):
        assert first.count((verb, b"0" * 16)) == pytest.approx(expected, rel=0.12)
    assert commands() == first


def test_with_a_rate_a_stall_counts_for_every_operation_that_was_due(liar):
    stalls = [0.4]

    def slow_once(key, histories):
        time.sleep(stalls.pop() if stalls else 0)
        return histories[key][-1]

    liar.lie = slow_once
    report = harness.kvbench(liar.address, "--keys", 1, "--reads", 100, "--rate", 1000, "--ops",
                             500, "--depth", 1)
    assert report["seconds"] >= 0.499
    assert report["latency_ns"]["p50"] >= 0.14e9


@pytest.mark.parametrize("sizes", ["0-20", "8-40K"])
def test_processes_that_share_keys_verify_clean(kvd, sizes):
    def run(address):
        return harness.kvbench(address, "--verify", "--keys", 10, "--value-size", sizes, "--reads",
                               50, "--threads", 2, "--depth", 16, "--ops", 4000)

    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(run, [kvd.socket, kvd.tcp, kvd.socket]))
    assert [(r["ops"], r["wrong"], r["misses"]) for r in reports] == [(4000, 0, 0)] * 3


def flip_last_bit(key, histories):
    value = histories[key][-1]
    return value[:-1] + bytes([value[-1] ^ 1])


@pytest.mark.parametrize("lie, sizes, cause", [
    (flip_last_bit, "33", "wrong from byte 32 of 33"),
    (flip_last_bit, "1", "wrong from byte 0 of 1"),
    (lambda key, histories: histories[min(histories)][-1], "32", "wrong from byte"),
    (lambda key, histories: histories[key][-1][:-1], "16-64", "key 0"),
    (lambda key, histories: b"", "32", "fewer than --value-size"),
    (lambda key, histories: histories[key][-1][:16] + histories[key][0][16:], "32", "byte 1"),
    (lambda key, histories: histories[key][-2:][0], "32", "back in time"),
], ids=["flipped", "tiny", "misplaced", "cut", "empty", "torn", "stale"])
def test_verify_catches_a_lie(liar, lie, sizes, cause):
    liar.lie = lie
    result = harness.run("kvbench", "-s", liar.address, "--json", "--verify", "--keys", 20,
                         "--reads", 50, "--ops", 500, "--value-size", sizes, status=1)
    assert json.loads(result.stdout)["wrong"] > 0
    assert cause in result.stderr.decode()


def test_a_later_run_verifies_what_an_earlier_one_stored(kvd):
    kvd.bench("--keys", 50, "--duration", 0)
    read_back = ("--keys", 50, "--no-load", "--verify", "--reads", 100, "--dist", "sequential",
                 "--ops", 50)
    assert kvd.bench(*read_back)["wrong"] == 0
    kvd.ctl("put", "%016d" % 7, "x" * 32)
    assert kvd.bench(*read_back, status=1)["wrong"] == 1


@pytest.mark.parametrize("depth", [1, 256])
def test_trace_misses_each_key_once_at_any_depth(target, depth):
    chance = random.Random(1)
    keys = [b"k%d" % int(chance.paretovariate(0.4)) for _ in range(1000)]
    report = harness.kvbench(target[1], "--trace", "-", "--depth", depth, "--verify",
                             input=b"\n".join(keys))
    assert (report["ops"], report["misses"], report["puts"]) == (1000, *[len(set(keys))] * 2)


@pytest.mark.parametrize("text", [
    b"a\nb\na\n", b"a\r\nb\r\na\r\n", b"a\rb\ra", b"\xef\xbb\xbfa\nb\na", b"\n a \n\t\n\nb\na\n\n",
    b"a\n\xef\xbb\xbfb\na"])
def test_trace_as_people_save_it(liar, tmp_path, text):
    (tmp_path / "trace").write_bytes(text)
    harness.kvbench(liar.address, "--trace", tmp_path / "trace")
    assert b", ".join(map(b" ".join, liar.commands)) == b"get a, set a, get b, set b, get a"


@pytest.mark.parametrize("text, cause", [
    (b"a\n\n" + b"x" * 513, "standard input:3: a key has at most 512 bytes"),
    (b"\n", "holds no keys"),
    (lzma.compress(b"a\n"), "xzcat"),
    ("a\n".encode("utf-16"), "iconv"),
    ("a\n".encode("utf-16-le"), ":1: a NUL byte"),
], ids=["long", "empty", "xz", "utf-16", "binary"])
def test_bad_trace_is_named(liar, text, cause):
    assert cause in complaint("-s", liar.address, "--trace", "-", input=text)


def test_sweep_covers_each_size_and_cleans_up(kvd):
    report = kvd.bench("--sweep", "--value-size", "1K-1M", "--keys", 4, "--ops", 20, "--verify")
    assert [row["value_size"] for row in report["sweep"]] == [1024 * 4**i for i in range(6)]
    for row in report["sweep"]:
        assert (row["get"]["gets"], row["get"]["misses"], row["put"]["puts"]) == (20, 0, 20)
    assert report["ops"] == 240
    assert kvd.stats()["keys"] == 0


@pytest.mark.parametrize("buffers", ["host", "heap", "gpu"])
def test_values_in_each_kind_of_buffer(make_kvd, buffers):
    driver = harness.BUILD / "tests" / "fake_cuda"
    if buffers == "gpu" and not (driver / "libcuda.so.1").exists():
        pytest.skip("the stand-in driver needs the CUDA headers")
    env = {"LD_LIBRARY_PATH": driver}
    report = make_kvd(env=env).bench("--buffers", buffers, "--value-size", "1-300K", "--keys", 20,
                                     "--reads", 50, "--ops", 300, "--verify", env=env)
    assert (report["ops"], report["misses"], report["wrong"]) == (300, 0, 0)


def test_full_store_during_the_load_says_what_to_do(make_kvd):
    kvd = make_kvd({"memory": "16M"})
    result = harness.run("kvbench", "-s", kvd.socket, "--json", "--value-size", 500, status=3)
    assert json.loads(result.stdout)["errors"] > 0
    assert b"Lower --keys" in result.stderr and b"memory=" in result.stderr


def start_long_run(address, *args):
    return subprocess.Popen([harness.program("kvbench"), "-s", address, "--json", "--keys", "10",
                             *args], stdout=subprocess.PIPE, stderr=subprocess.PIPE,
                            env=harness.environment())


def test_idle_sessions_stay_open_and_an_interrupt_still_reports(kvd):
    with start_long_run(kvd.socket, "--duration", "60s", "--rate", "100", "--idle-sessions",
                        "20") as client:
        harness.wait_until(lambda: kvd.stats()["hits"] > 0)
        assert kvd.stats()["sessions"] >= 21 and kvd.stats()["misses"] == 20
        client.send_signal(signal.SIGINT)
        report = json.loads(client.communicate(timeout=harness.TIMEOUT)[0])
    assert client.returncode == 0 and report["ops"] > 0


def test_an_interrupted_sweep_still_deletes_its_keys(kvd):
    with start_long_run(kvd.socket, "--sweep", "--keys", "200K", "--duration", "60s") as client:
        harness.wait_until(lambda: kvd.stats()["hits"] > 0)
        client.send_signal(signal.SIGINT)
        client.communicate(timeout=harness.TIMEOUT)
    assert client.returncode == 0 and kvd.stats()["keys"] == 0


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_errors_are_counted_when_the_server_dies_or_hangs(memcached, fate):
    with start_long_run("memcached://" + memcached.endpoint, "--ops", "10M", "--timeout", "1s",
                        "--connections", "2") as client:
        assert b"stor" in client.stderr.readline()
        memcached.signal(fate)
        out, err = client.communicate(timeout=harness.TIMEOUT)
    assert client.returncode in (1, 3)
    assert json.loads(out)["first_error"].encode() in err


def test_secret_file(make_kvd, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("sixteen bytes or more")
    secret.chmod(0o600)
    kvd = make_kvd({"listen": harness.free_endpoint(), "auth.secret_file": secret})
    assert "secret" in complaint("-s", kvd.tcp, status=3)
    assert harness.kvbench(kvd.tcp, "--secret-file", secret, "--keys", 9, "--ops", 9)["ops"] == 9


@pytest.mark.parametrize("scheme", ["tcp", "memcached"])
def test_closed_port_cannot_run(scheme):
    endpoint = harness.free_endpoint()
    assert endpoint in complaint("-s", f"{scheme}://{endpoint}", status=3)


@pytest.mark.parametrize("arguments, cause", [
    ("--keys 0", "--keys"), ("--keys 1001 --key-size 3", "--key-size"), ("--keys", "needs a value"),
    ("--value-size 9-3", "--value-size"), ("--value-size 2G", "1073741824"),
    ("--reads 101", "--reads"), ("--reads nan", "--reads"), ("--dist zipf:x", "--dist"),
    ("--workload e", "scans"), ("--workload a --reads 5", "do not go together"),
    ("--depth 2 --connections 3", "--depth"), ("--duration soon", "--duration"),
    ("--cpus 1023", "CPU 1023"), ("--frobnicate", "--frobnicate"), ("host", "after -s"),
    ("--trace /nonexistent", "cannot open"),
])
def test_wrong_usage_names_the_cause(tmp_path, arguments, cause):
    assert cause in complaint("-s", tmp_path / "none.sock", *arguments.split())
