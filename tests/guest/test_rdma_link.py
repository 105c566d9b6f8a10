"""Sessions over RDMA between two guests: settings, refusals, loss, and what breaks."""

import json
import os
import re

import pytest

import releases
from guests import ROOT
from rdma_rig import LONG, clean_report, command, strict, wait_until

MIXED = "--keys 2000 --value-size 0-3000 --reads 50"


def request_kinds(node):
    listed = node.guest.run("rdma resource show qp | grep 'comm kvd'").stdout
    return "uc" if " type UC " in listed else "rc"


@pytest.mark.parametrize("requests, workers",
                         [("uc", 2), ("rc", 1)] + [("uc", 1), ("rc", 2)] * LONG)
def test_clients_come_and_go_while_another_verifies(rig, requests, workers):
    node = rig.node({"rdma.requests": requests, "workers": workers})
    steady = rig.start_bench(node.address, f"{MIXED} --rate 200 --duration 10m")
    wait_until(lambda: node.stats()["keys"] == 2000)
    assert request_kinds(node) == requests
    for _ in range(2):
        rig.verify(node.address, f"{MIXED} --no-load --connections 3 --ops 500")
    steady.signal("INT")
    clean_report(steady)
    assert node.stats()["rdma_errors"] == 0


@pytest.mark.parametrize("without_uc", ["server", "client"])
def test_requests_take_rc_where_one_end_has_no_uc(rig, without_uc):
    node = rig.node(env=strict() if without_uc == "server" else None)
    handle = rig.handle(node.address, env=strict() if without_uc == "client" else None)
    assert handle.served("put 100") and request_kinds(node) == "rc"


def test_deep_queues_never_overflow_a_strict_device(rig):
    node = rig.node({"workers": 2}, env=strict(UC=1))
    rig.verify(node.address, "--keys 1000 --value-size 2000-4000 --reads 50 --depth 1024 "
               "--connections 4 --ops 4000", env=strict(UC=1))


def test_a_flush_to_many_workers_rings_one_doorbell(rig):
    handle = rig.handle(rig.node({"workers": 4}).address)
    before = handle.ask("put 32")
    for _ in range(200):
        after = handle.ask("get 32")
        more = {name: after[name] - before[name] for name in after if name != "transport"}
        before = after
        # Emulated guests are slow enough for a resend to be the rule.
        if not more["retransmits"]:
            break
    # Datagrams that wake sleeping workers leave together too, on a queue pair of their own.
    assert (more["frames_sent"], more["doorbells"]) == (4, 1 + bool(more["wakeups"])), more


def test_frames_follow_the_smaller_mtu(rig):
    rig.change(rig.server, "ip link set eth0 mtu 9000", "ip link set eth0 mtu 1500")
    node = rig.node()
    for mtu in (9000, 600):
        rig.change(rig.client, f"ip link set eth0 mtu {mtu}", "ip link set eth0 mtu 1500")
        rig.verify(node.address, "--keys 200 --value-size 0-9000 --reads 50 --ops 400")


def test_a_wildcard_and_ipv6_are_served(rig):
    for host, guest in enumerate((rig.server, rig.client), 1):
        rig.change(guest, f"ip address add 2001:db8::{host}/64 dev eth0 nodad",
                   f"ip address del 2001:db8::{host}/64 dev eth0")
    node = rig.node(start=False)
    node.settings["listen"] = f"0.0.0.0:{node.port},[::]:{node.port}"
    node.start()
    rig.ctl(node.address, "put k four")
    assert rig.ctl(f"rdma://[2001:db8::1]:{node.port}", "get k").stdout == "four"


def test_a_bare_address_takes_rdma_where_it_can(rig):
    for enable, transport in (("auto", "rdma"), ("false", "tcp")):
        node = rig.node({"rdma.enable": enable})
        assert transport in rig.ctl(node.endpoint, "ping").stdout
    refusal = rig.ctl(node.address, "ping", check=False)
    assert refusal.returncode == 3 and "nothing listens there for RDMA" in refusal.stderr


