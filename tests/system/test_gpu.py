"""The daemon and the library with a GPU that is absent, full, limited or failing."""

import os
import shutil
import subprocess
import tempfile

import pytest

import behaviour_suite
import harness
from behaviour_suite import stand_in

POOL = {"gpu.memory": "8M", "memory": "128M"}


@pytest.mark.parametrize("variables, settings, reason", [
    ({"FAKE_CUDA_DEVICES": 0}, {}, "no GPU"),
    ({"FAKE_CUDA_FAIL": "cuInit:0:1:34"}, {}, "stub"),
    ({}, {"gpu.device": 5}, "there is no GPU 5"),
    ({"FAKE_CUDA_MEMORY": 4}, {}, "out of memory"),
])
def test_a_gpu_that_is_not_there_stops_the_start(make_kvd, variables, settings, reason):
    said = make_kvd({**POOL, **settings}, env=stand_in(**variables), start=False).refused()
    assert reason in said and "gpu." in said


def test_a_missing_driver_stops_the_start(make_kvd):
    env = {"CUDA_VISIBLE_DEVICES": ""}  # For machines that do have one.
    assert "no GPU" in make_kvd(POOL, env=env, start=False).refused()


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_the_pool_fills_and_overflows(make_kvd, link):
    daemon = make_kvd({**POOL, "gpu.device": 1, "listen": harness.free_endpoint()}, env=stand_in())
    behaviour_suite.run(daemon, link, "gpu_pool", env=stand_in())


@pytest.mark.parametrize("daemon_variables, client_variables, direct", [
    ({}, {}, True),
    ({"FAKE_CUDA_FAIL": "cuMemHostRegister_v2"}, {"FAKE_CUDA_FAIL": "cuMemHostRegister_v2"}, True),
    ({}, {"FAKE_CUDA_DENY": "ipc"}, False),
    ({"FAKE_CUDA_DENY": "ipc"}, {}, False),
    ({"FAKE_CUDA_DEVICES": 0}, {}, False),
])
def test_gpu_buffers_go_by_ipc_or_else_by_staging(make_kvd, daemon_variables, client_variables,
                                                  direct):
    daemon = make_kvd(env=stand_in(**daemon_variables))
    output = behaviour_suite.run(daemon, "shm", "gpu", "--only", "*GPU_REGISTERED",
                                 "--max-size", "3M", env=stand_in(**client_variables))
    assert ("the buffer was reached directly" in output) == direct


@pytest.mark.unsanitized
def test_gpu_buffers_are_staged_if_another_users_daemon_cannot_open_them():
    """The stand-in's IPC handles open only for their own user."""
    if os.geteuid() != 0:
        pytest.skip("only root can run kvd as another user")
    driver = stand_in()["LD_LIBRARY_PATH"]
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        shutil.copy(f"{driver}/libcuda.so.1", directory)
        socket = f"{directory}/kvd.sock"
        daemon = subprocess.Popen(
            [shutil.copy(harness.BUILD / "bin/kvd", directory), "-o", f"socket={socket}", "-o",
             "memory=128M"], user=65534, group=65534, env={"LD_LIBRARY_PATH": directory},
            stderr=subprocess.PIPE, text=True)
        try:
            harness.wait_until(lambda: os.path.exists(socket), "the socket")
            suite = subprocess.run(
                [harness.BUILD / "tests/behaviour", "--groups", "gpu", "--only", "*GPU_REGISTERED",
                 "--max-size", "3M"], env={"KVD_SERVER": socket, "LD_LIBRARY_PATH": directory},
                capture_output=True, text=True, timeout=behaviour_suite.TIMEOUT)
        finally:
            daemon.terminate()
            log = daemon.communicate()[1]
    assert suite.returncode == 0 and "reached directly" not in suite.stdout, suite.stdout
    assert "cannot open the client's GPU memory" in log and daemon.returncode == 0


def test_a_stalled_daemon_leaves_gpu_buffers_alone(make_kvd):
    daemon = make_kvd({**POOL, "gpu.memory": "64M"}, env=stand_in())
    behaviour_suite.run(daemon, "shm", "gpu_stalled", "--max-size", "24M", env=stand_in())


@pytest.mark.parametrize("link, rule", [
    ("shm", "cuMemcpyAsync"), ("shm", "cuMemcpyAsync:1"), ("shm", "cuStreamQuery"),
    ("tcp", "cuMemcpyAsync"), ("tcp", "cuMemcpyAsync:1"), ("tcp", "cuStreamSynchronize")])
def test_a_failed_copy_keeps_the_old_value(make_kvd, tmp_path, link, rule):
    failing = tmp_path / "failing"
    daemon = make_kvd({**POOL, "listen": harness.free_endpoint()},
                      env=stand_in(FAKE_CUDA_FAIL=rule, FAKE_CUDA_FAIL_WHILE=failing))
    address = daemon.socket if link == "shm" else daemon.tcp
    old = os.urandom(3 << 20)
    harness.kvctl(address, "put", "key", input=old)

    failing.touch()
    harness.kvctl(address, "put", "key", input=os.urandom(3 << 20), status=3)
    assert harness.kvctl(address, "get", "key", status=3).stdout == b""
    harness.kvctl(address, "put", "small", "served")
    failing.unlink()

    assert harness.kvctl(address, "get", "key").stdout == old
    harness.wait_until(lambda: daemon.stats()["gpu_used"] == len(old), "the failed put's room")
    assert "CUDA error 999" in daemon.log()


@pytest.mark.unsanitized
def test_the_bundle_runs_from_a_copy_and_skips_without_a_gpu(tmp_path):
    def run(**variables):
        env = {"PATH": "/usr/bin:/bin", "EFFORT": "1", "MAX_SIZE": "256K", **stand_in(**variables)}
        return subprocess.run([copy / "run"], env={name: str(env[name]) for name in env}, cwd="/",
                              stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
                              timeout=behaviour_suite.TIMEOUT)

    stand_in()
    copy = tmp_path / "copy"
    subprocess.run([harness.ROOT / "tools" / "gpu-bundle", harness.BUILD, copy], check=True)
    assert sum(file.stat().st_size for file in copy.rglob("*")) < 64 << 20
    assert not list(copy.rglob("libcuda*"))

    without = run(FAKE_CUDA_DEVICES=0)
    assert without.returncode == 0 and "Skipped" in without.stdout, without.stdout
    broken = run(FAKE_CUDA_FAIL="cuMemAlloc_v2")
    assert broken.returncode == 1, broken.stdout
    passed = run()
    assert passed.returncode == 0, passed.stdout
    assert "cuMemcpy from GPU" in passed.stdout and "Stand-in GPU" in passed.stdout
