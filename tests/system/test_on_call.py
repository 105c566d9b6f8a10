"""What the on-call engineer asks: who is connected, which keys stand out, and what the log says."""

import contextlib
import json
import random
import re
import subprocess

import pytest

import harness
import memcached_client
from python_package import pykvd
from users import ADMIN, Users


@pytest.fixture
def users(tmp_path):
    return Users(tmp_path)


@pytest.fixture
def cluster(make_managed, users):
    return make_managed(settings=users.settings).start()


def ask(address, users, user, *words):
    return json.loads(harness.kvctl(address, *words, "--json", "-q", env=users.env(user)).stdout)


@contextlib.contextmanager
def running_load(address, env, *words):
    with subprocess.Popen([harness.program("kvbench"), "-s", address, "-q", "--duration", "10m",
                           "--no-load", *words], env=harness.environment(env),
                          stdout=subprocess.DEVNULL) as load:
        try:
            yield
            assert load.poll() is None
        finally:
            load.kill()


def test_clients_shows_each_link_and_a_user_sees_only_its_own(make_kvd, users):
    node = memcached_client.serve(make_kvd, {"listen": harness.free_endpoint(), **users.settings,
                                             "rdma.enable": False, "memcached.user": "loader"})
    with pykvd.Client(node.tls, **users.keywords("web")) as web, \
            pykvd.Client(node.tcp, **users.keywords("report")) as report, \
            memcached_client.Client(node.port) as front:
        web.put_many({f"web:{n}": bytes(size) for n, size in enumerate((10, 20_000, 3_000_000))})
        report.get_many([f"web:{n}" for n in range(7)])
        front.exchange(b"get a\r\nget b\r\n")

        shown = {each["link"]: each for each in json.loads(node.ctl("clients", "--json").stdout)}
        assert {link: each["user"] for link, each in shown.items()} == {
            "tls": "web", "tcp": "report", "memcached": "loader", "shm": None}
        assert (shown["tls"]["ops"], shown["memcached"]["ops"]) == (3, 3)
        assert shown["tcp"]["ops"] >= 7
        for moved in (shown["tls"]["bytes_in"], shown["tcp"]["bytes_out"]):
            assert 3_020_010 < moved < 3_025_000
        assert shown["memcached"]["address"] == "%s:%d" % front.socket.getsockname()
        assert all(0 <= each["age_s"] < harness.TIMEOUT for each in shown.values())
        figures = node.stats()
        for way in ("bytes_in", "bytes_out"):
            assert figures[f"network_{way}"] == sum(
                each[way] for link, each in shown.items() if link != "shm")
        assert re.search(rb"127.0.0.1:\d+ +tls +web +\w+ +3 +2.9 MiB", node.ctl("clients").stdout)

        for user, links in (("web", ["tcp", "tls"]), ("loader", ["memcached", "tcp"])):
            own = ask(node.tcp, users, user, "clients")
            assert sorted(each["link"] for each in own) == links
            assert {each["user"] for each in own} == {user}


def test_clients_lists_more_than_a_reply_holds(make_kvd):
    node = memcached_client.serve(make_kvd, {"listen": harness.free_endpoint(), "workers": 1})
    with contextlib.ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(pykvd.Client(node.tcp))
            stack.enter_context(memcached_client.Client(node.port)).exchange()
        shown = json.loads(node.ctl("clients", "--json").stdout)
    assert len({(each["link"], each["address"]) for each in shown}) == len(shown) == 301


def test_clients_covers_a_cluster_and_says_what_it_lacks(cluster):
    shown = json.loads(cluster.ctl("clients", "--json").stdout)
    for is_member in (True, False):
        assert {each["node"] for each in shown if each["member"] == is_member} == set("abc")
    cluster["c"].kill()
    result = cluster.ctl("clients", "--json", "--timeout", "2s", status=3)
    assert {each["node"] for each in json.loads(result.stdout)} == set("ab")
    assert b"leaves out a node" in result.stderr


