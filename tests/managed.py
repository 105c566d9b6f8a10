"""Managed clusters of real daemons, and a load that checks every read."""

import collections
import json
import random
import shutil
import threading
import time

import harness
from clusters import secret_file
from python_package import pykvd

SMALL = (20, 200, 4096)
ALL_SIZES = (20, 20, 200, 200, 4096, 4097, 70_000, 300_000)


class Managed:
    """Nodes by name, in .nodes. With `sync`, each has a storage.dir under `directory`.

    They differ in their number of workers, as a real cluster's may.
    """

    def __init__(self, make_kvd, etcd, directory, *, sync=None, settings=None, env=None):
        self.make_kvd, self.etcd, self.directory, self.env = make_kvd, etcd, directory, env
        self.sync = sync
        self.secret = secret_file(directory)
        self.settings = {**etcd.settings, "auth.secret_file": self.secret, "rdma.enable": False,
                         **(settings or {})}
        self.nodes = {}

    def __getitem__(self, name):
        return self.nodes[name]

    def make(self, name, settings=None, **options):
        """A node that is not started, and that the cluster's own calls know nothing of."""
        disk = {"storage.dir": self.directory / name, "storage.sync": self.sync}
        return self.make_kvd({"cluster.node": name, "listen": harness.free_endpoint(),
                              "workers": 1 + len(self.nodes) % 2, **(disk if self.sync else {}),
                              **self.settings, **(settings or {})},
                             env=self.env, start=False, **options)

    def add(self, name, settings=None, **options):
        self.nodes[name] = self.make(name, settings, **options)
        return self.nodes[name]

    def start(self, names="abc"):
        """Starts these nodes all at once, and waits until the cluster is healthy."""
        nodes = [self.nodes.get(name) or self.add(name) for name in names]
        for node in nodes:
            node.start(wait=False)
        for node in nodes:
            node.wait_for_log("ready to serve")
        self.wait_until_healthy()
        return self

    @property
    def tcp(self):
        """All the nodes' addresses, with TLS if any of them requires it."""
        tls = any(node.settings.get("tls.required") for node in self.nodes.values())
        hosts = ",".join(node.settings["listen"] for node in self.nodes.values())
        return f"{'tls' if tls else 'tcp'}://{hosts}"

    def ctl(self, *args, **options):
        return harness.kvctl(self.tcp, "--secret-file", self.secret, *args, **options)

    def client(self, address=None, timeout=harness.TIMEOUT):
        return pykvd.Client(address or self.tcp, secret_file=self.secret, timeout=timeout)

    def wait_until_healthy(self):
        self.ctl("--timeout", "30s", "cluster", "wait")

    def stats_of(self, name):
        return json.loads(harness.kvctl(self[name].tcp, "--secret-file", self.secret, "stats",
                                        "--json", "--node", name).stdout)

    def kill_with_disk(self, name):
        self[name].kill()
        if self.sync:
            shutil.rmtree(self[name].settings["storage.dir"])


class Key:
    """The writes to one key, which one handle makes in order. None stands for a delete."""

    def __init__(self, name):
        self.name = name
        self.sizes = [None]
        self.floor = 0  # This write has been acknowledged or read, so none before it may be.
        self.lock = threading.Lock()

    def value(self, number):
        size = self.sizes[number]
        stamp = b"%d:%s;" % (number, self.name)
        return size and (stamp * (size // len(stamp) + 1))[:size]

    def saw(self, number):
        with self.lock:
            self.floor = max(self.floor, number)

    def check(self, found, floor):
        """`floor` is from before the read began."""
        possible = range(floor, len(self.sizes))
        number = next((number for number in possible if self.value(number) == found), None)
        assert number is not None, (f"{self.name} gave {found and found[:20]}, and not one of "
                                    f"the writes {floor} to {possible[-1]}")
        self.saw(number)


class Load:
    """Handles that each write keys of their own, and read everyone's. Use it in a `with`.

    It fails on a read that is stale, torn or wrongly missing, and on any error but `allowed` and a
    write's OutcomeUnknown. At the end it reads every key through a new handle.
    """

    HANDLES = 2
    KEYS_EACH = 150
    DEPTH = 12

    def __init__(self, cluster, sizes=ALL_SIZES, allowed=(), addresses=()):
        self.cluster, self.sizes, self.allowed = cluster, sizes, allowed
        self.addresses = addresses or [cluster.tcp] * self.HANDLES
        self.keys = [Key(b"key-%d" % number)
                     for number in range(self.KEYS_EACH * len(self.addresses))]
        self.rounds = [0] * len(self.addresses)
        self.errors = collections.Counter()
        self.failures = []
        self.stopping = threading.Event()
        self.threads = []

    def _round(self, client, writes, reads):
        batch = pykvd.Batch()
        for key, size in writes:
            key.sizes.append(size)
            batch.put(key.name, key.value(len(key.sizes) - 1)) if size else batch.delete(key.name)
        floors = [key.floor for key in reads]
        for key in reads:
            batch.get(key.name)

        results = client.run(batch, return_exceptions=True)
        for (key, _), result in zip(writes, results):
            if not self._failed(result, (pykvd.OutcomeUnknown, *self.allowed)):
                key.saw(len(key.sizes) - 1)
        for key, floor, result in zip(reads, floors, results[len(writes):]):
            if not self._failed(result, self.allowed):
                key.check(result, floor)

    def _failed(self, result, allowed):
        if isinstance(result, allowed):
            self.errors[type(result).__name__] += 1
        elif isinstance(result, Exception):
            raise result
        return isinstance(result, Exception)

    def _run(self, index, address):
        chance = random.Random(index)
        own = self.keys[index::len(self.addresses)]
        try:
            with self.cluster.client(address) as client:
                self._round(client, [(key, chance.choice(self.sizes)) for key in own], [])
                while not self.stopping.wait(0.005):
                    self._round(client, [(key, chance.choice((None, *self.sizes)))
                                         for key in chance.sample(own, self.DEPTH // 3)],
                                chance.sample(self.keys, self.DEPTH * 2 // 3))
                    self.rounds[index] += 1
        except BaseException as failure:
            self.failures.append(failure)

    def advance(self, rounds=20):
        """Returns once each handle has done this many more rounds."""
        def done():
            if self.failures:
                raise self.failures[0]
            return all(now >= then + rounds for now, then in zip(self.rounds, before))

        before = list(self.rounds)
        harness.wait_until(done, "the load to go on")

    def run_for(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.advance()

    def check_all(self):
        floors = [key.floor for key in self.keys]
        with self.cluster.client() as client:
            values = client.get_many([key.name for key in self.keys])
        for key, floor, value in zip(self.keys, floors, values):
            key.check(value, floor)

    def _stop(self):
        self.stopping.set()
        for thread in self.threads:
            thread.join()
        print(f"the load did {self.rounds} rounds, with the errors {dict(self.errors)}")

    def __enter__(self):
        self.threads = [threading.Thread(target=self._run, args=each)
                        for each in enumerate(self.addresses)]
        for thread in self.threads:
            thread.start()
        try:
            self.advance()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, kind, *_):
        self._stop()
        if self.failures:
            raise self.failures[0]
        if not kind:
            self.check_all()
