"""Takes turns between kvd and Mooncake Store with the same pool, keys and batches. Prints JSON.

It starts both stores itself, so that it and they can run in a network that has only loopback.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import json
import os
import random
import socket
import time
from pathlib import Path
from typing import Any, Iterator, Sequence, Union

import mooncake
import numpy as np
from mooncake.store import MooncakeDistributedStore

import kvd
from bench.servers import Failure, Kvd, Server, free_port

KIB, MIB = 1 << 10, 1 << 20
STORE_SIZE, POOL_SIZE = 1024 * MIB, 256 * MIB
# Each block's name and size, and the blocks in a batch.
BLOCKS = (("64 KiB", 64 * KIB, 128), ("2 MiB", 2 * MIB, 16), ("32 MiB", 32 * MIB, 4))
LOOKUP_KEYS = 128
LEASE_S = 5


class KvdStore:
    def __init__(self, address: str, pool: Any) -> None:
        self.client = kvd.Client(address)
        self.client.register(pool)
        self.pool = pool

    def cut_pool(self, size: int) -> None:
        self.pages = kvd.Pages([self.pool.reshape(-1, size)])

    def put(self, keys: list[str], places: list[int]) -> None:
        self.client.put_many(zip(keys, [self.pages[place] for place in places]), if_absent=True)

    def get(self, keys: list[str], places: list[int]) -> Sequence[object]:
        return self.client.get_many_into(zip(keys, [self.pages[place] for place in places]))

    def count(self, keys: list[str]) -> int:
        """As Mooncake's lookup does, this answers for each key and leases what it finds."""
        return self.client.lookup_many(keys, lease=LEASE_S).count(True)

    def clear(self) -> None:
        self.client.clear("")

    def close(self) -> None:
        self.client.close()


class MooncakeStore:
    def __init__(self, master: str, own_memory: int, pool: Any) -> None:
        self.store = MooncakeDistributedStore()
        self.address = pool.ctypes.data
        if (self.store.setup("127.0.0.1", "P2PHANDSHAKE", own_memory, 16 * MIB, "tcp", "", master)
                or self.store.register_buffer(self.address, pool.nbytes)):
            raise Failure("Mooncake's client did not start")

    def cut_pool(self, size: int) -> None:
        self.size = size

    def _where(self, places: list[int]) -> tuple[list[int], list[int]]:
        return [self.address + place * self.size for place in places], [self.size] * len(places)

    def put(self, keys: list[str], places: list[int]) -> None:
        if any(self.store.batch_put_from(keys, *self._where(places))):
            raise Failure("Mooncake refused a put")

    def get(self, keys: list[str], places: list[int]) -> Sequence[object]:
        return list(self.store.batch_get_into(keys, *self._where(places)))

    def count(self, keys: list[str]) -> int:
        return int(self.store.batch_is_exist(keys).count(1))

    def clear(self) -> None:
        self.store.remove_all(force=True)

    def close(self) -> None:
        self.store.close()


Store = Union[KvdStore, MooncakeStore]
_serial = itertools.count()


def new_keys(count: int) -> list[str]:
    """Keys like the engines'. They are always new, since Mooncake skips a put to an old one."""
    return [hashlib.sha256(b"%d" % next(_serial)).hexdigest() for _ in range(count)]


def move_pool(store: Store, pool: Any, size: int, batch: int) -> tuple[float, float]:
    """Stores all the pool's blocks, reads them back in another order, and returns both times."""
    count = len(pool) // size
    keys, marks = new_keys(count), pool.view(np.uint64).reshape(count, -1)[:, -1]
    marks[:] = np.arange(count)

    def batches() -> list[tuple[list[str], list[int]]]:
        order = random.sample(range(count), count)
        return [([keys[place] for place in order[first:first + batch]], order[first:first + batch])
                for first in range(0, count, batch)]

    store.cut_pool(size)
    puts, gets = batches(), batches()
    began = time.perf_counter()
    for names, places in puts:
        store.put(names, places)
    put_seconds = time.perf_counter() - began
    marks[:] = count
    began = time.perf_counter()
    sizes = [store.get(names, places) for names, places in gets]
    get_seconds = time.perf_counter() - began
    if set(itertools.chain(*sizes)) != {size} or (marks != np.arange(count)).any():
        raise Failure(f"{type(store).__name__} did not give back what was stored")
    store.clear()
    return put_seconds, get_seconds


