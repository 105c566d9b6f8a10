"""kvd's command line, and the rules between settings."""

import os
import re

import pytest

import harness
from harness import ROOT

CLUSTER = ["cluster.node=a", "cluster.members=a,b", "registry.servers=127.0.0.1"]
MANAGED = ["cluster.etcd=127.0.0.1", "listen=127.0.0.1"]
SECURED = [*MANAGED, "cluster.etcd=https://127.0.0.1"]


def check(*options, status=0):
    words = [word for option in options for word in ("-o", option)]
    return harness.run("kvd", *words, "--check", status=status).stderr.decode()


def printed(*args):
    return harness.run("kvd", *args, "--print-config").stdout.decode()


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_text("sixteen bytes or more\n")
    return f"auth.secret_file={tmp_path / 'secret'}"


@pytest.mark.parametrize("args, said", [
    (["--bogus"], "unknown option --bogus"),
    (["-c"], "-c needs an argument"),
    (["kvd.conf"], "give a file with -c"),
    (["-c", "a", "-c", "b"], "only one -c"),
    (["--check", "--salvage"], "--salvage goes with neither"),
    (["--salvage"], "needs storage.dir"),
    (["-o", "wrokers=2"], 'did you mean "workers"'),
    (["-c", "/"], "/: cannot read the settings: Is a directory"),
    (["-c", "/dev/zero"], "not a settings file"),
])
def test_wrong_usage_exits_with_2(args, said):
    result = harness.run("kvd", *args, status=2)
    assert said in result.stderr.decode()
    assert result.stdout == b""


def test_help_and_version_go_to_standard_output():
    assert re.fullmatch(rb"kvd \d+\.\d+\.\d+\n", harness.run("kvd", "--version").stdout)
    assert b"storage.sync=second" in harness.run("kvd", "--help").stdout


def test_an_error_in_a_file_starts_with_its_line(tmp_path):
    path = tmp_path / "kvd.conf"
    path.write_text('memory = "1G";\n\nlisten = "0.0.0.0";\n')
    said = harness.run("kvd", "-c", path, "--check", status=2).stderr.decode()
    assert said.startswith(f"{path}:3: listen: 0.0.0.0:7611 is beyond loopback")


def test_printed_settings_read_back_the_same(tmp_path, secret):
    first = printed("-c", ROOT / "conf/kvd.conf", "-o", "memory=4096 MiB", "-o", secret, "-o",
                    "listen=127.0.0.1, [::1]:9", "-o", 'storage.dir=a "b" \\c', "-o", "cpus=0")
    assert 'memory = "4G";' in first
    assert 'listen = ["127.0.0.1:7611", "[::1]:9"];' in first
    assert "sixteen" not in first
    (tmp_path / "again.conf").write_text(first)
    assert printed("-c", tmp_path / "again.conf") == first


def test_a_managed_clusters_settings_read_back_the_same(tmp_path):
    (tmp_path / "kvd.conf").write_text("""listen = 127.0.0.1
        cluster = {
            etcd = [HTTPS://127.0.0.1/, http://127.0.0.2:1, "[::1]"]  # three spellings
            lease = 0.25; replace_after = 120m
        }""")
    first = printed("-c", tmp_path / "kvd.conf")
    assert 'etcd = ["https://127.0.0.1:2379", "http://127.0.0.2:1", "http://[::1]:2379"];' in first
    assert 'lease = "250ms";' in first and 'replace_after = "2h";' in first
    (tmp_path / "again.conf").write_text(first)
    assert printed("-c", tmp_path / "again.conf") == first


def test_the_shipped_files_are_a_store_and_a_cache():
    store, cache = (printed("-c", ROOT / "conf" / name) for name in ("kvd.conf", "cache.conf"))
    assert 'when_full = "reject"' in store and 'dir = "/var/lib/kvd"' in store
    assert 'when_full = "evict"' in cache and 'dir = ""' in cache


@pytest.mark.parametrize("address", ["0.0.0.0", "[::]:7611", "127.0.0.1,0.0.0.0"])
def test_beyond_loopback_needs_a_secret_or_consent(address, secret):
    assert "auth.secret_file" in check(f"listen={address}", status=2)
    check(f"listen={address}", secret)
    check(f"listen={address}", "auth.allow_anonymous=true")


def test_loopback_needs_nothing():
    check("listen=localhost,127.0.0.2,[::1]", "memcached.listen=localhost:11211")


def test_a_secret_does_not_open_the_memcached_protocol(secret):
    said = check("memcached.listen=0.0.0.0:11211", secret, status=2)
    assert "no authentication" in said and "set memcached.allow_anonymous = true" in said
    check("memcached.listen=0.0.0.0:11211", "memcached.allow_anonymous=true")
    check("memcached.listen=0.0.0.0:11211", "auth.allow_anonymous=true")


