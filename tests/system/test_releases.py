"""The promise: what was released works with today's programs, and its data opens in them."""

import json
import random

import pytest

import behaviour_suite
import disk_tier
import harness
import memcached_client
import releases
from clusters import Cluster, secret_file
from installed import output
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

EFFORT = 10
KEYS = 3000
LARGE = random.Random(1).randbytes(3 << 20)

over_each_link = pytest.mark.parametrize("link", ["shm", "tcp"])


class Version:
    """The programs of one build."""

    def __init__(self, build, make_kvd):
        self.build, self.make_kvd = build, make_kvd

    def kvd(self, settings=None, start=True):
        daemon = self.make_kvd({"listen": harness.free_endpoint(), **(settings or {})}, start=False)
        daemon.program = self.build / "bin/kvd"
        return daemon.start() if start else daemon

    def ctl(self, address, *args, **options):
        return harness.run(self.build / "bin/kvctl", "-s", address, *args, **options).stdout


@pytest.fixture(params=releases.COMMITS)
def release(request, make_kvd):
    return Version(releases.build_of(request.param), make_kvd)


@pytest.fixture
def today(make_kvd):
    return Version(harness.BUILD, make_kvd)


@pytest.fixture(params=["release-then-today", "today-then-release"])
def both_ways(request, release, today):
    return (release, today) if request.param == "release-then-today" else (today, release)


def fields(value, path=""):
    """The path and the type of each field in parsed JSON."""
    if isinstance(value, dict):
        return {field for name in value for field in fields(value[name], f"{path}.{name}")}
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    return {(path, type(value))}


def filled(version, settings=None):
    """Starts a daemon, and makes each kind of change that a journal or a dump can hold."""
    port = harness.free_port()
    daemon = version.kvd({"memcached.listen": f"127.0.0.1:{port}", **(settings or {})})
    daemon.bench("-q", "--keys", KEYS, "--value-size", "0-6K", "--duration", 0)
    daemon.ctl("put", "large", input=LARGE)
    daemon.ctl("put", "-e", r"odd\x00\xff", "bytes", "--ttl", "1h")
    for key in "touched", "deleted", "replaced":
        daemon.ctl("put", key, "old")
    daemon.ctl("touch", "touched", "2h")
    daemon.ctl("del", "deleted")
    daemon.ctl("put", "replaced", "new")
    with memcached_client.Client(port) as client:
        client.send(b"set flagged 77 0 1\r\nx\r\n")
        client.read(b"STORED\r\n")
    return daemon


def contents(daemon):
    with pykvd.Client(daemon.socket) as client:
        found = {key: (client.get(key), client.stat(key)) for key in client.keys()}
    assert len(found) == KEYS + 5 and found[b"large"][0] == LARGE
    assert found[b"flagged"][1].flags == 77 and found[b"touched"][1].expires_at
    return found


@over_each_link
@pytest.mark.parametrize("library, server", [
    ("release", "today"), ("today", "today"), ("today", "release")])
def test_the_releases_behaviour_suite(release, today, library, server, link):
    versions = {"release": release, "today": today}
    program = release.build / "tests/behaviour"
    env = {"LD_LIBRARY_PATH": versions[library].build / "lib"}
    assert f"=> {env['LD_LIBRARY_PATH']}/libkvd.so.0" in output("ldd", program, env=env)
    behaviour_suite.run(versions[server].kvd({"memory": "256M"}), link, "default", "--effort",
                        EFFORT, env=env, program=program)


@over_each_link
def test_the_release_answers_a_lookup_as_a_stat(release, link):
    output = behaviour_suite.run(release.kvd({"memory": "256M"}), link, "batches", "--effort", 1)
    assert "[       OK ] a_lookup_counts_a_prefix" in output


@over_each_link
def test_kvctl_drives_the_other_daemon(both_ways, link, tmp_path):
    client, server = both_ways
    secret = secret_file(tmp_path)
    daemon = server.kvd({"auth.secret_file": secret})

    def ctl(*args, secret=secret, **options):
        address = daemon.socket if link == "shm" else daemon.tcp
        return client.ctl(address, "--secret-file", secret, *args, **options)

    assert link.encode() in ctl("ping")
    ctl("put", "large", input=LARGE)
    assert ctl("get", "large") == LARGE
    ctl("put", "n", "40", "--if-absent")
    ctl("put", "n", "0", "--if-absent", status=1)
    version = json.loads(ctl("stat", "n", "--json"))["version"]
    ctl("touch", "n", "1h", "--if-version", version)
    assert ctl("incr", "n", 2) == b"42\n"
    ctl("del", "n", "--if-version", version, status=1)
    assert json.loads(ctl("stat", "n", "--json"))["expires_at_ms"]
    assert sorted(ctl("keys").split()) == [b"large", b"n"]
    assert json.loads(ctl("stats", "--json"))["keys"] == 2
    ctl("clear", "l", "--yes")
    ctl("get", "large", status=1)
    ctl("exists", "n")
    if link == "tcp":
        ctl("ping", secret=secret_file(tmp_path, b"not the daemon's secret", "wrong"), status=3)