@pytest.mark.parametrize("settings, cause", [
    ({"rdma.device": "mlx5_9"}, 'no RDMA device "mlx5_9"; this host has: rxe0'),
    ({"rdma.enable": "true", "rdma.port": 2}, "no port 2"),
    ({"rdma.enable": "true", "rdma.gid_index": 77}, "no GID at index 77"),
    ({"rdma.pkey": 0x8005}, "not in partition 0x8005")])
def test_a_setting_that_the_device_cannot_meet_is_named(rig, settings, cause):
    assert cause in rig.node(settings, start=False).refused()


def test_a_client_names_its_device(rig):
    node = rig.node()
    rig.ctl(node.address, "ping", env={"KVD_RDMA_DEVICE": "rxe0"})
    refusal = rig.ctl(node.address, "ping", env={"KVD_RDMA_DEVICE": "mlx5_9"}, check=False)
    assert refusal.returncode == 3 and "this host has: rxe0" in refusal.stderr


def test_no_key_is_made_for_a_client_without_the_secret(rig):
    node = rig.node(env=strict(TELL_KEYS=1))
    (rig.client.guests.share / "wrong").write_text("another secret altogether")
    for secret in (None, "/share/wrong"):
        refusal = rig.ctl(node.address, "get k", env={"KVD_SECRET_FILE": secret}, check=False)
        assert refusal.returncode == 3 and "secret" in refusal.stderr
    assert "remote key" not in node.log
    rig.ctl(node.address, "put k v")
    assert "remote key" in node.log


def test_a_users_rule_holds_for_small_and_large_values(rig):
    share = rig.client.guests.share
    (share / "web").write_text("the secret of the user web")
    (share / "users").write_text(
        'users = ({ name = web; secret_file = "/share/web"; prefix = "w:" })')
    node = rig.node({"auth.users_file": "/share/users"})
    env = {"KVD_SECRET_FILE": "/share/web", "KVD_USER": "web"}
    rig.verify(node.address, "--prefix w: --keys 9 --value-size 0-50K --reads 50 --ops 40", env=env)
    rig.ctl(node.address, "put large </usr/bin/cat")
    for words in ("get large", "put large </usr/bin/ls", "put small v"):
        refusal = rig.ctl(node.address, words, env=env, check=False)
        assert refusal.returncode == 3 and "access denied" in refusal.stderr
    assert node.stats()["ops_denied"] == 3


def test_a_foreign_client_is_turned_away(rig):
    node = rig.node()
    handle = rig.handle(node.address)
    assert handle.served("put 10")
    rig.client.run(f"timeout 20 rping -c -C 1 -a {rig.server.address} -p {node.port}", check=False)
    assert "not kvd's" in node.log
    assert handle.served("get 10")


def test_sessions_beyond_the_limit_are_refused(rig):
    node = rig.node({"sessions.max": 1})
    assert rig.handle(node.address).served("put 1")
    assert "sessions.max" in rig.ctl(node.address, "ping", check=False).stderr


def test_running_out_of_memlock_names_the_limit_and_harms_nobody(rig):
    node = rig.node(plain=True)
    handle = rig.handle(node.address)
    assert handle.served("put 10")
    rig.server.run(f"prlimit --pid {node.job.pid} --memlock=65536:")
    refusal = rig.ctl(node.address, "get 1", check=False)
    assert refusal.returncode == 3 and "memlock limit of 64" in refusal.stderr
    assert handle.served("get 10")
    rig.server.run(f"prlimit --pid {node.job.pid} --memlock=8388608:")
    assert rig.ctl(node.address, "get 1").stdout == "1"


def test_a_bad_memory_key_fails_that_put_alone(rig):
    node = rig.node()
    bystander = rig.handle(node.address)
    assert bystander.ask("large 300000")["ok"] == 1
    used = node.stats()["memory_extents"]
    assert rig.handle(node.address, env=strict(BAD_KEYS=1)).ask("large 900000")["ok"] == 0
    assert json.loads(rig.ctl(node.address, "stat large --json").stdout)["size"] == 300000
    wait_until(lambda: node.stats()["memory_extents"] == used)
    answer = bystander.ask("large 300000")
    assert answer["ok"] == 1 and answer["reconnects"] == 0


