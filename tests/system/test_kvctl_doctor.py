"""kvctl doctor on any host. tests/guest/test_doctor.py breaks what needs an RDMA device."""

import os
import re

import harness
import pytest
from clusters import SECRET, Cluster, secret_file
from findings import findings_of
from users import ADMIN, Users

HAS_RDMA = os.path.isdir("/sys/class/infiniband") and os.listdir("/sys/class/infiniband")
FAKE_CUDA = harness.BUILD / "tests/fake_cuda"


def doctor(address, status=0, **env):
    result = harness.run("kvctl", "doctor", address, status=status, env=env)
    return findings_of(result.stdout.decode())


def test_each_link_gets_a_round_trip_that_changes_nothing(kvd):
    assert "shm: " in doctor(kvd.socket)("ok", "round trip")
    found = doctor(kvd.tcp)
    assert "tcp: " in found("ok", "round trip")
    for topic in ("memlock", "huge pages", "gpu", "secret", "registry"):
        assert found(r"\w+", topic)
    assert kvd.stats()["puts"] == 0


@pytest.mark.skipif(HAS_RDMA, reason="this host has an RDMA device")
def test_no_rdma_is_a_failure_only_if_the_address_asks_for_it(kvd):
    assert "rdma link add" in doctor(kvd.settings["listen"])("note", "rdma")
    found = doctor("rdma://" + kvd.settings["listen"], status=3)
    assert "rdma link add" in found("FAIL", "rdma")
    assert "tcp: " in found("ok", "round trip")


def test_absent_daemon_is_named(kvd):
    kvd.stop()
    for address in (kvd.socket, kvd.tcp):
        assert address.removeprefix("tcp://") in doctor(address, 3)("FAIL", "round trip")


def test_secret_faults_are_named(make_kvd, tmp_path):
    right = secret_file(tmp_path)
    address = make_kvd({"listen": harness.free_endpoint(), "auth.secret_file": right}).tcp
    found = doctor(address, KVD_SECRET_FILE=right)
    fingerprint = re.search(r"fingerprint \w+", found("ok", "secret"))[0]
    assert "secret" in doctor(address, 3)("FAIL", "round trip")
    found = doctor(address, 3, KVD_SECRET_FILE=secret_file(tmp_path, b"x" * 16, "wrong"))
    assert "secret" in found("FAIL", "round trip") and fingerprint not in found("ok", "secret")
    for path in (secret_file(tmp_path, b"short", "short"), tmp_path / "missing"):
        assert "kvctl secret" in doctor(address, 3, KVD_SECRET_FILE=path)("FAIL", "secret")
    for text, remark in ((b"\xef\xbb\xbf" + SECRET, "byte-order mark"),
                         (SECRET + b" \r\n", "blank")):
        path = secret_file(tmp_path, text, "edited")
        assert remark in doctor(address, 3, KVD_SECRET_FILE=path)("note", "secret")
    right.chmod(0o644)
    assert "chmod o-rw" in doctor(address, KVD_SECRET_FILE=right)("WARN", "secret")


def test_registry_faults_are_named(make_kvd, make_memcached, tmp_path):
    memcached, dead = make_memcached(), make_memcached(start=False)
    cluster = Cluster(make_kvd, [memcached, dead], "ab", secret=secret_file(tmp_path))
    address = cluster.address + "?transport=tcp"
    found = doctor(address, **cluster.env)
    assert dead.endpoint in found("WARN", "registry")
    assert found("ok", "round trip").count("answered") == 2
    assert "needs a secret" in doctor(address, 3)("FAIL", "secret")
    assert "cluster.name" in doctor(address.replace("blue", "green"), 3)("FAIL", "registry")

    node = cluster.nodes["b"]
    node.stop()
    assert "b is down" in doctor(address, 3, **cluster.env)("FAIL", "member")
    node.settings["cluster.members"] = "b"
    node.start()
    assert "disagree on the members" in doctor(address, 3, **cluster.env)("FAIL", "member")
    memcached.kill()
    assert "systemctl start memcached" in doctor(address, 3)("FAIL", "registry")


def test_a_users_rule_and_secret_are_not_taken_for_faults(make_kvd, memcached, tmp_path):
    users = Users(tmp_path)
    cluster = Cluster(make_kvd, [memcached], "ab", secret=users.secret_file(ADMIN),
                      settings=users.settings)
    cluster.wait_until_whole()
    found = doctor(cluster.nodes["a"].tcp, **users.env("web"))
    assert found("ok", "round trip").count("answered") == 2
    found = doctor(cluster.address + "?transport=tcp", 3, **users.env("web"))
    assert "connect by the nodes' addresses" in found("FAIL", "round trip")


@pytest.mark.skipif(not (FAKE_CUDA / "libcuda.so.1").exists(), reason="built without GPU support")
def test_gpu_and_its_route_are_reported(kvd):
    def with_driver(**env):
        return doctor(kvd.socket, LD_LIBRARY_PATH=FAKE_CUDA, **env)

    found = with_driver()
    assert "copies come back whole" in found("ok", "gpu")
    assert "dma-buf" in found("ok", "gpu route")
    assert "stag" in with_driver(FAKE_CUDA_DENY="dmabuf,peer")("(?:note|WARN)", "gpu route")
    assert "GPU 0" in with_driver(FAKE_CUDA_FAIL="cuMemAlloc_v2")("WARN", "gpu")
