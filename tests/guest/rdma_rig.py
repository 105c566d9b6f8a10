"""A server guest and a client guest, and the programs that the RDMA tests run in them."""

import contextlib
import itertools
import json
import os
import re
import shlex
import time

import pytest

from behaviour_suite import failures_in
from guests import BUILD, ROOT, Guests, as_plain_user, why_not

LONG = bool(os.environ.get("KVD_LONG"))
SECRET = "/share/secret"
# An emulated guest on a busy machine can stand still for seconds.
TIMEOUT = "--timeout 60"
TROUBLE = re.compile(r"VIOLATION|(ERROR|WARNING): \w+Sanitizer|: runtime error: ")

_numbers = itertools.count()


def strict(**variables):
    """The environment of a program under tests/strict_verbs: strict(UC=1), and so on."""
    return {"LD_PRELOAD": f"/job/{BUILD}/tests/strict_verbs.so",
            "ASAN_OPTIONS": "verify_asan_link_order=0",
            **{f"STRICT_VERBS_{name}": value for name, value in variables.items()}}


def stand_in_gpu(**variables):
    if not (ROOT / BUILD / "tests/fake_cuda/libcuda.so.1").exists():
        pytest.skip("this build has no GPU support")
    return {"LD_LIBRARY_PATH": f"/job/{BUILD}/tests/fake_cuda", **variables}


def command(words, env=None, plain=False):
    """A script that becomes the program. plain runs it without privileges, and with 8 MiB."""
    variables = {"KVD_SECRET_FILE": SECRET, **(env or {})}
    settings = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items()
                        if value is not None)
    line = f"env {settings} {words}"
    return "exec " + (as_plain_user(line) if plain else line)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s"
        time.sleep(0.2)
    return value


class Node:
    """A kvd in a guest, with the secret, on a port of its own. None leaves a setting out."""

    def __init__(self, guest, settings=None, env=None, plain=False, build=BUILD):
        number = next(_numbers)
        self.guest, self.env, self.plain, self.build = guest, env, plain, build
        self.port = 7700 + number
        self.socket = f"/tmp/{number}.sock"
        self.endpoint = f"{guest.address}:{self.port}"
        self.address = f"rdma://{self.endpoint}"
        self.settings = {"socket": self.socket, "memory": "128M", "workers": 1,
                         "listen": self.endpoint, "auth.secret_file": SECRET, **(settings or {})}
        self.job = None

    def launch(self):
        options = " ".join(f"-o {name}={shlex.quote(str(value))}"
                           for name, value in self.settings.items() if value is not None)
        self.job = self.guest.start(
            command(f"/job/{self.build}/bin/kvd {options}", self.env, self.plain))
        return self.job

    def start(self):
        self.launch().wait_for_output("ready to serve")
        return self

    def refused(self):
        """Starts a daemon that must fail to start, and returns what it said."""
        result, self.job = self.launch().wait(check=False), None
        assert result.returncode == 1, result.stderr
        return result.stderr

    def kill(self):
        self.job.stop("KILL")
        self.job = None

    def pause(self):
        self.guest.run(f"""
            kill -STOP {self.job.pid}
            while grep -qv ') T ' /proc/{self.job.pid}/task/*/stat; do sleep 0.01; done""")

    def resume(self):
        self.job.signal("CONT")

    def close(self):
        if job := self.job:
            self.job = None
            if job.running:
                self.guest.run(f"kill -CONT {job.pid}; kill -TERM {job.pid}")
            result = job.wait(check=False)
            print(f"--- log of the kvd at {self.endpoint}\n{result.stderr}")
            assert result.returncode == 0 and not TROUBLE.search(result.stderr)

    @property
    def log(self):
        return self.job.stderr

    def stats(self):
        only = f"--node {name}" if (name := self.settings.get("cluster.node")) else ""
        return json.loads(self.guest.run(
            command(f"kvctl -s {self.socket} {TIMEOUT} stats --json {only}")).stdout)

    def holdings(self):
        """The verbs objects of the daemon, by kind."""
        return self.guest.run("""
            for kind in qp cq mr pd cm_id; do
              echo $kind $(rdma resource show $kind | grep -c 'comm kvd')
            done""").stdout.splitlines()

    def wait_until_alone(self):
        def alone():
            stats = self.stats()
            return stats["sessions_rdma"] == 0 and stats["pins"] == 0

        wait_until(alone)


