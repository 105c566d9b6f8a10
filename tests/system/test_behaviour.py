"""The behaviour suite over shared memory and TCP. KVD_LONG=1 runs every combination, at length."""

import itertools

import pytest

import behaviour_suite
import harness
from clusters import secret_file
from harness import LONG

EFFORT = 500 if LONG else {"asan": 30, "tsan": 10}.get(harness.BUILD.name, 100)
# ThreadSanitizer pays dearly for each byte, and values of two moves already take every path.
SIZES = ("--max-size", "2100K") if harness.BUILD.name == "tsan" and not LONG else ()
LINKS = ("shm", "tcp")

# Each pair of link, workers and GPU comes once in the short list.
SETUPS = (itertools.product(LINKS, (1, 3), (False, True)) if LONG else
          [("shm", 1, False), ("tcp", 3, False), ("shm", 3, True), ("tcp", 1, True)])


@pytest.fixture
def start(make_kvd):
    def start(env=None, **settings):
        return make_kvd({"listen": harness.free_endpoint(), **settings}, env=env)

    return start


@pytest.mark.parametrize("link, workers, gpu", SETUPS)
def test_behaviour(start, link, workers, gpu):
    env = behaviour_suite.stand_in() if gpu else None
    settings = {"gpu.memory": "32M", "gpu.min_value": "8K"} if gpu else {}
    daemon = start(env, memory="256M", workers=workers, **settings)
    groups = "abandoned,default,gpu" if gpu else "abandoned,default"
    behaviour_suite.run(daemon, link, groups, "--effort", EFFORT, *SIZES, env=env)
    harness.wait_until(lambda: daemon.stats()["pins"] == 0, "all pins to go")


@pytest.mark.unsanitized
def test_behaviour_inside_tls(start, tmp_path):
    secret = secret_file(tmp_path)
    daemon = start(memory="256M", **{"auth.secret_file": secret})
    behaviour_suite.run(daemon, "tls", "abandoned,default", "--effort", EFFORT // 2, *SIZES,
                        env={"KVD_SECRET_FILE": secret})


@pytest.mark.parametrize("link, size", [("shm", "1G"), ("tcp", "1G" if LONG else "256M")])
def test_the_largest_values(start, link, size):
    behaviour_suite.run(start(memory="1100M", workers=1), link, "huge", "--max-size", size)


@pytest.mark.unsanitized
def test_eight_mi_keys(start):
    behaviour_suite.run(start(memory="1G"), "shm", "capacity")


@pytest.mark.parametrize("link, workers", [("shm", 2), ("tcp", 1)])
def test_a_full_store(start, link, workers):
    behaviour_suite.run(start(memory="32M", workers=workers), link, "full", "--effort", EFFORT)


@pytest.mark.parametrize("copies", [2, pytest.param(3, marks=pytest.mark.unsanitized)])
def test_a_managed_cluster(make_managed, copies):
    cluster = make_managed(settings={"memory": "256M", "cluster.replicas": copies}).start()
    behaviour_suite.run(cluster["a"], "tcp" if copies == 2 else "shm", "default", "--effort",
                        100 if LONG else 10, *SIZES, env={"KVD_SECRET_FILE": cluster.secret})
