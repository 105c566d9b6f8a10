"""kvctl's commands, as scripts and people at a terminal use them."""

import json
import os
import random
import re
import resource
import signal
import stat
import subprocess
import time

import behaviour_suite
import harness
import pytest
from terminal import kvctl_on_terminal

COMMANDS = ("put get del exists touch incr stat keys clear stats dump load ping cluster doctor "
            "secret").split()


@pytest.fixture
def nowhere():
    return f"tcp://{harness.free_endpoint()}"


def describe(kvd, key):
    return json.loads(kvd.ctl("stat", key, "--json").stdout)


def test_help_names_every_command_and_each_has_examples():
    overview = harness.run("kvctl", "--help").stdout.decode()
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        text = harness.run("kvctl", command, "--help").stdout.decode()
        assert re.search(rf"Examples:\n  kvctl .*{command}", text)
    assert harness.run("kvctl", "help", "put").stdout == harness.run("kvctl", "-h", "put").stdout
    assert re.fullmatch(rb"kvctl \d+\.\d+\.\d+\n", harness.run("kvctl", "--version").stdout)


def test_wrong_usage_is_named_before_any_connection(nowhere):
    cases = [
        ([], "Usage:"),
        (["set", "k", "v"], 'did you mean "put"'),
        (["frobnicate"], "unknown command"),
        (["get"], "too few arguments"),
        (["put", "k", "two", "words"], 'unexpected argument "words"'),
        (["get", "k", "--ttl", "1"], "get does not take --ttl"),
        (["get", "--bogus"], 'unknown option "--bogus"'),
        (["get", "--\x1b[2J"], r'"--\x1b[2J"'),
        (["put", "k", "v", "--ttl"], "--ttl needs a value"),
        (["put", "k", "v", "--ttl", "soon"], "soon"),
        (["put", "k", "v", "--ttl", "-5"], "--ttl"),
        (["put", "k", "v", "--if-absent=1"], "takes no value"),
        (["put", "k", "v", "--if-absent", "--if-version", "1"], "exclude each other"),
        (["put", "k", "v", "--if-version", "-1"], "not a version"),
        (["put", "k", "v", "--if-version", str(2**64)], "not a version"),
        (["incr", "k", "1.5"], "not a whole number"),
        (["incr", "k", str(2**63)], "not a whole number"),
        (["touch", "k", "1y"], "1y"),
        (["get", ""], "1 to 512 bytes"),
        (["del", "k", "k" * 513], "1 to 512 bytes"),
        (["keys", "k" * 513], "at most 512 bytes"),
        (["get", "-e", r"a\q"], "backslash"),
        (["ping", "--timeout", "0"], "at least 1ms"),
        (["stats", "--count", "2"], "--watch"),
        (["clear"], "--yes"),
        (["ping", "-s", "http://localhost"], "not a kind of address"),
        (["clear", "--yes", "-s", ""], "empty"),
    ]
    for args, complaint in cases:
        result = harness.kvctl(nowhere, *args, status=2)
        assert complaint in result.stderr.decode() and not result.stdout, args


def test_absent_server_is_status_3_for_every_command(nowhere):
    for args in (["put", "k", "v"], ["put", "k"], ["get", "k"], ["del", "k"], ["exists", "k"],
                 ["touch", "k", "1"], ["incr", "k"], ["stat", "k"], ["keys"], ["clear", "-y"],
                 ["stats"], ["dump"], ["load"], ["ping"], ["cluster"]):
        result = harness.kvctl(nowhere, *args, status=3)
        assert nowhere.removeprefix("tcp://") in result.stderr.decode() and not result.stdout


def test_values_come_back_exactly(kvd):
    generator = random.Random(1)
    for size in (0, 1, 4096, 4097, 65536, 65537, 3 << 20):
        value = generator.randbytes(size)
        for address in (kvd.socket, kvd.tcp):
            assert harness.kvctl(address, "put", "k", input=value).stdout == b""
            assert harness.kvctl(address, "get", "k").stdout == value
    kvd.ctl("put", b"\xff\n", "", input=b"not read")
    assert kvd.ctl("get", b"\xff\n").stdout == b""


