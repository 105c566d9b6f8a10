"""The daemon's life: signals, reloading, the log, and what it tells systemd."""

import grp
import os
import resource
import signal
import socket
import stat
import subprocess

import pytest

import harness


@pytest.fixture
def configured(make_kvd):
    """A daemon whose settings file is .conf."""
    kvd = make_kvd({"memory": None, "workers": 1}, start=False)
    kvd.conf = kvd.dir / "kvd.conf"
    kvd.conf.write_text("memory = 16M")
    kvd.args = ["-c", kvd.conf]
    return kvd.start()


def reload(kvd, text, said="reloaded the settings"):
    kvd.conf.write_text(text)
    kvd.signal(signal.SIGHUP)
    kvd.wait_for_log(said)


def test_sigint_stops_it_cleanly(kvd):
    kvd.signal(signal.SIGINT)
    assert kvd.wait() == 0
    assert not os.path.exists(kvd.socket)


@pytest.mark.unsanitized
@pytest.mark.parametrize("prefault", [False, True])
def test_memory_is_touched_at_the_start_only_with_prefault(make_kvd, prefault):
    kvd = make_kvd({"memory": "128M", "workers": 2, "prefault": prefault})
    with open(f"/proc/{kvd.pid}/statm") as statm:
        resident_mib = int(statm.read().split()[1]) * resource.getpagesize() >> 20
    assert resident_mib >= 128 if prefault else resident_mib < 64
    value = os.urandom(100 << 20)
    kvd.ctl("put", "large", input=value)
    assert kvd.ctl("get", "large").stdout == value


def test_a_reload_applies_what_it_can_and_names_the_rest(configured):
    value = bytes(1 << 20)
    for i in range(20):
        full = configured.ctl("put", i, input=value, status=None)
    assert full.returncode == 3

    reload(configured, "memory = 32M\nwhen_full = evict")
    assert "when_full is now evict" in configured.log()
    assert "memory cannot be reloaded" in configured.log()
    configured.ctl("put", "new", input=value)
    stats = configured.stats()
    assert stats["memory_limit"] == 16 << 20 and stats["evictions"] > 0


def test_a_wrong_file_changes_nothing(configured):
    configured.ctl("put", "key", "value")
    reload(configured, "when_full = evict\nmemroy = 16M", f"{configured.conf}:2:")
    assert "the old settings stay" in configured.log() and "is now" not in configured.log()
    assert configured.ctl("get", "key").stdout == b"value"


def test_the_log_level_follows_a_reload(configured):
    reload(configured, "memory = 16M\nlog.level = error", "log.level is now error")
    configured.stop()
    assert "stopped" not in configured.log()


def test_a_reload_names_a_changed_secret(make_kvd, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("the first of two secrets")
    kvd = make_kvd({"auth.secret_file": secret})
    secret.write_text("the second of two secrets")
    kvd.signal(signal.SIGHUP)
    kvd.wait_for_log("the secrets have changed")


def test_the_socket_takes_its_mode_and_group(make_kvd):
    assert stat.S_IMODE(os.stat(make_kvd().socket).st_mode) == 0o600
    group = grp.getgrgid(1 if os.geteuid() == 0 else os.getegid())
    info = os.stat(make_kvd({"socket_mode": "0660", "socket_group": group.gr_name}).socket)
    assert (stat.S_IMODE(info.st_mode), info.st_gid) == (0o660, group.gr_gid)


def test_it_raises_its_limit_on_open_files(make_kvd):
    kvd = make_kvd(wrapper=["prlimit", "--nofile=200:1000"])
    assert resource.prlimit(kvd.pid, resource.RLIMIT_NOFILE) == (1000, 1000)
    assert "limit of 1000 open files" in kvd.log()


@pytest.mark.parametrize("setting", ["listen", "memcached.listen", "metrics.listen"])
def test_a_taken_port_stops_the_start_and_leaves_nothing(make_kvd, setting):
    port = harness.free_port()
    with socket.create_server(("127.0.0.1", port)):
        kvd = make_kvd({setting: f"127.0.0.1:{port}"}, start=False)
        said = kvd.refused()
    assert setting in said and f"127.0.0.1:{port}" in said
    assert not os.path.exists(kvd.socket)


def test_systemd_hears_each_stage(make_kvd):
    kvd = make_kvd(start=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(kvd.dir / "notify"))
        systemd.settimeout(harness.TIMEOUT)

        def hear(line):
            assert any(line in systemd.recv(4096).decode().split("\n") for _ in range(1000))

        kvd.env = {"NOTIFY_SOCKET": kvd.dir / "notify", "WATCHDOG_USEC": 200000}
        kvd.start(wait=False)
        hear("READY=1")
        kvd.ctl("ping")
        for _ in range(3):
            hear("WATCHDOG=1")
        kvd.signal(signal.SIGHUP)
        hear("RELOADING=1")
        hear("READY=1")
        kvd.signal(signal.SIGTERM)
        hear("STOPPING=1")
        assert kvd.wait() == 0


def test_the_journal_gets_priorities_and_may_go_away(make_kvd):
    kvd = make_kvd(start=False)
    reader, writer = os.pipe()
    info = os.fstat(writer)
    env = harness.environment({"JOURNAL_STREAM": f"{info.st_dev}:{info.st_ino}"})
    kvd.process = subprocess.Popen([harness.program("kvd"), *kvd.arguments()], stderr=writer,
                                   env=env)
    os.close(writer)
    with open(reader) as journal:
        assert "<6>ready to serve\n" in journal
    kvd.stop()
