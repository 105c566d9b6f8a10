"""The behaviour suite over rdma://, between two guests. KVD_LONG=1 runs it at full effort.

Without that, the default groups run only on the strictest devices, and most of them again under the
sanitizers, with UC requests and two workers.
"""

import json

import pytest

from guests import ROOT
from rdma_rig import LONG, stand_in_gpu, strict

SMALL = "--max-size 3M" if LONG else "--max-size 200K"
GPU = {"gpu.memory": "32M", "gpu.min_value": "8K"}


@pytest.mark.parametrize("group", ["stalled", "restarts"] + ["abandoned", "default"] * LONG)
def test_behaviour(rig, group):
    rig.behave(rig.node({"workers": 2}), group, SMALL)


def test_a_full_store(rig):
    rig.use_jumbo_frames()
    only = "" if LONG else "--only 'a_full_store*'"
    rig.behave(rig.node({"memory": "32M" if LONG else "16M"}), "full", f"{SMALL} {only}")


def test_values_come_back_from_the_disk_tier(rig):
    """At full effort the directory takes 1.3 GiB of the host's disk."""
    memory, size, keys = ("128M", "2G", 1280) if LONG else ("8M", "32M", 16)
    values = f"--keys {keys} --value-size 1M --depth 2"
    rig.use_jumbo_frames()
    node = rig.node({"memory": memory, "when_full": "evict", "disk.size": size,
                     "disk.dir": "/share/tier" if LONG else "/tmp/tier"})
    bench = rig.start_bench(node.address, f"{values} --reads 100 --dist sequential --ops {keys}")
    report, stats = json.loads(bench.wait(300).stdout), node.stats()
    print(f"{report['misses']} misses, {stats['disk_drops']} drops")
    assert report["errors"] == report["wrong"] == stats["disk_errors"] == 0
    # A guest that stands still looks like a slow disk, for which values are dropped.
    assert report["gets"] == keys and report["misses"] <= stats["disk_drops"] < keys // 4
    assert stats["disk_hits"] >= keys // 2


def test_sizes_up_to_the_devices_largest_message(rig):
    rig.use_jumbo_frames()
    rig.behave(rig.node(), "sizes", "--max-size 9M --only 'sizes_around*ALLOCATED*'")


def test_the_largest_value(rig):
    rig.use_jumbo_frames()
    size = "256M" if LONG else "64M --only 'the_largest*ALLOCATED*'"
    rig.behave(rig.node({"memory": "400M"}), "huge", f"--max-size {size}")


def test_behaviour_on_the_strictest_devices(rig):
    fabric = strict(FABRIC="104,3")
    node = rig.node({"rdma.traffic_class": 104, "rdma.service_level": 3}, env=fabric)
    rig.behave(node, "default", SMALL, env=fabric)


def test_behaviour_under_the_sanitizers(rig):
    if not (ROOT / "build/asan/tests/behaviour").exists():
        pytest.skip("there is no sanitizer build; `make test` makes it")
    rig.use_jumbo_frames()
    groups = "default" if LONG else "basics,batches,async,model,ordering,buffers,torn,fork"
    rig.behave(rig.node({"workers": 2}, build="build/asan"), f"abandoned,{groups}", SMALL)


def test_plain_users_with_8_mib_of_memlock_are_served_through_staging(rig):
    rig.use_jumbo_frames()
    node = rig.node({"workers": 2}, plain=True)
    rig.behave(node, "basics,ordering", SMALL, plain=True)
    rig.verify(node.address, "--keys 2 --value-size 5M --depth 2 --ops 4 --reads 50", plain=True)
    assert node.stats()["bulk_bytes_staged"] > 10 << 20
    assert node.log.count("staging buffer") == 1 and "memlock limit of 8" in node.log


def test_gpu_memory_is_staged_where_the_nic_cannot_reach_it(rig):
    rig.use_jumbo_frames()
    node = rig.node(GPU, env=stand_in_gpu())
    rig.behave(node, "gpu", SMALL, env=stand_in_gpu())
    assert node.log.count("GPU memory go through a staging buffer") == 1
    assert node.stats()["bulk_bytes_staged"] > 0


def test_gpu_memory_is_reached_through_dma_buf(rig):
    env = {**stand_in_gpu(FAKE_CUDA_DENY="ordering"), **strict(DMABUF=1, UC=1)}
    node = rig.node(GPU, env=env)
    rig.behave(node, "gpu", SMALL, env=env)
    assert "reaches GPU memory through dma-buf" in node.log and "staging" not in node.log


def test_writes_to_each_device_of_a_value_are_proven(rig):
    env = {**stand_in_gpu(), **strict(DMABUF=1, GPU_RANGES="/share/gpu-ranges")}
    answer = rig.handle(rig.node(env=env).address, env=env).ask("mixed 200000")
    assert answer["ok"] == 1 and answer["bytes_direct"] == 400000


def test_a_failed_gpu_copy_fails_the_put_and_keeps_the_old_value(rig):
    failing = stand_in_gpu(FAKE_CUDA_FAIL="cuMemcpyAsync:0:1000000",
                           FAKE_CUDA_FAIL_WHILE="/tmp/gpu")
    node = rig.node(GPU, env=failing)
    rig.ctl(node.address, "put k old")
    rig.change(rig.server, "touch /tmp/gpu", "rm /tmp/gpu")
    assert rig.ctl(node.address, "put k </usr/bin/cat", check=False).returncode == 3
    assert rig.ctl(node.address, "get k").stdout == "old"
    node.wait_until_alone()
