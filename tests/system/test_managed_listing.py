"""kvctl keys, dump and clear on a managed cluster whose slots move."""

import subprocess

import harness
from clusters import Cluster

KEYS = 6000


def names(prefix):
    # Long, so that a listing is many times what a pipe holds.
    return [b"%s-%0200d" % (prefix, number) for number in range(KEYS)]


class Stalled:
    """A kvctl that has begun its output, and waits in mid-scan for the rest to be read."""

    def __init__(self, cluster, *args):
        self.process = subprocess.Popen(
            [harness.program("kvctl"), "-s", cluster.tcp, "--secret-file", cluster.secret, *args],
            stdout=subprocess.PIPE, env=harness.environment(), bufsize=0)
        self.output = b""

    def __enter__(self):
        self.output = self.process.stdout.read(1)
        return self

    def finish(self):
        rest, _ = self.process.communicate(timeout=harness.TIMEOUT)
        assert self.process.returncode == 0
        return self.output + rest

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


def test_keys_dump_and_clear_are_exact_while_nodes_join_and_stop(make_managed, kvd):
    cluster = make_managed(settings={"cluster.lease": "2s"}).start("ab")
    kept = names(b"kept")
    with cluster.client() as client:
        client.put_many(dict.fromkeys(kept + names(b"doomed"), b"value"))
    of_b = cluster.ctl("keys", "--node", "b", "kept").stdout.split()
    assert sorted(of_b + cluster.ctl("keys", "--node", "a", "kept").stdout.split()) == kept

    with (Stalled(cluster, "keys", "kept") as keys, Stalled(cluster, "dump") as dump,
          Stalled(cluster, "keys", "--node", "b", "kept") as keys_of_b):
        cluster.add("c", {"workers": 3}).start()
        assert cluster.ctl("clear", "--yes", "doomed").stdout == b"%d\n" % KEYS
        cluster.wait_until_healthy()
        cluster["b"].stop()
        assert sorted(keys.finish().split()) == kept
        assert sorted(keys_of_b.finish().split()) == sorted(of_b)
        dumped = dump.finish()

    assert cluster.ctl("keys", "doomed").stdout == b""
    assert dumped.count(b"kept-") == KEYS
    kvd.ctl("load", input=dumped)
    assert sorted(kvd.ctl("keys", "kept").stdout.split()) == kept


def test_a_fixed_cluster_moves_to_a_managed_one(make_kvd, memcached, make_managed):
    fixed, managed = Cluster(make_kvd, [memcached], "ab"), make_managed().start("xy")
    fixed.bench("--keys", 500, "--value-size", "24-6000", "--duration", 0)
    fixed.ctl("put", "greeting", "hello")
    managed.ctl("load", input=fixed.ctl("dump").stdout)

    keys = sorted(fixed.ctl("keys", "-e").stdout.splitlines())
    assert len(keys) == 501 and sorted(managed.ctl("keys", "-e").stdout.splitlines()) == keys
    assert managed.ctl("get", "greeting").stdout == b"hello"

    fixed.ctl("clear", "--yes")
    fixed.ctl("load", input=managed.ctl("dump", "--node", "y").stdout)
    assert (sorted(fixed.ctl("keys", "-e").stdout.splitlines())
            == sorted(managed.ctl("keys", "-e", "--node", "y").stdout.splitlines()))
