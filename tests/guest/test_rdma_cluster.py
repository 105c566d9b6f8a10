"""Two nodes and their clients meet by name, through a real memcached, and without librdmacm."""

import time

import pytest

from rdma_rig import strict, wait_until

KEYS = 4000


class Cluster:
    def __init__(self, rig, settings=None, **options):
        self.rig = rig
        self.registry = f"{rig.server.address}:11211"
        self.address = f"registry://{self.registry}/test?transport=rdma"
        self.start_memcached()
        self.nodes = [
            rig.node({"listen": None, "registry.servers": self.registry, "cluster.name": "test",
                      "cluster.node": name, "cluster.members": "a,b", **(settings or {})},
                     guest=guest, **options)
            for name, guest in (("a", rig.server), ("b", rig.client))]
        self.wait_until_whole(options.get("env"))

    def start_memcached(self):
        self.memcached = self.rig.background(
            self.rig.server, f"exec memcached -u root -t 1 -l {self.rig.server.address}")

    def wait_until_whole(self, env=None):
        wait_until(lambda: self.rig.ctl(self.address, "ping", env, check=False).returncode == 0)


@pytest.fixture(scope="module", autouse=True)
def without_librdmacm(guest_pair):
    for guest in guest_pair:
        guest.run("rm /dev/infiniband/rdma_cm")


def test_keys_spread_evenly_and_verify(rig):
    fabric = strict(UC=1, FABRIC="40,2")
    cluster = Cluster(rig, {"rdma.traffic_class": 40, "rdma.service_level": 2}, env=fabric)
    rig.verify(cluster.address, f"--keys {KEYS} --reads 50 --ops 2000", env=fabric)
    for node in cluster.nodes:
        assert abs(node.stats()["keys"] - KEYS / 2) < 0.05 * KEYS / 2
    rig.verify(cluster.address, "--keys 8 --value-size 0-300K --reads 50 --ops 20", env=fabric)
    for node in cluster.nodes:
        node.wait_until_alone()


def test_sessions_outlive_memcached_and_new_clients_follow_its_return(rig):
    cluster = Cluster(rig)
    handle = rig.handle(cluster.address)
    assert handle.served("put 200")
    cluster.memcached.stop("KILL")
    assert handle.served("get 200") and handle.ask("large 300000")["ok"] == 1

    started = time.monotonic()
    cluster.start_memcached()
    cluster.wait_until_whole()
    print(f"a new client reached both nodes after {time.monotonic() - started:.1f} s")
    assert handle.ask("get 200")["reconnects"] == 0


def test_a_dead_nodes_keys_are_unavailable_until_it_returns(rig):
    cluster = Cluster(rig)
    handle = rig.handle(cluster.address, timeout_ms=15000)
    assert handle.served("put 60")
    own = cluster.nodes[0].stats()["keys"]
    cluster.nodes[0].kill()
    for _ in range(2):
        answer = handle.ask("get 60")
        print(answer)
        assert (answer["ok"], answer["unavailable"]) == (60 - own, own)

    cluster.nodes[0].start()
    wait_until(lambda: handle.ask("get 60")["missing"] == own)
    assert handle.served("put 60")


def test_an_open_handle_follows_a_change_of_members_after_kills(rig):
    cluster = Cluster(rig)
    handle = rig.handle(cluster.address, timeout_ms=15000)
    assert handle.served("put 60")
    for node in cluster.nodes:
        node.kill()
    cluster.nodes[0].settings["cluster.members"] = "a"
    cluster.nodes[0].start()
    # The sessions still look open, and b's record backs the old list until it lapses.
    wait_until(lambda: handle.served("put 60"), timeout=120)
    assert cluster.nodes[0].stats()["keys"] == 60


def test_a_killed_client_is_found_by_keepalives(rig):
    cluster = Cluster(rig)
    handle = rig.handle(cluster.address)
    assert handle.served("put 20")
    handle.job.stop("KILL")
    for node in cluster.nodes:
        node.wait_until_alone()


def test_plain_users_meet_through_heavy_loss(rig):
    cluster = Cluster(rig, plain=True)
    rig.impair("loss 10% duplicate 10%")

    def met():
        result = rig.ctl(cluster.address, "put k v", plain=True, check=False)
        # At this rate of loss, TCP to memcached often needs longer than it is given.
        assert result.returncode == 0 or "memcached" in result.stderr, result.stderr
        return result.returncode == 0

    for _ in range(3):
        wait_until(met)


def test_a_wrong_secret_is_refused(rig):
    cluster = Cluster(rig)
    (rig.client.guests.share / "wrong").write_text("another secret altogether")
    for secret in (None, "/share/wrong"):
        refusal = rig.ctl(cluster.address, "get k", {"KVD_SECRET_FILE": secret}, check=False)
        assert refusal.returncode == 3 and "secret" in refusal.stderr


def test_a_device_is_not_published_without_a_secret(rig):
    settings = {"listen": None, "registry.servers": "127.0.0.1", "auth.secret_file": None}
    assert "auth.secret_file" in rig.node(settings, start=False).refused()
