"""kvbench --prefix and --clean, over kvd's own protocol and memcached's."""

import json
import signal
import subprocess

import pytest

import harness
import memcached_client

PREFIX = "a-bench:"
REAL = {b"0000000000000001", b"a-bench:real", b"x"}


@pytest.fixture(params=["native", "memcached"])
def store(request, make_kvd):
    """A kvd that holds real keys, with the address for kvbench in .address."""
    kvd = memcached_client.serve(make_kvd, {"memory": "32M"})
    kvd.address = kvd.socket if request.param == "native" else f"memcached://127.0.0.1:{kvd.port}"
    for key in REAL:
        kvd.ctl("put", key, "real")
    return kvd


def added_keys(store):
    """The keys beside the real ones, which must be as they were."""
    assert [store.ctl("get", key).stdout for key in REAL] == [b"real"] * len(REAL)
    return set(store.ctl("keys").stdout.split()) - REAL


def bench(store, *args, **options):
    return harness.kvbench(store.address, "--prefix", PREFIX, *args, **options)


@pytest.mark.parametrize("digits", [3, 8, 12, 16, 40])
def test_the_prefix_goes_in_front_of_every_key(store, digits):
    keys = ["--keys", 200, "--key-size", digits]
    report = bench(store, *keys, "--ops", 2000, "--reads", 50)
    assert report["misses"] == 0
    assert added_keys(store) == {b"a-bench:%0*d" % (digits, number) for number in range(200)}
    bench(store, *keys, "--no-load", "--ops", 0, "--clean")
    assert added_keys(store) == set()


@pytest.mark.parametrize("options", [
    ["--verify", "--ttl", "1h", "--idle-sessions", 2],
    ["--workload", "d", "--threads", 2, "--connections", 3],
    ["--workload", "f"],
    ["--sweep", "--value-size", "64-256"],
], ids=lambda options: "".join(map(str, options[:2])))
def test_clean_leaves_only_the_real_keys_and_is_not_measured(store, options):
    report = bench(store, "--keys", 500, "--ops", 3000, "--clean", *options)
    assert report["ops"] == (4 * 3000 if "--sweep" in options else 3000)
    assert report["misses"] == 0 and added_keys(store) == set()


def test_a_trace_with_a_prefix_loses_all_its_keys(store):
    assert bench(store, "--trace", "-", input=b"x\nlonger\nx\n")["misses"] == 2
    assert added_keys(store) == {b"a-bench:x", b"a-bench:longer"}
    trace = b"x\nlonger\n\xff\n" + b"".join(b"%d\n" % (number % 700) for number in range(2000))
    assert bench(store, "--trace", "-", "--clean", "--depth", 16, input=trace)["misses"] == 701
    assert added_keys(store) == set()


def test_a_trace_without_a_prefix_loses_only_the_keys_that_it_stored(store):
    assert harness.kvbench(store.address, "--trace", "-", "--clean", input=b"x\ny\n")["misses"] == 1
    assert added_keys(store) == set()


@pytest.mark.parametrize("options, trace, status, cause", [
    (["--keys", 1000, "--value-size", "64K"], b"", 3, b"the store is full"),
    (["--trace", "-"], b"one\ntwo\n" + b"k" * 510, 2, b":3: a key has at most 512 bytes with its"),
])
def test_a_run_that_fails_is_cleaned_up_too(store, options, trace, status, cause):
    result = harness.run("kvbench", "-s", store.address, "--prefix", PREFIX, "--clean", *options,
                         input=trace, status=status)
    assert cause in result.stderr and store.stats()["puts"] > len(REAL)
    assert added_keys(store) == set()


def start(store, *options):
    run = subprocess.Popen([harness.program("kvbench"), "-s", store.address, "--json", "--prefix",
                            PREFIX, "--clean", *options], env=harness.environment(),
                           stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    run.stdin.write(b"one\ntwo\none\n")
    run.stdin.flush()
    try:
        harness.wait_until(lambda: store.stats()["misses"] + store.stats()["hits"] >= 3)
    except BaseException:
        run.kill()
        raise
    return run


# The trace's input stays open, so that kvbench is waiting for more when the signal comes.
@pytest.mark.parametrize("options, interrupt", [
    (["--keys", "1000", "--duration", "60s", "--rate", "1000"], signal.SIGINT),
    (["--keys", "1000", "--duration", "60s", "--rate", "1000", "--workload", "d"], signal.SIGTERM),
    (["--trace", "-"], signal.SIGINT),
])
def test_an_interrupted_run_reports_and_is_cleaned_up(store, options, interrupt):
    with start(store, *options) as run:
        run.send_signal(interrupt)
        assert run.wait(harness.TIMEOUT) == 0, run.stderr.read()
        assert json.load(run.stdout)["ops"] > 0
    assert added_keys(store) == set()


def test_keys_that_cannot_be_deleted_are_a_failure(store):
    with start(store, "--trace", "-", "--timeout", "1s") as run:
        store.kill()
        errors = run.communicate(timeout=harness.TIMEOUT)[1]
    assert run.returncode == 3 and b"cannot delete the keys" in errors


@pytest.mark.parametrize("options, cause", [
    (["--prefix", "p" * 129], b"--prefix: it has 129 bytes; give at most 128"),
    (["--prefix", "pp", "--key-size", 511], b"lower --key-size to 510"),
])
def test_a_prefix_that_does_not_fit_is_refused(tmp_path, options, cause):
    assert cause in harness.run("kvbench", "-s", tmp_path / "none", *options, status=2).stderr
