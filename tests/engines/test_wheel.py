"""The one wheel: it keeps to manylinux's rules, and works on other Pythons and beside torch."""

import glob
import json
import os
import subprocess
import sys
import zipfile

import pytest

import harness
import python_package

# Further interpreters to try, as a pattern such as ~/.pyenv/versions/3.*/bin/python.
PYTHONS = [sys.executable, *sorted(glob.glob(os.path.expanduser(os.getenv("KVD_PYTHONS", ""))))]
USE = """
import kvd, sys
with kvd.Client(sys.argv[1]) as client:
    pool = client.allocate(1 << 20)
    pages = kvd.Pages([memoryview(pool).cast("B", (2, 1 << 19))])
    client.put("key", b"x" * (1 << 19))
    client.submit(kvd.Batch().get_into("key", pages[1]))
    assert client.poll(None)[0].results() == [1 << 19] and bytes(pool).count(b"x") == 1 << 19
    assert client.lookup_prefix(["key"]) == 1 and list(client.keys()) == [b"key"]
    for _ in range(100_000):  # A lost reference to None would end the interpreter.
        client._handle.flush()
"""


def output(*command, **env):
    return subprocess.check_output(command, text=True, cwd=harness.ROOT,
                                   env=harness.environment(env))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output("make", "wheel", f"WHEEL_DIRECTORY={folder}", PYTHONPATH="")
    found, = folder.glob("kvd-*-cp39-abi3-*.whl")
    return found


def test_auditwheel_passes_it_without_adding_a_library(wheel, tmp_path):
    output("auditwheel", "repair", "--wheel-dir", tmp_path, wheel)
    repaired, = tmp_path.glob("kvd-*-cp39-abi3-manylinux*.whl")
    names = zipfile.ZipFile(repaired).namelist()
    assert [name for name in names if ".so" in name] == ["kvd/_native.abi3.so"]


def test_it_keeps_to_the_stable_abi(wheel):
    report = subprocess.run(["abi3audit", "--report", wheel], capture_output=True).stdout
    (spec,) = json.loads(report)["specs"].values()
    result = spec["wheel"][0]["result"]
    assert result["non_abi3_symbols"] == []
    # 3.9 and 3.10 have these three too, as client/python/native/stable_abi.h explains.
    assert set(result["future_abi3_objects"]) == {"PyObject_GetBuffer", "PyBuffer_FillInfo",
                                                  "PyBuffer_Release"}


@pytest.mark.parametrize("python", PYTHONS)
def test_it_works_on_another_python(wheel, kvd, tmp_path, python):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    for address in (kvd.socket, kvd.tcp):
        output(python, "-c", USE, address, PYTHONPATH=tmp_path)


def test_importing_it_first_leaves_torch_whole():
    assert output(sys.executable, "-c", "import kvd, torch; print(int(torch.ones(3).sum()))",
                  PYTHONPATH=python_package.PATH) == "3\n"
