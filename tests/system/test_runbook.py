"""Runs every code block of docs/runbook.md, as written, against real kvd, kvctl and etcd.

The machines are namespaces, and ssh, sudo, systemctl and apt-get are the stand-ins of
tests/service_hosts.py. One etcd answers to all three of the runbook's names.
"""

import json
import os
import re
import shutil
import subprocess
import tarfile
import time

import pytest

import harness
import service_hosts
from own_network import HUB, in_own_network
from python_package import pykvd

pytestmark = pytest.mark.unsanitized

THREE = ["node1", "node2", "node3"]
ALIASES = {"etcd1": HUB, "etcd2": HUB, "etcd3": HUB, "old1": "127.0.0.1"}


def blocks_by_section():
    text = (harness.ROOT / "docs/runbook.md").read_text()
    sections = {part.partition("\n")[0]: re.findall(r"^```sh\n(.*?)^```$", part, re.M | re.S)
                for part in re.split(r"^## ", text, flags=re.M)}
    assert 2 * sum(map(len, sections.values())) == text.count("```"), "a block is not marked sh"
    return sections


class Operator:
    """Follows the runbook at the desk, and knows what the cluster should hold."""

    def __init__(self, machines):
        self.machines = machines
        self.home = machines["desk"].root / "home"
        self.unrun = blocks_by_section()
        self.preamble = self.unrun["Before you begin"].pop()
        self.values = {}

    def shell(self, commands, status=0, typed=b""):
        """Runs them in a new shell on a terminal. Any command that fails ends it."""
        # set -e overlooks a failure before an &&, but the line's status shows it.
        checked = re.sub(r"^(\w.* && .*[^}\n])$", r"\1 || exit", commands, flags=re.M)
        keyboard, terminal = os.openpty()
        os.write(keyboard, typed)
        try:
            result = subprocess.run(
                [self.machines["desk"].enter, "bash", "-eo", "pipefail", "-c",
                 self.preamble + checked], stdin=terminal, stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT, text=True, timeout=3 * harness.TIMEOUT)
        finally:
            os.close(keyboard)
            os.close(terminal)
        assert status in (None, result.returncode), f"{commands}\n{result.stdout}"
        return result.stdout

    def follow(self, section, **options):
        """Runs the section's next block, and returns what it printed."""
        began = time.monotonic()
        output = self.shell(self.unrun[section].pop(0), **options)
        print(f"---- {section}, in {time.monotonic() - began:.1f} s\n{output}")
        return output

    def ctl(self, *args):
        result = harness.kvctl(self.address, "--secret-file", self.home / "secret", *args,
                               status=None)
        return json.loads(result.stdout)

    @property
    def address(self):
        return "tcp://" + ",".join(self.machines[name].address for name in THREE)

    def client(self):
        return pykvd.Client(self.address, secret_file=self.home / "secret", timeout=harness.TIMEOUT)

    def write(self, client):
        """Adds keys, and changes one, so that a copy from before would show."""
        stamp = b"%d;" % len(self.values)
        fresh = {b"%s%d" % (stamp, number): stamp * 10 for number in range(100)}
        fresh[b"large"] = stamp * 20_000
        client.put_many(fresh)
        self.values.update(fresh)

    def check_keys(self):
        with self.client() as client:
            assert sorted(client.keys()) == sorted(self.values)
            assert client.get_many(self.values) == list(self.values.values())
            self.write(client)

    def check(self, names=THREE):
        self.check_keys()
        view = self.ctl("cluster", "wait", "--json", "--timeout", "1m")
        assert sorted(member["name"] for member in view["members"]) == names
        assert view["healthy"] and all(member["primaries"] for member in view["members"])
        return view

    def kill(self, name):
        """Returns once the others have all noticed."""
        self.machines[name].kill()
        harness.wait_until(
            lambda: all(self.ctl("stats", "--json", "--node", other)["cluster_peers_down"]
                        for other in THREE if other != name), f"{name} to be missed")

    def install_afresh(self, names):
        for name in names:
            self.machines[name].kill()
        for name in names:
            self.machines[name].install_afresh()


def grow_a_single_node(operator):
    operator.install_afresh(THREE)
    with pykvd.Client(str(operator.machines["node1"].root / "run/kvd/kvd.sock")) as client:
        operator.write(client)
    operator.follow("Turn a single node into a cluster")
    operator.check()


def set_up(operator, etcd):
    operator.install_afresh(THREE)
    operator.values.clear()
    etcd.lose_data()
    etcd.start()
    operator.follow("Set up a cluster")
    operator.check()
    operator.follow("Change the copies or the lease")
    view = operator.check()
    assert (view["replicas"], view["lease_ms"]) == (3, 2000)
    # The other sections are harder with the default, where no node has every key.
    operator.shell("kvctl cluster replicas 2")


