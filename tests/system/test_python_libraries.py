"""The Python package loads the RDMA libraries and libmemcached only when it needs them."""

import subprocess
import sys

import pytest

import harness
import python_package

pytestmark = pytest.mark.unsanitized

# Mounts of the process's own, which make it look as if the host had an RDMA device.
WITH_A_DEVICE = ["unshare", "--map-root-user", "--mount", "sh", "-ec",
                 "mount -t tmpfs none /sys/class; "
                 "mkdir -p /sys/class/infiniband/rxe0 /sys/class/infiniband_verbs/uverbs0; "
                 'exec "$@"', "sh"]
CONNECT = """
import re, sys, kvd
try:
    print(kvd.Client(sys.argv[1]).transport)
except kvd.Error as error:
    print(error)
print(*sorted(set(re.findall(r"lib(?:ibverbs|rdmacm|memcached|stdc..)(?=.so)",
                             open("/proc/self/maps").read()))))
"""


def connect(address, wrapper=(), **env):
    """Returns the link or the error, and the libraries that were loaded."""
    result = subprocess.run([*wrapper, sys.executable, "-c", CONNECT, address], text=True,
                            env=harness.environment({"PYTHONPATH": python_package.PATH, **env}),
                            capture_output=True, timeout=harness.TIMEOUT)
    assert result.returncode == 0, result.stderr
    outcome, libraries = result.stdout.splitlines()
    return outcome, libraries.split()


@pytest.fixture
def broken(tmp_path):
    """An environment in which the loader finds only unusable copies of the libraries."""
    for name in ("libibverbs.so.1", "librdmacm.so.1", "libmemcached.so.11"):
        (tmp_path / name).touch()
    return {"LD_LIBRARY_PATH": tmp_path}


@pytest.fixture
def device():
    if subprocess.run([*WITH_A_DEVICE, "true"], capture_output=True).returncode:
        pytest.skip("this user gets no mount namespace")
    return WITH_A_DEVICE


def test_shared_memory_and_tcp_load_nothing(kvd):
    assert connect(kvd.socket) == ("shm", [])
    assert connect(kvd.tcp) == ("tcp", [])


def test_a_registry_loads_libmemcached_or_names_it(memcached, broken):
    address = f"registry://{memcached.endpoint}/nobody"
    error, libraries = connect(address)
    assert "libmemcached" in libraries and "libmemcached" not in error
    assert connect(address, **broken)[0].startswith("libmemcached.so.11 is missing")


def test_without_libibverbs_rdma_names_it_and_a_bare_host_falls_back(kvd, device, broken):
    host = kvd.tcp.removeprefix("tcp://")
    assert connect(f"rdma://{host}", device, **broken)[0].startswith("libibverbs.so.1 is missing")
    assert connect(host, device, **broken) == ("tcp", [])
    link, libraries = connect(host, device)
    assert link == "tcp" and "libibverbs" in libraries


def test_a_preloaded_verbs_function_goes_first(kvd, device, tmp_path):
    (tmp_path / "layer.c").write_text("#include <fcntl.h>\n"
                                      "int ibv_is_fork_initialized(void) "
                                      f'{{ return creat("{tmp_path}/called", 0600); }}\n')
    subprocess.run(["cc", "-shared", "-fPIC", "layer.c", "-o", "layer.so"], cwd=tmp_path,
                   check=True)
    connect(kvd.tcp.replace("tcp", "rdma"), device, LD_PRELOAD=tmp_path / "layer.so")
    assert (tmp_path / "called").exists()