def test_options_go_anywhere_until_two_dashes(kvd):
    harness.run("kvctl", "--ttl=1h", "put", "a", f"-s{kvd.socket}", "1", "--timeout", "30s")
    assert describe(kvd, "a")["expires_at_ms"] > (time.time() + 3000) * 1000
    kvd.ctl("put", "--", "--ttl", "--")
    assert kvd.ctl("get", "--", "--ttl").stdout == b"--"
    assert harness.run("kvctl", "get", "a", env={"KVD_SERVER": kvd.socket}).stdout == b"1"


def test_misses_and_failed_conditions_are_status_1(kvd):
    for args in (["get", "k"], ["del", "k"], ["exists", "k"], ["stat", "k"], ["touch", "k", "1"],
                 ["put", "k", "v", "--if-version", "1"]):
        result = kvd.ctl(*args, status=1)
        assert b'"k"' in result.stderr and not result.stdout
        assert kvd.ctl(*args, "-q", status=1).stderr == b""
    kvd.ctl("put", "k", "first", "--if-absent")
    kvd.ctl("put", "k", "second", "--if-absent", status=1)
    version = re.search(rb"^version +(\d+)$", kvd.ctl("stat", "k").stdout, re.MULTILINE)[1]
    kvd.ctl("put", "k", "third", "--if-version", version)
    kvd.ctl("put", "k", "fourth", "--if-version", version, status=1)
    kvd.ctl("del", "k", "--if-version", version, status=1)
    assert kvd.ctl("get", "k").stdout == b"third"


def test_every_key_is_tried_though_one_is_missing(kvd):
    kvd.ctl("put", "a", "1")
    kvd.ctl("put", "c", "3")
    kvd.ctl("exists", "a", "c")
    assert kvd.ctl("exists", "a", "b", "c", status=1).stderr == b'kvctl: "b": no such key\n'
    kvd.ctl("del", "a", "b", "c", status=1)
    assert kvd.ctl("keys").stdout == b""


def test_incr_takes_negative_numbers_and_refuses_text(kvd):
    sums = [kvd.ctl("incr", "n", *by).stdout for by in ([], ["+9"], ["-15"], ["--", "-1"])]
    assert sums == [b"1\n", b"10\n", b"-5\n", b"-6\n"]
    kvd.ctl("incr", "n", -2**63, status=3)
    kvd.ctl("put", "word", "ten")
    assert b"number" in kvd.ctl("incr", "word", status=3).stderr


def test_touch_sets_and_lifts_the_expiry(kvd):
    kvd.ctl("put", "k", "12345")
    kvd.ctl("touch", "k", "2d")
    assert abs(describe(kvd, "k")["expires_at_ms"] / 1000 - time.time() - 2 * 86400) < 600
    assert re.search(rb"size +5\n.*expires +\d{4}-", kvd.ctl("stat", "k").stdout, re.DOTALL)
    kvd.ctl("touch", "k", "0")
    assert b"expires  never" in kvd.ctl("stat", "k").stdout
    kvd.ctl("touch", "k", "1ms")
    harness.wait_until(lambda: kvd.ctl("exists", "k", status=None).returncode == 1)


def test_keys_and_clear_follow_the_prefix(kvd):
    for key in ("a:1", "a:2\n", "b:1"):
        kvd.ctl("put", key, "v")
    assert sorted(kvd.ctl("keys", "a:", "--null").stdout.split(b"\0")) == [b"", b"a:1", b"a:2\n"]
    assert kvd.ctl("clear", "a:", "--yes").stdout == b"2\n"
    assert kvd.ctl("keys").stdout == b"b:1\n"


