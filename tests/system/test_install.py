"""make install and make uninstall, and what the library exports."""

import os
import re
import tempfile
from pathlib import Path

import pytest

import harness
from installed import make, output, use_installed

pytestmark = pytest.mark.unsanitized


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    path = tmp_path_factory.mktemp("prefix")
    make("install", f"PREFIX={path}")
    return path


def files_under(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir()}


def defined_symbols(*args):
    lines = output("nm", "--defined-only", "--extern-only", *args).splitlines()
    return {line.split()[2] for line in lines if len(line.split()) == 3 and " A " not in line}


@pytest.mark.parametrize("static", [False, True])
def test_what_is_installed_works_outside_the_checkout(prefix, tmp_path, make_kvd, static):
    use_installed(prefix / "bin", tmp_path, make_kvd, {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"},
                  static)


def test_the_unit_follows_the_prefix(prefix):
    unit = (prefix / "lib/systemd/system/kvd.service").read_text()
    assert f"ExecStart={prefix}/bin/kvd -c {prefix}/etc/kvd/kvd.conf\n" in unit


def test_a_private_prefixs_settings_start_for_the_user_who_owns_it(make_kvd):
    as_user = []
    # pytest's own directories are closed to other users.
    with tempfile.TemporaryDirectory(prefix="kvd-test-") as home:
        prefix = Path(home, "local")
        if os.geteuid() == 0:
            as_user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        assert "To start it" in make("install", f"PREFIX={prefix}")
        if as_user:
            output("chown", "-R", "65534:65534", home)
        env = {"XDG_RUNTIME_DIR": home}
        kvd = make_kvd({"socket": None, "memory": None}, args=["-c", prefix / "etc/kvd/kvd.conf"],
                       env=env, wrapper=as_user, start=False)
        kvd.program = prefix / "bin/kvd"
        kvd.start()
        # Without this socket, kvctl would turn to the machine's service.
        assert Path(home, "kvd.sock").is_socket()
        output(*as_user, prefix / "bin/kvctl", "put", "key", "value", env=env)
        kvd.restart()
        assert output(*as_user, prefix / "bin/kvctl", "get", "key", env=env) == "value"
        kvd.stop()

        make("uninstall", f"PREFIX={prefix}")
        assert {Path(name).parent for name in files_under(prefix)} == {Path("var/lib/kvd")}


def test_uninstall_removes_all_that_install_put(tmp_path):
    where = [f"DESTDIR={tmp_path}/a stage", "PREFIX=/usr"]
    make("install", *where)
    assert {"etc/kvd/kvd.conf", "usr/bin/kvd", "usr/lib/libkvd.so.0", "usr/include/kvd.h",
            "usr/lib/sysusers.d/kvd.conf", "usr/share/man/man3/kvd_put.3",
            "usr/share/bash-completion/completions/kvctl"} <= files_under(tmp_path / "a stage")
    make("uninstall", *where)
    assert files_under(tmp_path) == set()


def test_a_users_settings_are_never_overwritten_or_removed(tmp_path):
    conf = tmp_path / "etc/kvd/kvd.conf"
    conf.parent.mkdir(parents=True)
    conf.write_text("memory = 2G\n")
    for target in "install", "uninstall":
        assert "Kept" in make(target, f"DESTDIR={tmp_path}")
        assert conf.read_text() == "memory = 2G\n"


def test_the_library_exports_what_was_promised_and_no_more(prefix):
    promised = set((harness.ROOT / "tests/exported-symbols.txt").read_text().split())
    assert defined_symbols("--dynamic", prefix / "lib/libkvd.so") == promised

    names = {symbol.split("@")[0] for symbol in promised}
    header = (prefix / "include/kvd.h").read_text()
    assert set(re.findall(r"^KVD_API [^(]*\b(kvd_\w+)\(", header, re.M)) == names
    assert defined_symbols(prefix / "lib/libkvd.a") == names
    assert "[libkvd.so.0]" in output("readelf", "--dynamic", prefix / "lib/libkvd.so")


@pytest.mark.parametrize("line, offered", [
    ("kvd -o storage.", {"storage.dir=", "storage.sync="}),
    ("kvd --pr", {"--print-config"}),
    ("kvctl -s a sta", {"stat", "stats"}),
    ("kvctl put --if", {"--if-absent", "--if-version"}),
    ("kvctl get --if", set()),
    ("kvctl cluster re", {"remove", "replicas"}),
    ("kvctl cluster --f", {"--force"}),
    ("kvbench --dist z", {"zipf"}),
])
def test_bash_completes(prefix, line, offered):
    script = f"""source {prefix}/share/bash-completion/completions/kvd
        COMP_WORDS=({line}) COMP_CWORD={len(line.split()) - 1}
        _kvd "{prefix}/bin/${{COMP_WORDS[0]}}" "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        echo "${{COMPREPLY[@]}}" """
    assert set(output("bash", "-c", script).split()) == offered
