"""A managed cluster whose nodes and clients all talk over RDMA."""

import json

from rdma_rig import wait_until

KEYS = "--keys 300 --value-size 12-9K"


def start_cluster(rig):
    url = f"http://{rig.server.address}:2379"
    rig.background(rig.server, f"""
        rm -rf /tmp/etcd
        exec etcd --data-dir /tmp/etcd --listen-client-urls {url} --advertise-client-urls {url} \\
          --listen-peer-urls http://127.0.0.1:2380""")
    # An emulated guest on a busy machine can stand still for seconds.
    nodes = [rig.node({"cluster.etcd": url, "cluster.node": name, "cluster.lease": "5s",
                       "rdma.enable": "true"}, guest=guest, start=False)
             for name, guest in (("a", rig.server), ("b", rig.client))]
    nodes[0].start()
    return nodes, "rdma://" + ",".join(node.endpoint for node in nodes)


def wait_for_gets(node):
    before = node.stats()["gets"]
    wait_until(lambda: node.stats()["gets"] > before)


def join_and_restart_under_load(rig, nodes, address):
    load = rig.start_bench(nodes[0].address, f"{KEYS} --reads 50 --depth 4 --duration 10m")
    wait_for_gets(nodes[0])
    nodes[1].start()
    rig.ctl(address, "cluster wait")
    nodes[0].close()
    nodes[0].start()
    rig.ctl(address, "cluster wait")
    wait_for_gets(nodes[0])
    load.signal("INT")
    report = json.loads(load.wait(300, check=False).stdout)
    assert report["wrong"] == report["misses"] == report["errors"] == report["unknown"] == 0


def test_a_join_and_a_restart_give_no_error_and_loss_and_a_kill_lose_nothing(rig):
    nodes, address = start_cluster(rig)
    join_and_restart_under_load(rig, nodes, address)
    for node in nodes:
        stats = node.stats()
        assert stats["sessions_rdma"] > 0 and stats["sessions_tcp"] == 0

    rig.impair("loss 3%")
    rig.verify(address, f"{KEYS} --reads 50 --ops 600 --depth 8")
    rig.ctl(address, "cluster wait")

    load = rig.start_bench(address, f"{KEYS} --no-load --reads 50 --depth 8 --duration 10m")
    wait_for_gets(nodes[1])
    nodes[0].kill()
    wait_until(lambda: nodes[1].stats()["slots_primary"] == 4096)
    wait_for_gets(nodes[1])
    load.signal("INT")
    report = json.loads(load.wait(300, check=False).stdout)
    print(report)
    assert report["wrong"] == report["misses"] == report["errors"] == 0 and report["unknown"] <= 8

    rig.verify(address, f"{KEYS} --no-load --reads 100 --dist sequential --ops 300")