def test_killed_clients_leave_no_verbs_objects(rig):
    node = rig.node({"memory": "16M"})
    load = "--keys 8 --value-size 0-200K --reads 50 --connections 2"
    rig.verify(node.address, f"{load} --ops 50")
    node.wait_until_alone()
    before = node.holdings()
    victim = rig.start_bench(node.address, f"{load} --duration 10m")
    gets = node.stats()["gets"]
    wait_until(lambda: node.stats()["gets"] > gets + 20)
    victim.stop("KILL")
    node.wait_until_alone()
    wait_until(lambda: node.holdings() == before)


def test_a_client_that_never_reads_harms_nobody(rig):
    node = rig.node()
    stopped = rig.start_bench(node.address, "--keys 64 --value-size 0-100K --duration 10m")
    wait_until(lambda: node.stats()["gets"] > 50)
    stopped.signal("STOP")
    handle = rig.handle(node.address)
    assert handle.served("put 500") and handle.ask("large 300000")["ok"] == 1


def test_a_broken_reply_queue_pair_comes_back_with_its_sessions(rig):
    node = rig.node(env=strict(BREAK_WHILE="/tmp/break"))
    handle = rig.handle(node.address)
    assert handle.served("incr 100")
    rig.server.run("touch /tmp/break")
    handle.say("incr 100")
    wait_until(lambda: node.stats()["rdma_errors"] > 0)
    rig.server.run("rm /tmp/break")
    answer = handle.answer()
    assert answer["ok"] == 100 and answer["reconnects"] == 0
    assert rig.ctl(node.address, "get sum").stdout == "200"
    # The worker has parked the lane by now, and only its new queue pair can wake it.
    answer = handle.ask("incr 1")
    assert answer["ok"] == 1 and answer["reconnects"] == 0


def test_sixteen_workers_serve_a_client_within_8_mib_on_mlx5(rig):
    mlx5 = strict(UC=1, INLINE=220)
    node = rig.node({"workers": 16}, env=mlx5, plain=True)
    rig.verify(node.address, "--keys 100 --value-size 0-20K --reads 50 --ops 100 --connections 2",
               env=mlx5, plain=True)
    assert "cannot serve" not in node.log


def test_with_prefault_the_store_is_registered_before_the_first_move(rig):
    node = rig.node({"prefault": "true", "memory": "64M"}, env=strict(TELL=1))
    chunk = f"registered {16 << 20} bytes"
    assert node.log.count(chunk) == 4
    assert rig.handle(node.address).ask("large 300000")["ok"] == 1
    assert node.log.count(chunk) == 4
    assert len(set(re.findall(r"a CQ has vector (\d)", node.log))) > 1


@pytest.mark.parametrize("released", ["client", "server"])
def test_the_first_release_works_at_either_end(rig, released):
    build = os.path.relpath(releases.build_of("0.1.0"), ROOT)
    node = rig.node({"workers": 2}, **({"build": build} if released == "server" else {}))
    env = {"LD_LIBRARY_PATH": f"/job/{build}/lib"} if released == "client" else {}
    handle = rig.handle(node.address, env=env)
    assert handle.served("put 100") and handle.ask("large 600000")["ok"] == 1


def test_a_port_goes_down_and_up_and_the_vanished_host_is_forgotten(rig):
    node = rig.node()
    handle = rig.handle(node.address, timeout_ms=3000)
    wait_until(lambda: handle.served("put 100"))
    for guest in (rig.server, rig.client):
        rig.change(guest, "ip link set eth0 down", "ip link set eth0 up")
        if guest is rig.client:
            node.wait_until_alone()
        else:
            assert handle.ask("get 10")["ok"] == 0
        guest.run("ip link set eth0 up")
        wait_until(lambda: handle.served("get 100"))
    assert re.search("rxe0 port 1 is down.*rxe0 port 1 is up", node.log, re.DOTALL)


