"""Where the kernel really puts kvd's memory, in a guest whose CPU n is NUMA node n."""

import collections
import contextlib
import ctypes
import itertools
import re

import pytest

from rdma_rig import LONG, TIMEOUT, Rig, booted, command

MIB = 1 << 20
STORED_MIB = 24
REQUEST_RING_MIB = 1 / 16
AHEAD_MIB = 14  # what a node may have touched with nothing stored


@pytest.fixture(scope="module")
def guest():
    with booted(numa=True) as (only,):
        yield only


@pytest.fixture
def rig(guest):
    with contextlib.ExitStack() as stack:
        yield Rig(guest, guest, stack)


def keys_of(worker, workers):
    """As docs/protocol.md places them."""
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.argtypes, xxh3.restype = (ctypes.c_char_p, ctypes.c_size_t), ctypes.c_uint64
    keys = (b"key%d" % number for number in itertools.count())
    return (key for key in keys if (xxh3(key, len(key)) >> 32) * workers >> 32 == worker)


def fill(node, worker, workers, link="shm"):
    """Stores values that all belong to one worker."""
    keys = itertools.islice(keys_of(worker, workers), STORED_MIB)
    (node.guest.guests.share / "trace").write_bytes(b"\n".join(keys) + b"\n")
    address = node.address if link == "rdma" else node.socket
    node.guest.run(command(f"kvbench -s {address} {TIMEOUT} -q --depth 4 "
                           "--trace /share/trace --value-size 1M"))


def resident_mib(node, flag):
    """On each NUMA node, in the daemon's mappings that have this flag in /proc/PID/smaps."""
    smaps, places = node.guest.run(
        f"cd /proc/{node.job.pid}; cat smaps; echo ---; cat numa_maps").stdout.split("---\n")
    flags = dict(re.findall(r"^([0-9a-f]+)-.*?^VmFlags:(.*?)$", smaps, re.M | re.S))
    resident = collections.Counter()
    for line in places.splitlines():
        if flag in flags.get(line.split()[0], "").split():
            for number, pages in re.findall(r" N(\d+)=(\d+)", line):
                resident[int(number)] += int(pages) * 4096 / MIB
    return resident


def store_mib(node):
    """Only the store asks for huge pages."""
    return resident_mib(node, "hg")


@pytest.mark.parametrize("cpu, prefault", [(1, "false"), (1, "true")] + [(0, "false")] * LONG)
def test_the_store_lies_on_the_one_node_that_has_workers(rig, cpu, prefault):
    node = rig.node({"cpus": cpu, "prefault": prefault, "listen": None, "memory": "64M"})
    fill(node, 0, 1)
    resident = store_mib(node)
    assert resident[cpu] >= STORED_MIB and resident[1 - cpu] == 0


@pytest.mark.parametrize("cpus, link", [("0,1", "shm"), (None, "rdma")] + [(None, "shm")] * LONG)
def test_each_workers_values_lie_on_its_own_node(rig, cpus, link):
    node = rig.node({"workers": 2, "cpus": cpus})
    fill(node, 1, 2, link)
    resident = store_mib(node)
    assert resident[1] >= STORED_MIB and resident[0] <= AHEAD_MIB
    fill(node, 0, 2, link)
    assert store_mib(node)[0] >= STORED_MIB


def test_recovered_values_lie_on_their_workers_node(rig):
    node = rig.node({"workers": 2, "storage.dir": "/tmp/numa", "listen": None})
    fill(node, 1, 2)
    node.close()
    resident = store_mib(node.start())
    assert resident[1] >= STORED_MIB and resident[0] <= AHEAD_MIB


def test_prefault_divides_the_store_between_nodes(rig):
    node = rig.node({"workers": 2, "prefault": "true", "listen": None, "memory": "64M"})
    assert store_mib(node) == {0: 32, 1: 32}


def test_request_rings_lie_on_their_workers_nodes(rig):
    node = rig.node({"workers": 2})
    before = resident_mib(node, "nh")
    assert rig.handle(node.address).served("put 20")
    rings = resident_mib(node, "nh") - before
    assert min(rings[0], rings[1]) >= REQUEST_RING_MIB
