"""A cluster changes its secret in three passes while it serves."""

import hmac

import pytest

import harness
from clusters import SECRET, Cluster, secret_file
from managed import Load

NEW = b"the secret that comes next"


def is_sealed_with(secret, etcd):
    sealed, key = etcd.get(), hmac.digest(secret, b"kvd secret\0", "sha256")
    return sealed[-32:] == hmac.digest(key, b"kvd cluster map\0" + sealed[:-32], "sha256")


class Change:
    """Each node has files of its own, so that nodes can be at different passes."""

    PASSES = ((SECRET, NEW), (NEW, SECRET), (NEW, None))

    def __init__(self, directory, nodes):
        self.directory, self.nodes = directory, nodes
        self.files = {text: secret_file(directory, text, name)
                      for text, name in ((SECRET, "old"), (NEW, "new"))}
        for name, node in nodes.items():
            node.settings["auth.secret_file"] = None
            node.args = ["-c", self.write(name, SECRET, None)]

    def write(self, name, first, second):
        path = self.directory / f"{name}.conf"
        path.write_text(f'auth.secret_file = "{self.files[first]}";\n'
                        f'auth.second_secret_file = "{self.files.get(second, "")}";\n')
        return path

    def steps(self):
        """After each node's reload, yields the secrets that every node takes."""
        held = dict.fromkeys(self.nodes, {SECRET})
        for secrets in self.PASSES:
            for name, node in self.nodes.items():
                self.write(name, *secrets)
                assert "the secrets have changed" in node.reload()
                held[name] = set(secrets) - {None}
                yield [self.files[text] for text in set.intersection(*held.values())]

    def check_only_the_new_one_works(self):
        for node in self.nodes.values():
            for address in (node.tcp, node.tls):
                harness.kvctl(address, "ping", "--secret-file", self.files[SECRET], status=3)
            harness.kvctl(node.tls, "ping", "--secret-file", self.files[NEW])


@pytest.mark.parametrize("tls", [False, True])
def test_a_managed_cluster_changes_it_under_load(make_managed, tmp_path, tls):
    cluster = make_managed(sync="always", settings={"tls.required": tls})
    change = Change(tmp_path, {name: cluster.add(name) for name in "abc"})
    cluster.start()
    with Load(cluster) as load:
        for number, accepted in enumerate(change.steps()):
            for path in accepted:
                harness.kvctl(cluster.tcp, "ping", "--secret-file", path)
            if change.files[NEW] in accepted:
                cluster.secret.write_bytes(NEW)
            # In the middle of the second pass, the map changes and members dial each other anew.
            if number == 3:
                cluster["c"].restart()
                cluster.wait_until_healthy()
            load.advance()
    assert not load.errors
    change.check_only_the_new_one_works()

    # A cold start has only the map in etcd to go by, so that must have the new seal.
    harness.wait_until(lambda: is_sealed_with(NEW, cluster.etcd), timeout=15)
    for node in cluster.nodes.values():
        node.kill()
    cluster.start()
    load.check_all()


def test_a_stopped_cluster_starts_with_the_old_secret_as_its_second(make_managed, tmp_path):
    cluster = make_managed()
    change = Change(tmp_path, {"a": cluster.add("a", {"cluster.replicas": 1})})
    cluster.start("a")["a"].stop()
    change.write("a", NEW, None)
    assert "another secret" in cluster["a"].refused()
    change.write("a", NEW, SECRET)
    cluster["a"].start().stop()
    change.write("a", NEW, None)
    cluster["a"].start()
    change.check_only_the_new_one_works()


def test_an_idle_cluster_seals_its_map_anew_and_still_fails_over(make_managed, tmp_path):
    cluster = make_managed()
    change = Change(tmp_path, {name: cluster.add(name) for name in "abc"})
    before = cluster.start().etcd.get()
    for _ in change.steps():
        pass
    harness.wait_until(lambda: is_sealed_with(NEW, cluster.etcd), timeout=15)
    assert cluster.etcd.get()[:-32] == before[:-32]
    cluster.secret.write_bytes(NEW)
    cluster["a"].kill()
    with cluster.client() as client:
        client.put_many({f"key-{n}": b"v" for n in range(50)}, return_exceptions=True)
        assert cluster.stats_of("b")["cluster_failovers"] > 0


def test_a_fixed_clusters_registry_serves_both_secrets_meanwhile(make_kvd, memcached, tmp_path):
    cluster = Cluster(make_kvd, [memcached], secret=secret_file(tmp_path), start=False)
    change = Change(tmp_path, cluster.nodes)
    for node in cluster.nodes.values():
        node.start()
    cluster.wait_until_whole()
    for number, accepted in enumerate(change.steps()):
        for path in accepted:
            def works():
                return cluster.ctl("ping", "--secret-file", path, status=None).returncode == 0

            # A node publishes once a second, so the last to learn of the new secret takes a moment.
            assert harness.wait_until(works) if number == 2 else works()
    change.check_only_the_new_one_works()
    assert not any("does not share" in node.log() for node in cluster.nodes.values())
