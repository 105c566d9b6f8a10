"""Real clusters with features in seeded combinations, through faults, with a recorded history."""

import collections
import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

import harness
import own_network
from managed import Managed
from recorded_load import PREFIX, Memcached, Native, RecordedLoad
from users import ADMIN, Users

SECONDS = float(os.environ.get("KVD_CHAOS_SECONDS", 60))
FIRST_SEED = int(os.environ.get("KVD_CHAOS_SEED", 1))
ROUNDS = max(3, int(SECONDS // 180))

HOSTS, FIRST_NODES = 4, 3
PORT, FRONT_PORT = 7611, 11211
ETCD_ADDRESS = "192.0.2.253"
MEMORY_MIB, MEMORY_BESIDE_MIB = 32, 96
# A leak shows best in a process that lives long, so no fault ends this node.
SURVIVOR = "n2"

MOST_WORKERS = 2
OWN_SOCKETS = 6  # for listening, and for etcd
TIER_FILES = 64
LATE_DESCRIPTORS = 8  # such as a snapshot's, which are opened only later


def features_of(seed):
    """Any three seeds in a row have each feature, and any three lack it."""
    def pick(name, *choices):
        return random.Random(f"{name} {seed // 3}").sample(choices, 3)[seed % 3]

    return {"replicas": pick("replicas", 2, 2, 3), "sync": pick("sync", None, "second", "always"),
            "full": pick("full", "reject", "evict", "tier"),
            **{name: pick(name, True, True, False) for name in ("expiry", "users", "tls", "front")}}


class Chaos:
    """Each fault is a method that returns once it has undone what it can."""

    def __init__(self, cluster, hosts, disks, features, chance):
        self.cluster, self.features, self.chance = cluster, features, chance
        self.disks = dict(zip(hosts, disks))
        self.hosts = {}
        self.names = (f"n{number}" for number in itertools.count(1))

    def add_node(self):
        host = next(each for each in self.disks if each not in self.hosts.values())
        name, disk, features = next(self.names), self.disks[host], self.features
        settings = {"listen": f"{host.address}:{PORT}"}
        if features["sync"]:
            settings.update({"storage.dir": disk / "data", "storage.sync": features["sync"]})
        if features["full"] == "tier":
            settings.update({"disk.dir": disk / "tier", "disk.size": "64M"})
        if features["front"]:
            settings.update({"memcached.listen": f"{host.address}:{FRONT_PORT}",
                             "memcached.allow_anonymous": True,
                             "memcached.user": "app" if features["users"] else None})
        self.cluster.add(name, settings, wrapper=host.wrapper)
        self.hosts[name] = host
        return name

    def empty_disk(self, name):
        for directory in self.disks[self.hosts[name]].iterdir():
            shutil.rmtree(directory)

    def linger(self):
        """Sometimes for less than a lease, and sometimes for several."""
        time.sleep(self.chance.choice((0.1, 0.5, 1.5, 2.5)))

    def kill(self, name):
        self.cluster[name].kill()
        self.linger()
        self.cluster[name].start()

    def kill_and_wipe(self, name):
        self.cluster[name].kill()
        self.empty_disk(name)
        self.linger()
        self.cluster[name].start()

    def hang(self, name):
        self.cluster[name].signal(signal.SIGSTOP)
        self.linger()
        self.cluster[name].signal(signal.SIGCONT)

    def restart(self, name):
        self.cluster[name].restart()

    def reload(self, name):
        assert "not reloaded" not in self.cluster[name].reload()

    def partition(self, name):
        others = [host.address for other, host in self.hosts.items() if other != name]
        self.hosts[name].cut_off(self.chance.choice((others, others[:1], [*others, ETCD_ADDRESS],
                                                     [*others, ETCD_ADDRESS, own_network.HUB])))
        self.linger()
        self.hosts[name].reconnect()

    def fill_disk(self, name):
        ballast = self.disks[self.hosts[name]] / "ballast"
        with ballast.open("wb", buffering=0) as file, contextlib.suppress(OSError):
            room = os.statvfs(ballast)
            os.posix_fallocate(file.fileno(), 0, room.f_bavail * room.f_frsize * 9 // 10)
            file.seek(0, os.SEEK_END)
            for _ in range(1024):
                file.write(bytes(1 << 20))
        self.linger()
        ballast.unlink()

    def kill_etcd(self, name):
        self.cluster.etcd.kill()
        self.linger()
        self.cluster.etcd.start()

    def add_or_remove(self, name):
        if len(self.hosts) < HOSTS:
            self.cluster[self.add_node()].start()
            return
        self.cluster.ctl("--timeout", "60s", "cluster", "remove", name)
        assert self.cluster.nodes.pop(name).wait() == 0
        self.empty_disk(name)
        del self.hosts[name]

    def victim_of(self, fault):
        ends = fault in (self.kill, self.kill_and_wipe, self.restart, self.add_or_remove)
        return self.chance.choice([name for name in sorted(self.hosts)
                                   if not ends or name != SURVIVOR])

    def faults(self):
        kinds = [self.kill, self.kill_and_wipe, self.hang, self.restart, self.reload,
                 self.kill_etcd, *[self.partition, self.add_or_remove] * 2]
        if self.features["sync"] or self.features["full"] == "tier":
            kinds.append(self.fill_disk)
        while True:
            yield from self.chance.sample(kinds, len(kinds))


def descriptors(node):
    """Counts them by kind, since each kind has its own bound."""
    kinds = collections.Counter()
    for link in Path(f"/proc/{node.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            kind = re.search(r"^socket|kvd-staging|kvd-tier(?=-\w+\.values$)", os.readlink(link))
            kinds[kind[0] if kind else "other"] += 1
    return kinds


def most_descriptors(members, others_at_start):
    """A node dials each member for heartbeats, and from each worker for copies and for its front.

    A worker's session may have a staging buffer, and each file of the disk tier is open twice.
    """
    from_workers = 2 * MOST_WORKERS * members
    return collections.Counter({
        "socket": OWN_SOCKETS + 2 * (members + from_workers), "kvd-staging": from_workers,
        "kvd-tier": 2 * TIER_FILES, "other": others_at_start + LATE_DESCRIPTORS})


def resident_mib(node):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{node.pid}/status").read_text())[1]) >> 10


def make_clients(hosts, features, users):
    scheme = "tls" if features["tls"] else "tcp"
    address = f"{scheme}://" + ",".join(f"{host.address}:{PORT}" for host in hosts)
    login = users.keywords("app" if features["users"] else ADMIN)
    fronts = [(host.address, FRONT_PORT) for host in hosts]
    return [*(Native(address, login) for _ in range(3)),
            *(Memcached(fronts[n:] + fronts[:n]) for n in range(2 * features["front"]))]


def run_round(chaos, clients, seed):
    cluster, features = chaos.cluster, chaos.features
    cluster.start([chaos.add_node() for _ in range(FIRST_NODES)])
    deadline = time.monotonic() + SECONDS / ROUNDS
    held = []
    with RecordedLoad(clients, seed, evicts=features["full"] != "reject",
                      expires=features["expiry"]) as load:
        load.advance()
        others = max(descriptors(node)["other"] for node in cluster.nodes.values())
        for fault in itertools.takewhile(lambda _: time.monotonic() < deadline, chaos.faults()):
            name = chaos.victim_of(fault)
            print(f"{time.strftime('%T', time.gmtime())} {time.monotonic():.3f}:",
                  fault.__name__, name)
            fault(name)
            cluster.wait_until_healthy()
            load.advance()
            survivor = cluster[SURVIVOR]
            held.append((resident_mib(survivor), sum(descriptors(survivor).values())))
    with contextlib.closing(Native(clients[0].address, clients[0].login)) as last:
        load.check(last)
    most = most_descriptors(len(cluster.nodes), others)
    for node in cluster.nodes.values():
        harness.wait_until(lambda: not descriptors(node) - most,
                           f"descriptors to close, from {descriptors(node)} to {most}")
        assert harness.SANITIZED or resident_mib(node) <= MEMORY_MIB + MEMORY_BESIDE_MIB
    return (f"{len(held)} faults, {dict(load.outcomes)}; {SURVIVOR} had (MiB, descriptors) "
            f"{held[len(held) // 2]} halfway and {held[-1]} at the end")


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + ROUNDS))
@own_network.in_own_network
def test_every_history_is_linearizable(make_kvd, make_etcd, tmp_path, capsys, seed):
    features, users = features_of(seed), Users(tmp_path)
    print(f"seed {seed}: {features}")
    users.write({"app": (PREFIX, True)})
    settings = {"memory": f"{MEMORY_MIB}M", "cluster.replicas": features["replicas"],
                "cluster.lease": "500ms", "tls.required": features["tls"],
                "when_full": "reject" if features["full"] == "reject" else "evict",
                **(users.settings if features["users"] else {})}
    with own_network.network(HOSTS) as hosts, contextlib.ExitStack() as stack:
        disks = [stack.enter_context(own_network.small_disk(tmp_path / f"disk{number}", "512M"))
                 for number in range(HOSTS)]
        etcd = make_etcd(host=own_network.add_hub_address(ETCD_ADDRESS))
        chaos = Chaos(Managed(make_kvd, etcd, tmp_path, settings=settings), hosts, disks, features,
                      random.Random(seed))
        summary = run_round(chaos, make_clients(hosts, features, users), seed)
        with capsys.disabled():
            print(f"seed {seed}: {summary}; with {features}")
        # The nodes stop while their network and their disks are still there.
        for node in chaos.cluster.nodes.values():
            node.stop()