def test_opening_the_memcached_protocol_opens_no_other_link(make_kvd, secret):
    assert "auth.secret_file" in check("listen=0.0.0.0", "memcached.allow_anonymous=true", status=2)
    kvd = make_kvd({"listen": harness.free_endpoint(), "memcached.allow_anonymous": True,
                    "memcached.listen": harness.free_endpoint()}, args=["-o", secret])
    assert b"secret" in harness.kvctl(kvd.tcp, "ping", status=3).stderr


@pytest.mark.parametrize("options, said", [
    (CLUSTER[:2], "set registry.servers"),
    ([*CLUSTER, "cluster.node=c"], 'this node, "c", is not among a,b'),
    ([*CLUSTER, "rdma.enable=false"], "set listen"),
    ([*CLUSTER, "rdma.enable=true"], "a published RDMA device is open beyond loopback"),
    (MANAGED[:1], "set listen"),
    ([*MANAGED, *CLUSTER], "remove this or cluster.etcd"),
    ([*MANAGED, "cluster.min_copies=3"], "cluster.replicas = 2"),
    ([*MANAGED, "cluster.lease=99ms"], "from 100ms to 1m"),
    ([*MANAGED, "cluster.lease=200"], "from 100ms to 1m"),
    ([*MANAGED, "cluster.etcd_ca=/dev/null"], "http://127.0.0.1:2379 has no TLS"),
    ([*SECURED, "cluster.etcd_ca=/missing"], "cannot read /missing"),
    ([*SECURED, "cluster.etcd_cert=/dev/null"], "set cluster.etcd_key"),
    ([*MANAGED, "cluster.etcd_user=kvd"], "set cluster.etcd_password_file"),
    ([*MANAGED, "cluster.etcd_user=kvd", "cluster.etcd_password_file=/dev/null"], "no password"),
    (["cluster.etcd=http://kvd:word@127.0.0.1"], "set cluster.etcd_user"),
    (["cluster.etcd=unix:///run/etcd"], "write it like http://HOST:2379"),
    (["cluster.etcd=http://127.0.0.1/v3"], "write it like http://HOST:2379"),
    (["cluster.replicas=3"], "cluster.replicas: only a managed cluster has this"),
    (["advertise=127.0.0.1"], "set listen"),
    (["socket=None"], "no client could reach this node"),
    (["listen=127.0.0.1", "advertise=[::]"], "cannot dial the wildcard"),
    (["cluster.name="], "needs a name"),
    (["cpus=1023"], "there is no CPU 1023"),
    (["workers=8", "memory=4M"], "memory: too small for 8 workers; set it to at least 8M"),
    (["socket=/" + "s" * 107], "the most is 107"),
    (["auth.secret_file=/dev/null"], "16"),
    (["metrics.listen=127.0.0.1"], "port"),
])
def test_settings_that_cannot_work_are_refused(options, said):
    assert said in check(*options, status=2)


def test_check_refuses_the_members_that_storage_dir_would(make_kvd, tmp_path):
    def files():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in data.iterdir()}

    data = tmp_path / "data"
    same = [*CLUSTER[:2], f"registry.servers={harness.free_endpoint()}",
            f"listen={harness.free_endpoint()}", f"storage.dir={data}"]
    check(*same)
    assert not data.exists()

    kvd = make_kvd(dict(option.split("=") for option in same))
    check(*same)
    assert "put cluster.node" in check(*same, "cluster.members=a,b,c", status=2)
    kvd.stop()

    before = files()
    for change in "cluster.members=a,b,c", "cluster.node=b", "cluster.members=a":
        kvd.args = ["-o", change]
        said = check(*same, change, status=2)
        assert files() == before
        assert said in kvd.refused()
    check(*same, "cluster.members=b,a")


def test_check_lets_a_lone_node_change_its_name_and_finds_a_damaged_manifest(make_kvd, tmp_path):
    make_kvd({"storage.dir": tmp_path, "cluster.node": "old"}).stop()
    check(f"storage.dir={tmp_path}", "cluster.node=new")
    manifest = tmp_path / "manifest"
    assert "Not a directory" in check(f"storage.dir={manifest}", status=2)
    manifest.write_bytes(manifest.read_bytes()[:-1])
    assert "--salvage" in check(f"storage.dir={tmp_path}", status=2)


def test_check_says_when_it_may_not_read_storage_dir(make_kvd, tmp_path):
    (tmp_path / "manifest").touch(mode=0)
    # Without these two capabilities, root obeys a file's mode as any user does.
    wrapper = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    kvd = make_kvd({"storage.dir": tmp_path}, args=["--check"], wrapper=wrapper, start=False)
    assert kvd.start(wait=False).wait() == 0
    assert "was not checked, since this user may not read it" in kvd.log()
