"""Every later release must open what a cluster of this format has stored.

The sample has the map from etcd, and the storage.dir of both members as a kill left them. The
members listened on ports 1 and 2 of the loopback address, and had the tests' usual secret.
"""

import json
import shutil

import pytest

import harness

SAMPLE = harness.ROOT / "tests/data/cluster-1"
VALUES = {b"key-%d" % number: b"value %d" % number for number in range(1, 20)}


def stored(cluster):
    keys = cluster.ctl("keys").stdout.split()
    with cluster.client() as client:
        return dict(zip(keys, client.get_many(keys)))


@pytest.mark.parametrize("kept", ["a b map", "a b", "a map", "b map"])
def test_sample_of_format_1_opens_whole(make_managed, etcd, tmp_path, kept):
    for name in kept.split():
        if name == "map":
            etcd.put((SAMPLE / name).read_bytes())
        else:
            shutil.copytree(SAMPLE / name, tmp_path / name)

    cluster = make_managed(sync="always", settings={"cluster.replicas": 2}).start("ab")
    state = json.loads(cluster.ctl("cluster", "--json").stdout)
    assert [member["name"] for member in state["members"]] == ["a", "b"]
    assert state["replicas"] == 2 and state["epoch"] > 5
    assert stored(cluster) == VALUES