def test_a_pattern_that_finds_nothing_gets_a_hint(kvd):
    kvd.ctl("put", "sess:1", "v")
    for words, output in ((["keys"], b""), (["clear", "--yes"], b"0\n")):
        result = kvd.ctl(*words, "sess:*")
        assert result.stdout == output
        assert b'takes a prefix and not a pattern, such as "sess:"' in result.stderr
    assert b"without one" in kvd.ctl("keys", "*").stderr
    assert kvd.ctl("keys", "other:").stderr == b""
    kvd.ctl("put", "sess:*", "v")
    result = kvd.ctl("keys", "sess:*")
    assert (result.stdout, result.stderr) == (b"sess:*\n", b"")


def test_escapes_reach_any_key(kvd):
    key = bytes(range(256))
    kvd.ctl("put", "-e", "".join(f"\\x{byte:02X}" for byte in key), r"a\x00\n\\")
    assert kvd.ctl("keys").stdout == key + b"\n"
    shown = kvd.ctl("keys", "-e").stdout.removesuffix(b"\n")
    assert kvd.ctl("get", "-e", shown).stdout == rb"a\x00\n\\" + b"\n"


def test_terminal_is_sent_no_control_bytes(kvd):
    kvd.ctl("put", b"k\x1b[2J", input=b"caf\xc3\xa9\x1b]0;x\x07\n\xff")
    shown = kvctl_on_terminal(kvd.socket, "get", b"k\x1b[2J")
    assert shown == r"café\x1b]0;x\x07\n\xff".encode() + b"\n"
    assert kvctl_on_terminal(kvd.socket, "keys") == rb"k\x1b[2J" + b"\n"
    assert rb'"\x1b[H"' in kvctl_on_terminal(kvd.socket, "get", b"\x1b[H", status=1)
    long_text = "€".encode() * 5000
    kvd.ctl("put", "long", input=long_text)
    assert kvctl_on_terminal(kvd.socket, "get", "long") == long_text + b"\n"
    for command in ("dump", "load"):
        assert b"is a terminal" in kvctl_on_terminal(kvd.socket, command, status=2)


def test_clear_asks_on_a_terminal(kvd):
    kvd.ctl("put", "k", "v")
    for answer in (b"\n", b"n\n", b"yesterday\n", b"\x04"):
        assert b"Delete ALL keys" in kvctl_on_terminal(kvd.socket, "clear", typed=answer, status=1)
    kvd.ctl("exists", "k")
    assert kvctl_on_terminal(kvd.socket, "clear", "k", typed=b"y\n").endswith(b"[y/N] 1\n")
    kvd.ctl("exists", "k", status=1)


def test_failed_output_is_status_3(kvd):
    kvd.ctl("put", "k", "v")
    kvd.ctl("put", "large", input=bytes(1 << 20))
    with open("/dev/full", "wb") as full:
        for args in (["get", "k"], ["get", "large"], ["keys"], ["stats", "--json"], ["dump"],
                     ["stats", "--watch", "--interval", "1ms"], ["--help"]):
            errors = kvd.ctl(*args, stdout=full, status=3).stderr
            assert errors.count(b"No space left on device") == 1, args
    closed = kvd.ctl("get", "k", preexec_fn=lambda: os.close(1), status=3)
    assert b"cannot write to standard output" in closed.stderr


def test_unreadable_input_keeps_the_old_value(kvd):
    kvd.ctl("put", "k", "old")
    directory = os.open(kvd.dir, os.O_RDONLY)
    assert b"Is a directory" in kvd.ctl("put", "k", stdin=directory, status=3).stderr
    os.close(directory)
    kvd.ctl("put", "k", preexec_fn=lambda: os.close(0), status=3)
    assert kvd.ctl("get", "k").stdout == b"old"


def test_file_above_the_limit_is_refused_unread(nowhere, tmp_path):
    with open(tmp_path / "large", "w+b") as large:
        large.truncate((1 << 30) + 1)
        assert b"1 GiB" in harness.kvctl(nowhere, "put", "k", stdin=large, status=3).stderr
        assert large.tell() == 0