@pytest.mark.parametrize("command", [["stats"], ["stat", "key"], ["cluster"]], ids=" ".join)
def test_no_field_of_the_output_is_gone(release, today, command):
    def printed(version):
        address = version.kvd().socket
        version.ctl(address, "put", "key", "value", "--ttl", "1h")
        return fields(json.loads(version.ctl(address, *command, "--json")))

    assert printed(release) <= printed(today)


def test_a_cluster_may_mix_the_two(both_ways, make_kvd, memcached, tmp_path):
    writer, reader = both_ways
    cluster = Cluster(make_kvd, [memcached], "ab", secret=secret_file(tmp_path), start=False)
    for version, node in zip(both_ways, cluster.nodes.values()):
        node.program = version.build / "bin/kvd"
        node.start()
    cluster.wait_until_whole()
    keys = [f"key{number}" for number in range(20)]
    for key in keys:
        writer.ctl(cluster.address, "put", key, "value", env=cluster.env)
    reader.ctl(cluster.address, "exists", *keys, env=cluster.env)
    assert all(cluster.stats_of(node)["keys"] for node in cluster.nodes)


@over_each_link
def test_the_release_reads_values_from_todays_disk_tier(release, make_kvd, tmp_path, link):
    values = {f"of{size}": LARGE[-size:] for size in (64 << 10, 300_001, len(LARGE))}
    daemon = disk_tier.cache_in(make_kvd, tmp_path)
    address = daemon.socket if link == "shm" else daemon.tcp
    for key, value in values.items():
        release.ctl(address, "put", key, input=value)

    # After a clean stop, every value is only on disk.
    assert daemon.restart().stats()["disk_keys"] == len(values)
    assert {key: release.ctl(address, "get", key) for key in values} == values
    assert daemon.stats()["disk_loads"] == len(values)

    assert daemon.restart().stats()["disk_keys"] == len(values)
    other = make_kvd()
    other.ctl("load", input=release.ctl(address, "dump"))
    assert {key: other.ctl("get", key).stdout for key in values} == values


def test_a_managed_cluster_needs_only_todays_library(release, today, make_managed):
    cluster = make_managed(settings={"memory": "256M"}).start("ab")
    env = {"KVD_SECRET_FILE": cluster.secret}
    for address in cluster["a"].socket, cluster["a"].tcp:
        refusal = harness.run(release.build / "bin/kvctl", "-s", address, "get", "key", env=env,
                              status=3).stderr
        assert b"managed cluster" in refusal and b"libkvd" in refusal
    behaviour_suite.run(cluster["a"], "tcp", "default", "--effort", EFFORT,
                        env={**env, "LD_LIBRARY_PATH": today.build / "lib"},
                        program=release.build / "tests/behaviour")


# A kill leaves the changes in journals, and a stop with "shutdown" leaves them in snapshots.
@pytest.mark.parametrize("sync, end", [("always", "kill"), ("shutdown", "stop")])
def test_a_data_directory_opens_in_the_other(both_ways, tmp_path, sync, end):
    writer, reader = both_ways
    settings = {"storage.dir": tmp_path, "storage.sync": sync}
    first = filled(writer, settings)
    expected = contents(first)
    getattr(first, end)()

    second = reader.kvd(settings)
    assert contents(second) == expected
    second.ctl("put", "replaced", "newer")
    assert contents(second.restart())[b"replaced"][0] == b"newer"


@over_each_link
def test_a_dump_loads_in_the_other(both_ways, link):
    def without_versions(daemon):
        return {key: (value, info._replace(version=0))
                for key, (value, info) in contents(daemon).items()}

    writer, reader = both_ways
    first, second = filled(writer), reader.kvd()
    source, target = (one.socket if link == "shm" else one.tcp for one in (first, second))
    reader.ctl(target, "load", input=writer.ctl(source, "dump"))
    assert without_versions(second) == without_versions(first)
