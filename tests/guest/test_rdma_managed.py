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
                       "rdma.enable": "true"}, guest=guest)
             for name, guest in (("a", rig.server), ("b", rig.client))]
    address = "rdma://" + ",".join(node.endpoint for node in nodes)
    rig.ctl(address, "cluster wait")
    return nodes, address


def test_loss_and_then_a_kill_lose_nothing(rig):
    nodes, address = start_cluster(rig)
    for node in nodes:
        stats = node.stats()
        assert stats["sessions_rdma"] > 0 and stats["sessions_tcp"] == 0

    rig.impair("loss 3%")
    rig.verify(address, f"{KEYS} --reads 50 --ops 600 --depth 8")
    rig.ctl(address, "cluster wait")

    before = nodes[1].stats()["gets"]
    load = rig.start_bench(address, f"{KEYS} --no-load --reads 50 --depth 8 --duration 20s")
    wait_until(lambda: nodes[1].stats()["gets"] > before)
    nodes[0].kill()
    report = json.loads(load.wait(300, check=False).stdout)
    print(report)
    assert report["wrong"] == report["misses"] == report["errors"] == 0 and report["unknown"] <= 8

    rig.verify(address, f"{KEYS} --no-load --reads 100 --dist sequential --ops 300")
    assert nodes[1].stats()["slots_primary"] == 4096