class Conversation:
    """A program in a guest that reads lines from the test."""

    def __init__(self, guest, script):
        self.guest = guest
        self.fifo = f"/tmp/{next(_numbers)}.fifo"
        # A pipe that nobody holds open drops what is written, so it gets its name once it is open.
        self.job = guest.start(f"mkfifo {self.fifo}.new\nexec <>{self.fifo}.new\n"
                               f"mv {self.fifo}.new {self.fifo}\n{script}")
        self.heard = 0

    def say(self, line):
        self.guest.run(f"until [[ -p {self.fifo} ]]; do sleep 0.1; done; "
                       f"echo {line} 1<>{self.fifo}")

    def hear(self, timeout=300):
        """The next line, or None once the program has ended."""
        def lines():
            return self.job.stdout.split("\n")[:-1]

        self.guest.guests.wait_for(lambda: not self.job.running or len(lines()) > self.heard,
                                   timeout, lambda: self.job.stdout + self.job.stderr)
        self.heard += 1
        return next(iter(lines()[self.heard - 1:]), None)


class Handle(Conversation):
    """tests/guest/handle.c."""

    def __init__(self, guest, address, timeout_ms=60000, env=None, plain=False):
        super().__init__(guest, command(f"{BUILD}/tests/handle {timeout_ms}",
                                        {"KVD_SERVER": address, **(env or {})}, plain))

    def answer(self):
        line = self.hear()
        assert line, self.job.stderr
        return json.loads(line)

    def ask(self, line):
        self.say(line)
        return self.answer()

    def served(self, line):
        answer = self.ask(line)
        return answer["ok"] == answer["count"]

    def close(self):
        if self.job.running:
            self.say("quit now")
        self.job.wait(check=False)


class Rig:
    """Ends what a test has started, in the opposite order."""

    def __init__(self, server, client, stack):
        self.server, self.client, self.stack = server, client, stack

    def node(self, settings=None, guest=None, start=True, **options):
        node = Node(guest or self.server, settings, **options)
        self.stack.callback(node.close)
        return node.start() if start else node

    def handle(self, address, guest=None, **options):
        handle = Handle(guest or self.client, address, **options)
        self.stack.callback(handle.close)
        return handle

    def background(self, guest, script):
        job = guest.start(script)
        self.stack.callback(job.stop, "KILL")
        return job

    def change(self, guest, script, undo):
        self.stack.callback(guest.run, undo)
        guest.run(script)

    def use_jumbo_frames(self):
        """An RDMA MTU of 4096 in place of 1024. Emulation pays by the packet, so it is quicker."""
        for guest in (self.server, self.client):
            self.change(guest, "ip link set eth0 mtu 9000", "ip link set eth0 mtu 1500")

    def impair(self, how):
        for guest in (self.server, self.client):
            self.change(guest, f"tc qdisc add dev eth0 root netem {how}",
                        "tc qdisc del dev eth0 root")

    @contextlib.contextmanager
    def network_dropping_everything(self, number):
        for guest in (self.server, self.client):
            guest.run(f"tc qdisc add dev eth{number} root netem loss 100%")
        try:
            yield
        finally:
            for guest in (self.server, self.client):
                guest.run(f"tc qdisc del dev eth{number} root")

    def ctl(self, address, words, env=None, plain=False, check=True):
        return self.client.run(command(f"kvctl -s '{address}' {TIMEOUT} {words}", env, plain),
                               check=check)

    def start_bench(self, address, words, **options):
        return self.background(self.client, command(
            f"kvbench -s '{address}' {TIMEOUT} --verify --json -q {words}", **options))

    def verify(self, address, words, **options):
        return clean_report(self.start_bench(address, words, **options))

    def behave(self, node, groups, words="", env=None, plain=False):
        """Runs groups of tests/behaviour, and does to the daemon what they ask."""
        actions = {"pause": node.pause, "resume": node.resume, "kill": node.kill,
                   "start": node.start}
        effort = 100 if LONG else 5
        suite = Conversation(self.client, command(
            f"{node.build}/tests/behaviour --groups {groups} --effort {effort} {words} 2>&1",
            {"KVD_SERVER": node.address, **(env or {})}, plain))
        self.stack.callback(suite.job.stop, "KILL")
        while (line := suite.hear()) is not None:
            if line.startswith("@daemon "):
                actions[line.split()[1]]()
                suite.say("done")
        result = suite.job.wait(check=False)
        print(result.stdout, result.stderr)
        assert result.returncode == 0, failures_in(result.stdout)
        assert "[       OK ]" in result.stdout


def clean_report(job):
    """What a kvbench found, which must be nothing wrong."""
    report = json.loads(job.wait(300).stdout)
    assert report["transport"] == "rdma" and report["ops"] > 0
    assert report["errors"] == report["wrong"] == report["misses"] == 0
    return report


@contextlib.contextmanager
def booted(**options):
    """Guests that have the secret."""
    if reason := why_not():
        pytest.skip(reason)
    with Guests(lifetime=7200 if LONG else 1800, **options) as guests:
        secret = guests[0].guests.share / "secret"
        secret.write_text(os.urandom(16).hex())
        secret.chmod(0o644)
        yield guests
