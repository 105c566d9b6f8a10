"""The installed service, under a real systemd. The tests share one guest."""

import re

import pytest

from guests import Guests, why_not
from installed import make

KVCTL = "/usr/bin/kvctl"
MODPROBE = "/usr/bin/nvidia-modprobe"
RDMA_SETTINGS = 'listen = "192.0.2.1"; auth.secret_file = "/etc/kvd/secret";'


@pytest.fixture(scope="module")
def guest():
    if reason := why_not():
        pytest.skip(reason)
    with Guests(systemd=True) as (guest,):
        make("install", f"DESTDIR={guest.guests.share}/stage", "PREFIX=/usr")
        guest.run(f"""
            cd /share/stage
            cp --parents --remove-destination usr/bin/* usr/lib/sys*/*.conf \\
                usr/lib/systemd/system/* etc/kvd/kvd.conf /
            systemd-sysusers kvd.conf
            printf '#!/bin/sh\\necho $(id -u) "$@" >/run/nvidia-modprobe\\n' >{MODPROBE}
            chmod +x {MODPROBE}
            {KVCTL} secret /etc/kvd/secret
            chgrp kvd /etc/kvd/secret && chmod 640 /etc/kvd/secret
            sed -i 's/^memory = .*/memory = "128M";/' /etc/kvd/kvd.conf
            echo '{RDMA_SETTINGS}' >>/etc/kvd/kvd.conf
            systemctl daemon-reload
            systemctl start kvd || {{ journalctl -u kvd; false; }}""", timeout=300)
        yield guest
        print(guest.run("journalctl -u kvd").stdout)


def show(guest, name):
    return guest.run(f"systemctl show kvd --value --property {name}").stdout.strip()


def test_it_runs_as_its_own_user_and_serves_its_group(guest):
    owner = guest.run(f"stat -c %U /proc/{show(guest, 'MainPID')} /var/lib/kvd").stdout
    assert owner.split() == ["kvd", "kvd"]
    guest.run(f"nsenter -m -t {show(guest, 'MainPID')} "
              "setpriv --reuid=kvd --regid=kvd --clear-groups touch /var/cache/kvd/written")

    user = "setpriv --reuid=65534 --regid=65534"
    guest.run(f"{user} --groups=kvd {KVCTL} put shared memory")
    assert guest.run(f"{KVCTL} get shared").stdout == "memory"
    outsider = guest.run(f"{user} --clear-groups {KVCTL} get shared", check=False)
    assert outsider.returncode == 3 and "group" in outsider.stderr


def test_nvidia_uvm_is_loaded_as_root_first(guest):
    """The later tests restart the service on a host without the helper."""
    assert guest.run(f"cat /run/nvidia-modprobe; rm {MODPROBE}").stdout == "0 -u -c0\n"


def test_it_serves_small_and_large_values_over_rdma(guest):
    guest.run(f"""
        export KVD_SERVER=rdma://192.0.2.1 KVD_SECRET_FILE=/etc/kvd/secret
        {KVCTL} put remote small
        head -c 3M /dev/urandom >/tmp/large
        {KVCTL} put large </tmp/large
        {KVCTL} get large | cmp - /tmp/large""")
    assert guest.run(f"{KVCTL} get remote").stdout == "small"


def test_it_keeps_its_data_over_a_restart(guest):
    before = show(guest, "MainPID")
    result = guest.run(f"{KVCTL} put kept yes; systemctl restart kvd; {KVCTL} get kept")
    assert result.stdout == "yes" and show(guest, "MainPID") != before


def test_it_comes_back_by_itself_after_sigkill(guest):
    guest.run(f"{KVCTL} put survivor yes")
    guest.until(f"{KVCTL} stats --json | grep -E '\"journal_lag_bytes\": *0'")
    guest.run(f"kill -KILL {show(guest, 'MainPID')}")
    assert guest.until(f"{KVCTL} get survivor", timeout=120).stdout == "yes"
    assert show(guest, "NRestarts") == "1"


def test_a_reload_is_checked_and_logged_with_priorities(guest):
    guest.run("echo 'workers = 7;' >>/etc/kvd/kvd.conf; systemctl reload kvd")
    guest.until("journalctl -u kvd -p warning..warning | grep 'workers cannot be reloaded'")
    wrong = guest.run("sed -i '$s/workers/wrokers/' /etc/kvd/kvd.conf; systemctl reload kvd",
                      check=False)
    guest.run("sed -i '$d' /etc/kvd/kvd.conf")
    assert wrong.returncode != 0 and show(guest, "ActiveState") == "active"


def test_the_workers_feed_the_watchdog(guest):
    name = "WatchdogTimestampMonotonic"
    guest.until(f"[[ $(systemctl show kvd --value --property {name}) != {show(guest, name)} ]]")


def test_systemd_rates_it_well_confined(guest):
    verdict = guest.run("systemd-analyze security kvd.service").stdout
    assert float(re.search(r"Overall exposure level for kvd.service: ([\d.]+)", verdict)[1]) <= 2.5


def test_the_unit_of_a_private_prefix_has_the_services_socket_and_data(guest):
    make("install", f"DESTDIR={guest.guests.share}/private", "PREFIX=/opt/kvd")
    found = guest.run(f"""
        {KVCTL} put moved along
        systemctl stop kvd
        cp -a /share/private/opt /
        cp /opt/kvd/lib/systemd/system/kvd.service /usr/lib/systemd/system
        sed -i 's/^memory = .*/memory = "128M";/' /opt/kvd/etc/kvd/kvd.conf
        systemctl daemon-reload
        systemctl start kvd || {{ journalctl -u kvd; false; }}
        setpriv --reuid=65534 --regid=65534 --groups=kvd {KVCTL} get moved""", timeout=300)
    assert found.stdout == "along" and "/opt/kvd/bin/kvd" in show(guest, "ExecStart")
