"""Machines that run kvd as a service, for tests of what an operator types.

Each has a network, a host name, and an /etc, /var/lib and /run of its own, in namespaces. kvd,
kvctl and the package's postinst are real. These are stand-ins:

- ssh enters the machine's namespaces, with an empty environment.
- sudo just runs its command, since everything here is the namespace's root, and so is the user kvd.
- systemctl asks a thread of the test, which runs the unit's ExecStart and waits for READY=1. It has
  none of the unit's sandbox, timeouts or restarts.
- apt-get unpacks the package, which is a tar file here, and runs the postinst.
"""

import contextlib
import os
import re
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
from pathlib import Path

import harness
import own_network

SYSTEMD_PORT = 7000
EXEC_START = re.search(r"^ExecStart=/usr/bin/(.*)",
                       (harness.ROOT / "systemd/kvd.service").read_text(), re.M)[1].split()
PATH = f"/run/bin:{own_network.PATH}"

STAND_INS = {
    "ssh": 'exec "/run/machines/$1/enter" sh -c "${*:2}"',
    "sudo": 'exec "$@"',
    "systemctl": f'exec 3<>/dev/tcp/{own_network.HUB}/{SYSTEMD_PORT}\n'
                 'echo "$HOSTNAME $*" >&3; read -r answer <&3\n'
                 '[[ $answer == done ]] || { echo "systemctl $*: $answer" >&2; exit 1; }',
    "deb-systemd-invoke": 'exec systemctl "$@"',
    "apt-get": '[[ $1 == install ]] && tar -xf "${@: -1}" -C /run/bin --no-same-owner &&\n'
               'exec sh /run/bin/postinst configure 0.1.0',
}


def write_script(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


class Machine:
    """.root has its etc, var/lib, run and home. `.enter` is a program that runs another there."""

    def __init__(self, root, address, wrapper, hosts):
        self.address = address
        self.root, self.name, self.enter = root, root.name, root / "enter"
        self.process = None
        self.is_enabled = True
        self._is_stopping = False
        for path in "etc/kvd", "var/lib/kvd", "run/kvd", "run/bin", "run/systemd/system", "home":
            (root / path).mkdir(parents=True)
        (root / "run/machines").symlink_to(root.parent)
        (root / "etc/hosts").write_text(hosts)
        (root / "etc/nsswitch.conf").write_text("hosts: files\n")
        (root / "etc/passwd").write_text("kvd:x:0:0::/:/bin/sh\n")
        (root / "etc/group").write_text("kvd:x:0:\n")
        shutil.copy("/etc/ld.so.cache", root / "etc")
        for name, text in STAND_INS.items():
            write_script(root / "run/bin" / name, text)
        for name in "kvd", "kvctl":
            shutil.copy(harness.program(name), root / "run/bin")
        mounts = "".join(f"mount -n --bind {root}/{path} /{path}; "
                         for path in ("var/lib", "run", "etc"))
        write_script(self.enter,
                     f"exec env -i PATH={PATH} {' '.join(wrapper)} unshare --mount --uts sh -ec "
                     f"'hostname {self.name}; {mounts} cd {root}/home; exec \"$@\"' sh \"$@\"")
        self._notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notify.bind(str(root / "run/notify"))
        self._ready = set()  # the pids that have sent READY=1
        self._listener = threading.Thread(target=self._listen)
        self._notify.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._listener.start()

    def _listen(self):
        while True:
            message, credentials, *_ = self._notify.recvmsg(4096, 64)
            if not message:
                return
            if b"READY=1" in message.split(b"\n"):
                self._ready.add(memoryview(credentials[0][2]).cast("i")[0])

    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def start(self, block=True):
        if not self.is_running():
            self._is_stopping = False
            with (self.root / "log").open("ab") as log:
                self.process = subprocess.Popen(
                    [self.enter, "env", "NOTIFY_SOCKET=/run/notify", *EXEC_START],
                    stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        if block:
            harness.wait_until(lambda: self.process.pid in self._ready or not self.is_running(),
                               "READY=1")
            assert self.is_running(), f"kvd exited with {self.process.returncode}"

    def stop(self, block=True):
        # Like systemd, it sends one signal however often it is asked.
        if self.is_running() and not self._is_stopping:
            self._is_stopping = True
            self.process.terminate()
        if block and self.process:
            assert self.process.wait(harness.TIMEOUT) == 0, "kvd did not stop cleanly"

    def systemctl(self, *words):
        block = "--no-block" not in words
        verb, *units = (word for word in words if word not in ("--no-block", "--system"))
        assert units in (["kvd"], ["kvd.service"]) or verb == "daemon-reload", "no such unit"
        assert verb in ("start", "stop", "restart", "disable", "daemon-reload"), "no such verb"
        if verb in ("stop", "restart"):
            self.stop(block or verb == "restart")
        if verb in ("start", "restart"):
            self.start(block)
        if verb == "disable":
            self.is_enabled = False

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def install_afresh(self):
        """Leaves it as a new machine is once the package is installed: a running single node."""
        self.kill()
        for path in *(self.root / "var/lib/kvd").iterdir(), *(self.root / "etc/kvd").iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copy(harness.ROOT / "conf/kvd.conf", self.root / "etc/kvd")
        self.start()

    def close(self):
        self.kill()
        self._notify.shutdown(socket.SHUT_RD)
        self._listener.join()
        self._notify.close()
        if (self.root / "log").exists():
            print(f"---- {self.name}\n{(self.root / 'log').read_text()}")


class _Systemd(socketserver.StreamRequestHandler):
    def handle(self):
        name, *words = self.rfile.readline().decode().split()
        try:
            self.server.machines[name].systemctl(*words)
            self.wfile.write(b"done\n")
        except (AssertionError, subprocess.TimeoutExpired) as failure:
            self.wfile.write(f"{failure}\n".encode())


@contextlib.contextmanager
def machines(names, aliases):
    """Gives Machines by name, and "desk", which shares the test's network.

    aliases maps further host names to addresses. The test needs @in_own_network.
    """
    assert os.environ.get(own_network.INSIDE), "the test needs @in_own_network"
    with contextlib.ExitStack() as stack:
        hosts = dict(zip(names, stack.enter_context(own_network.network(len(names)))))
        # pytest's own directories are too long for a socket's path.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvd-hosts-")))
        addresses = {**aliases, **{name: host.address for name, host in hosts.items()}}
        listing = "".join(f"{address} {name}\n" for name, address in addresses.items())
        server = stack.enter_context(
            socketserver.ThreadingTCPServer((own_network.HUB, SYSTEMD_PORT), _Systemd))
        server.machines = {}
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        stack.callback(server.shutdown)
        for name in *names, "desk":
            wrapper = hosts[name].wrapper if name in hosts else []
            server.machines[name] = Machine(directory / name, addresses.get(name), wrapper, listing)
            stack.callback(server.machines[name].close)
        yield server.machines
