"""Breaks, in one guest, each thing that the doctor checks, and sees that it names the cause."""

import contextlib

import pytest
from findings import findings_of
from guests import Guests, as_plain_user, why_not

HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"
RDMA = "rdma://192.0.2.1"
REGISTRY = "registry://192.0.2.1/default"


@pytest.fixture(scope="module")
def guest():
    if reason := why_not():
        pytest.skip(reason)
    with Guests() as (guest,):
        guest.run(f"kvctl secret /tmp/secret; chown 65534 /tmp/secret; echo madvise >{HUGE_PAGES}")
        guest.start("exec memcached -u root -l 192.0.2.1 -t 1")
        guest.kvd = guest.start("exec kvd -o listen=0.0.0.0 -o workers=1 -o memory=32M "
                                "-o auth.secret_file=/tmp/secret -o registry.servers=192.0.2.1")
        guest.kvd.wait_for_output("published as")
        yield guest


def doctor(guest, address, status, wrap=str, secret="/tmp/secret"):
    result = guest.run(wrap(f"kvctl doctor --timeout 30s --secret-file {secret} {address}"),
                       check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return findings_of(result.stdout)


@contextlib.contextmanager
def broken(guest, breakage, repair):
    guest.run(breakage)
    try:
        yield
    finally:
        guest.run(repair)


def test_sound_host_passes_on_every_link(guest):
    assert "shm: " in doctor(guest, "", 0)("ok", "round trip")
    for address in ("192.0.2.1", REGISTRY):
        found = doctor(guest, address, 0)
        assert not found("WARN", ".*")
        assert "rdma: " in found("ok", "round trip") and "tcp: " in found("ok", "round trip")
        assert "rxe0 port 1 is active: Ethernet, MTU 1024" in found("ok", "rdma port")
        assert "192.0.2.1 on eth0" in found("ok", "gid")
        assert "ip link set eth0 mtu 9000" in found("note", "mtu")
    assert "publishes 192.0.2.1:7611 for TCP, and an RDMA device" in found("ok", "member")


def test_a_fall_back_to_tcp_is_shown_with_its_cause(guest):
    tcp_only = guest.start("exec kvd -o listen=0.0.0.0:7613 -o socket=none -o rdma.enable=false "
                           "-o workers=1 -o memory=32M -o auth.secret_file=/tmp/secret")
    tcp_only.wait_for_output("ready to serve")
    found = doctor(guest, "192.0.2.1:7613", 0)
    tcp_only.stop(check=True)
    assert "nothing listens there for RDMA" in found("WARN", "fall-back")


def test_memlock_limit(guest):
    found = doctor(guest, RDMA, 0, as_plain_user)
    assert "8" in found("WARN", "memlock") and "rdma: " in found("ok", "round trip")
    found = doctor(guest, RDMA, 3, lambda command: as_plain_user(command, memlock=64 << 10))
    assert "--memlock=unlimited" in found("FAIL", "memlock")


def test_device_permissions(guest):
    with broken(guest, "chmod 600 /dev/infiniband/*", "chmod 666 /dev/infiniband/*"):
        found = doctor(guest, RDMA, 3, as_plain_user)
    for name in ("uverbs0", "rdma_cm"):
        assert f"chmod a+rw /dev/infiniband/{name}" in found("FAIL", "permissions")


def test_missing_connection_manager(guest):
    with broken(guest, "mv /dev/infiniband/rdma_cm /dev/", "mv /dev/rdma_cm /dev/infiniband/"):
        assert "modprobe rdma_ucm" in doctor(guest, RDMA, 3)("FAIL", "permissions")


def test_missing_provider(guest):
    with broken(guest, "mount -t tmpfs none /etc/libibverbs.d", "umount /etc/libibverbs.d"):
        assert "ibverbs-providers" in doctor(guest, RDMA, 3)("FAIL", "rdma.*")


def test_wrong_device_name(guest):
    found = doctor(guest, RDMA, 3, lambda command: f"KVD_RDMA_DEVICE=mlx5_9 {command}")
    assert "mlx5_9" in found("FAIL", "rdma") and "rxe0" in found("FAIL", "rdma")


def test_huge_pages_off(guest):
    with broken(guest, f"echo never >{HUGE_PAGES}", f"echo madvise >{HUGE_PAGES}"):
        assert f"tee {HUGE_PAGES}" in doctor(guest, "", 0)("WARN", "huge pages")


def test_wrong_secret(guest):
    guest.run("kvctl secret /tmp/wrong")
    found = doctor(guest, RDMA, 3, secret="/tmp/wrong")
    assert "secret" in found("FAIL", "round trip")
    assert "another secret" in doctor(guest, REGISTRY, 3, secret="/tmp/wrong")("FAIL", "secret")


def test_no_registry_and_no_daemon(guest):
    found = doctor(guest, "registry://192.0.2.1:11212/default", 3)
    assert "systemctl start memcached" in found("FAIL", "registry")
    assert "192.0.2.1:7612" in doctor(guest, RDMA + ":7612", 3)("FAIL", "round trip")


def test_port_down_and_then_no_device(guest):
    """Last, since the daemon loses its device."""
    with broken(guest, "ip link set eth0 down", "ip link set eth0 up"):
        assert "ip link set eth0 up" in doctor(guest, "", 3)("FAIL", "rdma port")
    guest.kvd.stop(check=True)
    guest.run("rdma link delete rxe0")
    assert "rdma link add" in doctor(guest, RDMA, 3)("FAIL", "rdma")
    assert "systemctl start kvd" in doctor(guest, "", 0)("WARN", "round trip")