@pytest.mark.skipif(not harness.LONG, reason="needs 4 GiB of memory; set KVD_LONG=1")
@pytest.mark.unsanitized
def test_largest_value_comes_back_and_an_endless_pipe_is_refused(make_kvd, tmp_path):
    kvd = make_kvd({"memory": "1200M"})
    block = random.Random(2).randbytes(1 << 20)
    with open(tmp_path / "file", "w+b") as file, open(tmp_path / "copy", "wb") as copy:
        file.writelines(b"%08d" % number + block[8:] for number in range(1024))
        file.seek(0)
        kvd.ctl("put", "k", stdin=file, timeout=300)
        kvd.ctl("get", "k", stdout=copy, timeout=300)
    subprocess.run(["cmp", tmp_path / "file", tmp_path / "copy"], check=True)
    with open("/dev/zero", "rb") as endless:
        assert b"1 GiB" in kvd.ctl("put", "k", stdin=endless, status=3).stderr


def test_full_store_is_status_3(make_kvd):
    kvd = make_kvd({"memory": "16M", "workers": 1})
    assert b"memory" in kvd.ctl("put", "k", input=bytes(17 << 20), status=3).stderr


def test_stopped_daemon_times_out(kvd):
    behaviour_suite.pause(kvd)
    assert kvd.ctl("ping", "--timeout", "200ms", status=3).stderr


def test_stats_and_ping(kvd):
    kvd.ctl("put", "k", "v")
    figures = kvd.stats()
    assert {"keys", "ops", "evictions", "memory_used", "sessions"} <= figures.keys()
    assert (figures["keys"], figures["puts"], figures["nodes"]) == (1, 1, 1)
    assert re.search(rb"^keys +1$", kvd.ctl("stats").stdout, re.MULTILINE)
    assert b" over shm in " in kvd.ctl("ping").stdout
    assert b" over tcp in " in harness.kvctl(kvd.tcp, "ping").stdout


def test_watch_shows_rates_and_outlasts_a_restart(kvd):
    lines = kvd.ctl("stats", "--watch", "--interval", "10ms", "--count", 2).stdout.splitlines()
    assert len(lines) == 3 and lines[0].split()[0] == b"ops/s" and lines[1].split()[0] == b"0"

    command = [harness.program("kvctl"), "-s", kvd.socket, "stats", "-w", "--json",
               "--interval=20ms"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=harness.environment()) as watcher:
        def wait_for(condition):
            # Not wait_until(), whose pauses would let the lines pile up.
            deadline = time.monotonic() + harness.TIMEOUT
            while not condition(line := json.loads(watcher.stdout.readline())):
                assert time.monotonic() < deadline, line

        try:
            wait_for(lambda line: line["puts"] == 0)
            kvd.ctl("put", "k", "v")
            wait_for(lambda line: line["puts_per_s"] > 0)
            kvd.stop()
            wait_for(lambda line: line["nodes_down"] == 1)
            kvd.start()
            wait_for(lambda line: line["nodes_down"] == 0 and line["puts_per_s"] == 0)
        finally:
            watcher.kill()


def test_secret_is_new_private_and_never_overwritten(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for path in (first, second):
        assert harness.run("kvctl", "secret", path, umask=0).stdout == b""
    text = first.read_bytes()
    assert re.fullmatch(rb"[0-9a-f]{64}\n", text) and text != second.read_bytes()
    assert stat.S_IMODE(first.stat().st_mode) == 0o600
    assert b"exists" in harness.run("kvctl", "secret", first, status=3).stderr
    assert first.read_bytes() == text
    assert b"No such file" in harness.run("kvctl", "secret", tmp_path / "a/b", status=3).stderr


@pytest.mark.unsanitized
def test_secret_that_cannot_be_written_leaves_no_file(tmp_path):
    def allow_ten_bytes():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))

    harness.run("kvctl", "secret", tmp_path / "secret", preexec_fn=allow_ten_bytes, status=3)
    assert not (tmp_path / "secret").exists()