def test_hot_finds_the_top_ten_of_a_zipf_load(cluster, users):
    # Each pass of this trace has the exact counts, so only the sampling can be wrong.
    top = [f"web:{rank}" for rank in range(1, 11)]
    trace = [f"web:{rank}" for rank in range(1, 1001) for _ in range(1000 // rank)]
    chance = random.Random(20)
    with cluster.client() as client, subprocess.Popen(
            [harness.program("kvctl"), "-s", cluster.tcp, "hot", "--json"], stdout=subprocess.PIPE,
            env=harness.environment(users.env(ADMIN))) as hot:
        while hot.poll() is None:
            chance.shuffle(trace)
            for start in range(0, len(trace), 500):
                client.get_many(trace[start:start + 500])
        shown = json.loads(hot.stdout.read())
    assert sorted(each["key"] for each in shown) == sorted(top) and shown[0]["key"] == top[0]
    assert shown[0]["share"] == pytest.approx(1000 / len(trace), rel=0.2)


def test_hot_shows_a_user_only_its_own_keys(cluster, users):
    with running_load(cluster.tcp, users.env(ADMIN), "--prefix", "pay:", "--keys", "3"), \
            running_load(cluster.tcp, users.env("web"), "--prefix", "web:", "--keys", "2",
                         "--rate", "2000"):
        def prefixes(user, *words):
            shown = ask(cluster.tcp, users, user, "hot", "--duration", "500ms", *words)
            return sorted(each["key"][:4] for each in shown)

        harness.wait_until(lambda: prefixes("report") == ["pay:"] * 3 + ["web:"] * 2)
        assert prefixes("viewer") == prefixes(ADMIN, "web") == ["web:"] * 2
        assert prefixes(ADMIN, "--count", 1) == ["pay:"]
        harness.kvctl(cluster.tcp, "hot", "pay:", env=users.env("web"), status=3)


def test_hot_on_an_idle_node_and_bad_arguments(kvd):
    result = kvd.ctl("hot", "--duration", "50ms")
    assert result.stdout == b"" and b"no key was used" in result.stderr
    for words in (["hot", "--count", "0"], ["big", "--count", "x"], ["hot", "--duration", "x"],
                  ["big", "--node", "nobody"]):
        kvd.ctl(*words, status=2)


def test_big_ranks_a_clusters_values_and_a_user_sees_its_own(cluster, users):
    sizes = {f"{owner}:{n}".encode(): n * step for owner, step in (("web", 7), ("pay", 101))
             for n in range(400)}
    sizes[b"web:\xff\x1b"] = 1 << 20
    with cluster.client() as client:
        client.put_many({key: bytes(size) for key, size in sizes.items()})
    assert ask(cluster.tcp, users, "viewer", "big", "--count", 3) == [
        {"key": "web:\\xff\\x1b", "size": 1 << 20}, {"key": "web:399", "size": 2793},
        {"key": "web:398", "size": 2786}]
    assert [each["size"] for each in ask(cluster.tcp, users, ADMIN, "big")] == sorted(
        sizes.values(), reverse=True)[:10]
    assert re.search(rb"39.4 KiB +pay:399\n", cluster.ctl("big", "pay:").stdout)


def test_json_logs_keep_users_text_as_text(make_kvd, users):
    node = make_kvd({"listen": harness.free_endpoint(), "log.format": "json", **users.settings})
    harness.kvctl(node.tcp, "get", b'"}\n\xff\\ \xc3\xa9', env=users.env("web"), status=3)
    node.stop()
    entries = [json.loads(line) for line in node.log().splitlines()]
    assert all(set(entry) == {"time", "level", "message"} for entry in entries)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", entries[0]["time"])
    denial = next(entry for entry in entries if "denied" in entry["message"])
    assert denial["level"] == "warning" and '"}\\n\\xff\\\\ \u00e9' in denial["message"]
