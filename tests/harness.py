"""Real kvd, kvctl, kvbench and memcached processes for the tests.

Programs come from $KVD_BUILD, by default build/. Each process has its files in a directory of its
own, listens only on loopback, and is ended by its pid.
"""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / os.environ.get("KVD_BUILD", "build")
SANITIZERS = ("asan", "tsan")
SANITIZED = BUILD.name in SANITIZERS
LONG = bool(os.environ.get("KVD_LONG"))
TIMEOUT = 60
PORT_BLOCK = 100

SANITIZER_REPORT = re.compile(rb"(ERROR|WARNING): \w+Sanitizer|: runtime error: ")


def program(name):
    """One of the build's programs, unless name is the absolute path of another."""
    return str(BUILD / "bin" / name)


def environment(extra=None):
    """This process's environment, less all that would lead a program to someone else's kvd."""
    foreign = ("KVD_SERVER", "KVD_SECRET_FILE", "KVD_USER", "KVD_RDMA_DEVICE", "NOTIFY_SOCKET",
               "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM")
    env = {name: value for name, value in os.environ.items() if name not in foreign}
    env.setdefault("UBSAN_OPTIONS", "print_stacktrace=1")
    env.update({name: str(value) for name, value in (extra or {}).items()})
    return env


def _own_ports():
    """Ports below those that the kernel hands out, in blocks that no other test process uses."""
    blocks = list(range(20000, 32000, PORT_BLOCK))
    random.SystemRandom().shuffle(blocks)
    claims = []
    for first in blocks:
        claims.append(socket.socket(socket.AF_UNIX))
        try:
            claims[-1].bind(f"\0kvd-test-ports-{first}")
        except OSError:
            claims.pop().close()
            continue
        yield from range(first, first + PORT_BLOCK)


_ports = _own_ports()


def free_port():
    """A loopback port that nothing listens on, and that no other test is given."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no free port")


def free_endpoint():
    return f"127.0.0.1:{free_port()}"


def wait_until(condition, what="the condition", timeout=TIMEOUT):
    """Polls until condition() is true, and returns its value."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return value


def _argument(value):
    return value if isinstance(value, bytes) else str(value)


def run(name, *args, input=b"", status=0, env=None, timeout=TIMEOUT, **options):
    """Runs one of our programs to its end. Output is bytes. status=None takes any exit status."""
    if "stdin" not in options:
        options["input"] = input
    options.setdefault("stdout", subprocess.PIPE)
    result = subprocess.run([program(name), *map(_argument, args)], stderr=subprocess.PIPE,
                            env=environment(env), timeout=timeout, **options)
    errors = result.stderr.decode(errors="replace")
    assert not SANITIZER_REPORT.search(result.stderr), errors
    assert status in (None, result.returncode), f"{name} exited with {result.returncode}: {errors}"
    return result


def kvctl(address, *args, **options):
    return run("kvctl", "-s", address, *args, **options)


def kvbench(address, *args, **options):
    """Runs kvbench --json, and returns its object."""
    return json.loads(run("kvbench", "-s", address, "--json", *args, **options).stdout)


def _setting_text(value):
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, (list, tuple)):
        return ",".join(map(str, value))
    return str(value)


class Kvd:
    """One daemon. Change .settings between starts as you like.

    settings maps names to values: {"storage.dir": path, "listen": free_endpoint()}. A value of
    None leaves out one of the small defaults below. wrapper is a command that execs kvd, such as
    prlimit, and args are further arguments.
    """

    def __init__(self, settings=None, *, args=(), env=None, wrapper=()):
        # Not pytest's tmp_path, whose names can be too long for a socket.
        self.dir = Path(tempfile.mkdtemp(prefix="kvd-test-"))
        self.settings = {"socket": self.dir / "kvd.sock", "memory": "64M", "workers": 2,
                         **(settings or {})}
        self.program = program("kvd")
        self.args = list(args)
        self.env = env
        self.wrapper = list(wrapper)
        self.process = None
        self._log = self.dir / "log"
        self._log.touch()

    @property
    def socket(self):
        return str(self.settings["socket"])

    @property
    def tcp(self):
        return "tcp://" + _setting_text(self.settings["listen"]).split(",")[0]

    @property
    def tls(self):
        return self.tcp.replace("tcp://", "tls://")

    @property
    def pid(self):
        return self.process.pid

    def arguments(self):
        options = [f"{name}={_setting_text(value)}" for name, value in self.settings.items()
                   if value is not None]
        return [word for option in options for word in ("-o", option)] + self.args

    def log(self):
        """What the latest start has written so far."""
        return self._log.read_text(errors="replace")

    def wait_for_log(self, text):
        def logged():
            ended = self.process.poll() is not None
            found = text in self.log()
            assert found or not ended, f"kvd exited with {self.process.returncode}:\n{self.log()}"
            return found

        wait_until(logged, f"{text!r} in {self._log}")

    def start(self, wait=True):
        assert self.process is None, "kvd is running"
        command = [*self.wrapper, self.program, *self.arguments()]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(list(map(_argument, command)), stdout=log, stderr=log,
                                            stdin=subprocess.DEVNULL, env=environment(self.env))
        if wait:
            self.wait_for_log("ready to serve")
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def reload(self):
        """Sends SIGHUP, and returns what the daemon has logged by the time that it is done."""
        before = len(self.log())
        self.signal(signal.SIGHUP)
        wait_until(lambda: re.search("reloaded the settings|not reloaded", self.log()[before:]))
        return self.log()[before:]

    def wait(self):
        """Waits for the daemon to end, and returns its exit status."""
        process, self.process = self.process, None
        try:
            process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            raise AssertionError(f"kvd did not end:\n{self.log()}") from None
        assert not SANITIZER_REPORT.search(self._log.read_bytes()), self.log()
        return process.returncode

    def stop(self):
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGTERM)
        status = self.wait()
        assert status == 0, f"kvd exited with {status}:\n{self.log()}"

    def kill(self):
        self.signal(signal.SIGKILL)
        status = self.wait()
        assert status == -signal.SIGKILL, f"kvd had exited with {status}:\n{self.log()}"

    def restart(self):
        self.stop()
        return self.start()

    def refused(self):
        """Starts a daemon that must fail to start, and returns what it said."""
        status = self.start(wait=False).wait()
        assert status in (1, 2), f"kvd exited with {status}:\n{self.log()}"
        return self.log()

    def close(self):
        try:
            if self.process:
                self.stop()
        finally:
            print(f"--- log of the kvd in {self.dir}\n{self.log()}")
            shutil.rmtree(self.dir)

    def ctl(self, *args, **options):
        return kvctl(self.socket, *args, **options)

    def bench(self, *args, **options):
        return kvbench(self.socket, *args, **options)

    def stats(self):
        return json.loads(self.ctl("stats", "--json").stdout)


class Memcached:
    """The real memcached, on a loopback port that stays the same across restarts."""

    def __init__(self, *args):
        self.port = free_port()
        self.endpoint = f"127.0.0.1:{self.port}"
        self.args = list(map(str, args))
        self.process = None

    def _answers(self):
        assert self.process.poll() is None, f"memcached exited with {self.process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def start(self):
        assert self.process is None, "memcached is running"
        user = ["-u", "root"] if os.geteuid() == 0 else []
        self.process = subprocess.Popen(
            ["memcached", "-l", "127.0.0.1", "-p", str(self.port), "-U", "0", "-t", "1", *user,
             *self.args], stdin=subprocess.DEVNULL)
        wait_until(self._answers, "memcached")
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    close = kill