def move_a_fixed_cluster(operator, make_kvd, registry):
    secret = operator.home / "old-secret"
    harness.run("kvctl", "secret", secret)
    old = [make_kvd({"listen": listen, "auth.secret_file": secret, "cluster.node": name,
                     "cluster.members": "old1,old2", "registry.servers": registry.endpoint})
           for name, listen in (("old1", "127.0.0.1:7611"), ("old2", harness.free_endpoint()))]
    harness.kvctl("127.0.0.1", "--secret-file", secret, "cluster", "wait", "--timeout", "1m")
    with pykvd.Client("127.0.0.1", secret_file=secret) as client:
        operator.write(client)
    operator.follow("Move a fixed cluster")
    for node in old:
        node.stop()
    operator.check()


def add_and_retire(operator):
    operator.install_afresh(["node4"])
    operator.follow("Add a node")
    operator.check([*THREE, "node4"])
    operator.follow("Retire a node")
    operator.check()
    node = operator.machines["node4"]
    assert not (node.is_running() or node.is_enabled or os.listdir(node.root / "var/lib/kvd"))


def lose_nodes(operator):
    operator.kill("node2")
    assert "bring back node node2" in operator.follow("Replace a dead node", status=3)
    operator.check_keys()
    operator.install_afresh(["node2"])
    operator.follow("Replace a dead node")
    operator.check()

    operator.shell("enrol node5")
    operator.check([*THREE, "node5"])
    operator.kill("node5")
    assert "no key will be lost" in operator.follow("Give up a dead node", typed=b"y\n")
    operator.check()


def restart_one_by_one(operator):
    operator.follow("Change memory or workers")
    for member in operator.check()["members"]:
        assert (member["memory_limit"], member["workers"]) == (2 << 30, 2)

    with tarfile.open(operator.home / "kvd_9_amd64.deb", "w", dereference=True) as package:
        package.add(harness.program("kvd"), "kvd")
        package.add(harness.ROOT / "debian/kvd.postinst", "postinst")
    assert "not ready" not in operator.follow("Upgrade")
    operator.check()
    for machine in map(operator.machines.get, THREE):
        assert (machine.root / "run/bin/postinst").exists()
        assert os.path.samefile(f"/proc/{machine.process.pid}/exe", machine.root / "run/bin/kvd")


def stop_and_start(operator):
    operator.follow("Stop and start the whole cluster")
    assert not any(operator.machines[name].is_running() for name in THREE)
    operator.follow("Stop and start the whole cluster")
    operator.check()


def lose_etcd(operator, etcd):
    etcd.lose_data()
    harness.wait_until(lambda: all(operator.ctl("stats", "--json", "--node", name)["etcd_down"]
                                   for name in THREE), "etcd to be missed")
    assert "AT RISK: etcd fails" in operator.follow("Lose etcd")
    operator.check_keys()
    etcd.start()
    operator.follow("Lose etcd")
    assert etcd.get("/kvd/prod/map")
    operator.check()


def back_up_and_restore(operator):
    operator.follow("Back up")
    saved = dict(operator.values)
    operator.check()
    operator.follow("Restore")
    operator.values = dict(saved)
    operator.check()

    for machine in map(operator.machines.get, THREE):
        machine.kill()
        shutil.rmtree(machine.root / "var/lib/kvd")
        (machine.root / "var/lib/kvd").mkdir()
        machine.start(block=False)
    for machine in map(operator.machines.get, THREE):
        harness.wait_until((machine.root / "var/lib/kvd/manifest").exists, "the node to start")
    operator.follow("Restore")
    operator.values = saved
    assert operator.check()["cluster"] == "prod2"


@in_own_network
def test_every_command_of_the_runbook_works_as_written(tmp_path, make_etcd, make_kvd,
                                                       make_memcached):
    with service_hosts.machines([*THREE, "node4", "node5"], ALIASES) as machines:
        etcd = make_etcd(start=False, host=HUB)
        etcd.args += ["--listen-client-urls", f"{etcd.url},http://{HUB}:2379"]
        etcd.start()
        operator = Operator(machines)
        operator.follow("Write the settings")
        grow_a_single_node(operator)
        set_up(operator, etcd)
        move_a_fixed_cluster(operator, make_kvd, make_memcached())
        add_and_retire(operator)
        lose_nodes(operator)
        restart_one_by_one(operator)
        stop_and_start(operator)
        lose_etcd(operator, etcd)
        back_up_and_restore(operator)
        assert not [section for section, blocks in operator.unrun.items() if blocks]