@pytest.mark.parametrize("requests", ["uc", "rc"])
def test_loss_duplication_and_reordering_change_nothing(rig, requests):
    node = rig.node({"rdma.requests": requests, "workers": 2})
    rig.impair("loss 3% duplicate 2% delay 1ms reorder 10%")
    count = 2500 if LONG else 1000
    report = rig.verify(node.address, f"--keys 500 --value-size 0-1500 --reads 50 --ops {count}")
    assert report["retransmits"] > 0
    handles = [rig.handle(node.address) for _ in range(4)]
    for handle in handles:
        handle.say(f"incr {count}")
    assert [handle.answer()["ok"] for handle in handles] == [count] * 4
    assert rig.ctl(node.address, "get sum").stdout == str(4 * count)


def test_large_values_survive_loss(rig):
    node = rig.node()
    rig.impair("loss 1%")
    rig.verify(node.address, "--keys 4 --value-size 4K-3M --reads 50 --depth 4 --ops 12")


@pytest.mark.parametrize("reads", [0, 100])
def test_values_that_share_a_slow_link_outlast_the_timeout(rig, reads):
    node = rig.node({"workers": 2})
    values = "--keys 3 --value-size 2M"
    rig.verify(node.address, f"{values} --ops 1")
    rig.impair("rate 3mbit limit 10000")
    # Each value is one move, and the three take 17 seconds together.
    for job in [rig.start_bench(node.address, f"{values} --no-load --reads {reads} --depth 1 "
                                "--ops 1 --timeout 5s") for _ in range(3)]:
        clean_report(job)
    assert node.stats()["bulk_failures"] == 0


@pytest.mark.parametrize("meeting", ["address", "name"])
def test_a_clean_stop_leaves_no_write_in_doubt(rig, meeting):
    registry = f"{rig.server.address}:11211"
    by_name = {"listen": None, "registry.servers": registry, "cluster.name": "test"}
    if meeting == "name":
        rig.background(rig.server, f"exec memcached -u root -t 1 -l {rig.server.address}")
    node = rig.node({"storage.dir": f"/tmp/stopped-by-{meeting}",
                     **(by_name if meeting == "name" else {})})
    address = f"registry://{registry}/test?transport=rdma" if meeting == "name" else node.address
    wait_until(lambda: rig.ctl(address, "ping", check=False).returncode == 0)

    # A handle with an operation under way does not look at its session before it sends more.
    idle, busy = rig.handle(address), rig.handle(address)
    answers = [idle.ask("incr 1"), idle.ask("start 1")]
    busy.say("busy 100000000")
    wait_until(lambda: node.stats()["ops"] > 200)
    node.close()
    answers.append(busy.answer())
    node.start()
    answers.append(idle.ask("incr 8"))
    print(answers)
    assert [answer["unknown"] for answer in answers] == [0] * 4
    assert answers[2]["unavailable"] > 0 and answers[3]["unavailable"] > 0
    stored = rig.server.run(command(f"kvctl -s {node.socket} --timeout 60 get sum")).stdout
    assert int(stored) == sum(answer["ok"] for answer in answers)


def test_memcached_and_rdma_share_values_and_expiry_times(rig):
    node = rig.node({"memcached.listen": "127.0.0.1:11311"})

    def memcached(lines):
        return rig.server.run(
            f"exec 3<>/dev/tcp/127.0.0.1/11311; printf '{lines}quit\\r\\n' >&3; cat <&3").stdout

    assert "STORED" in memcached(r"set theirs 0 2000000000 5\r\nhello\r\n")
    assert rig.ctl(node.address, "get theirs").stdout == "hello"
    assert "2000000000000" in rig.ctl(node.address, "stat theirs --json").stdout

    rig.ctl(node.address, "put ours world --ttl 1h")
    head, value = memcached(r"mg ours t v\r\n").splitlines()
    assert value == "world" and 3400 < int(head.split(" t")[1]) <= 3600


def test_idle_sessions_are_cheap(rig):
    node = rig.node({"workers": 2})
    maps = f"wc -l </proc/{node.job.pid}/maps"
    before = int(rig.server.run(maps).stdout)
    rig.background(rig.client, command(
        f"kvbench -s {node.address} --timeout 60 --keys 10 --idle-sessions 40 --rate 1 -q "
        "--duration 10m"))
    wait_until(lambda: node.stats()["lanes"] > 42)
    # Five are Soft-RoCE's own queues, and the rest a page of messages and the rings.
    assert int(rig.server.run(maps).stdout) - before < 8 * 41 + 40