def lookups_a_second(store: Store, seconds: float) -> float:
    keys = new_keys(LOOKUP_KEYS)
    store.cut_pool(BLOCKS[0][1])
    store.put(keys, list(range(LOOKUP_KEYS)))
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        if store.count(keys) != LOOKUP_KEYS:
            raise Failure(f"{type(store).__name__} did not find what was stored")
        count += 1
    store.clear()
    return count / elapsed


def one_repeat(store: Store, pool: Any, seconds: float) -> Iterator[tuple[str, float]]:
    for name, size, batch in BLOCKS:
        times = [move_pool(store, pool, size, batch)]
        while sum(put + get for put, get in times) < seconds:
            times.append(move_pool(store, pool, size, batch))
        for kind, column in zip(("PUT", "GET"), zip(*times)):
            yield f"{name} {kind}", len(times) * len(pool) / sum(column) / 1e9
    yield "lookups", lookups_a_second(store, seconds) / 1000


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_mooncake(stack: contextlib.ExitStack, stem: Path, remote: bool, cpus: list[int],
                   pool: Any) -> MooncakeStore:
    """On one host the values lie in the client's own process, which is Mooncake's fastest way."""
    def start(name: str, port: int, *options: str) -> None:
        stack.enter_context(Server([Path(mooncake.__file__).with_name(name), *options], cpus,
                                   stem.with_suffix(f".{name}"), lambda: listens(port)))

    port = free_port()
    master = f"127.0.0.1:{port}"
    start("mooncake_master", port, f"--rpc_port={port}", f"--metrics_port={free_port()}",
          "--enable_metric_reporting=false")
    if remote:
        port = free_port()
        start("mooncake_client", port, "--host=127.0.0.1", f"--port={port}", "--protocol=tcp",
              "--metadata_server=P2PHANDSHAKE", f"--master_server_address={master}",
              f"--global_segment_size={STORE_SIZE}")
    else:
        os.environ["MC_STORE_MEMCPY"] = "1"
    return MooncakeStore(master, 0 if remote else STORE_SIZE, pool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("stem", type=Path, help="the start of the names of sockets and logs")
    parser.add_argument("link", choices=["host", "tcp"])
    parser.add_argument("cpus", type=int, nargs=2, help="the servers' CPU and the client's")
    parser.add_argument("repeats", type=int)
    parser.add_argument("seconds", type=float, help="of each store's turn in a repeat")
    arguments = parser.parse_args()

    # Mooncake logs to the standard output too.
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ["GLOG_minloglevel"] = "2"
    server_cpu, client_cpu = arguments.cpus
    remote = arguments.link == "tcp"
    pool = np.ones(POOL_SIZE, np.uint8)
    samples: dict[str, dict[str, list[float]]] = {}
    with contextlib.ExitStack() as stack:
        # Mooncake has many threads, which may use both CPUs. kvd's two have one each.
        os.sched_setaffinity(0, arguments.cpus)
        daemon = stack.enter_context(Kvd(arguments.build / "bin", arguments.stem, {
            "memory": STORE_SIZE, "workers": 1, "cpus": server_cpu, "when_full": "evict",
            "listen": f"127.0.0.1:{free_port()}"}, ()))
        stores: dict[str, Store] = {
            "kvd": KvdStore(daemon.tcp if remote else daemon.socket, pool),
            "mooncake": start_mooncake(stack, arguments.stem, remote, arguments.cpus, pool)}
        for name, store in stores.items():
            stack.callback(store.close)
            samples[name] = collections.defaultdict(list)
            # A store's first writes to its memory are slower, and it may take that memory in turns.
            for _ in range(STORE_SIZE // POOL_SIZE):
                move_pool(store, pool, *BLOCKS[1][1:])
        for _, (name, store) in itertools.product(range(arguments.repeats), stores.items()):
            os.sched_setaffinity(0, [client_cpu] if name == "kvd" else arguments.cpus)
            for figure, value in one_repeat(store, pool, arguments.seconds / (len(BLOCKS) + 1)):
                samples[name][figure].append(value)
    print(json.dumps(samples), file=report, flush=True)


if __name__ == "__main__":
    main()
