"""The wheel, the worked example, the benchmark's reader, and the code in the docs."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import harness
import python_package
from installed import output

pytestmark = pytest.mark.unsanitized

PIP = ["-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]


def python(*arguments, path=python_package.PATH, server="", env=None):
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd="/", text=True, timeout=600,
                            env=harness.environment({"PYTHONPATH": path, "KVD_SERVER": server,
                                                     **(env or {})}),
                            capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_wheel_carries_the_library_and_the_types(kvd, tmp_path):
    python(*PIP, "wheel", "--no-index", "--no-build-isolation", "-w", tmp_path,
           harness.ROOT / "client" / "python", path="")
    wheel, = tmp_path.glob("kvd-*-cp39-abi3-*.whl")
    assert {"kvd/py.typed", "kvd/_native.pyi", "kvd/_native.abi3.so",
            "kvd/engines/__init__.py"} <= set(zipfile.ZipFile(wheel).namelist())
    site = tmp_path / "site"
    python(*PIP, "install", "--no-index", "--target", site, wheel, path="")
    native, = site.glob("kvd/_native*.so")
    needed = re.findall(r"NEEDED +(\S+)\.so", output("objdump", "-p", native))
    assert "libc" in needed and {name for name in needed if not name.startswith("ld-")} <= {
        "libc", "libm", "libdl", "libpthread"}

    version = python("-c", "import kvd; kvd.Client().put('key', b'hi'); print(kvd.__version__)",
                     path=site, server=kvd.socket)
    assert kvd.ctl("get", "key").stdout == b"hi"
    assert version.strip() in harness.run("kvd", "--version").stdout.decode()


def test_pip_installs_from_a_git_url(kvd, tmp_path):
    # A repository of its own has today's files, whether or not they are committed here.
    repository, site = tmp_path / "repository", tmp_path / "site"
    shutil.copytree(harness.ROOT, repository, symlinks=True,
                    ignore=shutil.ignore_patterns("build", ".git", "__pycache__"))
    no_settings = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_SYSTEM": "/dev/null"}
    for command in ["init"], ["add", "."], ["commit", "-m", "All"]:
        output("git", "-c", "user.name=Test", "-c", "user.email=test@localhost", *command,
               cwd=repository, env=no_settings)
    python(*PIP, "install", "--no-index", "--no-build-isolation", "--target", site,
           f"git+file://{repository}", path="", env={"CFLAGS": "-O0 -g0", "MAKEFLAGS": ""})
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"kvd"}
    assert (site / "kvd/py.typed").exists() and list(site.glob("kvd-*/**/LICENSE"))
    python("-c", "import kvd; kvd.Client().put('key', b'hi')", path=site, server=kvd.socket)
    assert kvd.ctl("get", "key").stdout == b"hi"


def test_the_example_reuses_prefixes_and_gets_the_same_state(make_kvd):
    def run(daemon):
        printed = python(harness.ROOT / "examples" / "llm_prefix_cache.py", daemon.socket)
        rows = re.findall(r"reused (\d+) of \d+ chunks, state (\w+)", printed)
        return [int(reused) for reused, _ in rows], [state for _, state in rows]

    full = make_kvd({"memory": "16M", "workers": 1})
    with python_package.pykvd.Client(full.socket) as client:
        with pytest.raises(python_package.pykvd.Full):
            client.put_many((str(i), bytes(100_000)) for i in range(200))
    reused, computed = run(full)
    assert reused == [0, 0, 0]

    daemon = make_kvd()
    assert run(daemon) == ([0, 6, 8], computed)
    assert run(daemon) == ([8, 9, 13], computed)


@pytest.mark.parametrize("options", [[], ["--register"]])
def test_the_benchmarks_reader(kvd, options):
    kvd.bench("--keys", 4, "--value-size", "1M", "--duration", 0)
    before = kvd.stats()["hits"]
    report = json.loads(python(harness.ROOT / "bench" / "python_read.py", kvd.socket, 4, 0.05,
                               *options))
    assert report["ops"] == kvd.stats()["hits"] - before - 1
    assert report["gb_per_s"] == pytest.approx(report["ops"] * 2**20 / report["seconds"] / 1e9)


def test_the_code_in_the_docs_runs(kvd):
    blocks = re.findall(r"```python\n(.*?)```", (harness.ROOT / "docs" / "python.md").read_text(),
                        re.DOTALL)
    assert blocks
    python("-c", "\n".join(block for block in blocks if "torch" not in block), server=kvd.socket)


@pytest.mark.parametrize("kind, counter", [("GET", "hits"), ("PUT", "puts")])
def test_the_benchmarks_pool_moves_what_it_counts(kvd, kind, counter):
    kvd.bench("--keys", 4, "--value-size", "1M", "--duration", 0)
    before = kvd.stats()[counter]
    report = json.loads(python(harness.ROOT / "bench" / "python_pool.py", kvd.socket, kind,
                               "registered", 4, 64, 2, 0.05))
    warming_up = 3 if kind == "GET" else 0
    assert 0 < report["ops"] == kvd.stats()[counter] - before - warming_up


def test_the_recipes_name_classes_that_exist():
    page = (harness.ROOT / "docs" / "llm-caching.md").read_text()
    recipes = [json.dumps(json.loads(text)) for text in re.findall(r"'(\{.*?\})'", page, re.DOTALL)]
    assert len(recipes) == 4
    for recipe in recipes:
        module = re.search(r'"kvd\.engines\.(\w+)"', recipe)[1]
        name = re.search(r'"Kvd\w+"', recipe)[0]
        source = (python_package.PATH / "kvd" / "engines" / f"{module}.py").read_text()
        assert name in re.search("__all__ = .*", source)[0]
