"""The servers under test. Each listens only on loopback, and ends with its `with` block."""

import csv
import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any, Callable, Optional, Sequence, TypeVar

PATIENCE_S = 300

Self = TypeVar("Self", bound="Server")


class Failure(Exception):
    """A section could not take its figures."""


def pinned(cpus: Sequence[int], command: Sequence[object]) -> list[str]:
    prefix = ["taskset", "-c", ",".join(map(str, cpus))] if cpus else []
    return [*prefix, *map(str, command)]


def output_of(command: Sequence[object], cpus: Sequence[int] = (), **options: Any) -> str:
    result = subprocess.run(pinned(cpus, command), capture_output=True, timeout=PATIENCE_S,
                            **options)
    if result.returncode != 0:
        raise Failure(f"{Path(str(command[0])).name} exited with {result.returncode}: "
                      f"{result.stderr.decode(errors='replace').strip()}")
    return str(result.stdout.decode())


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def answers(port: int, request: bytes, reply: bytes) -> bool:
    try:
        with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as connection:
            connection.sendall(request)
            return connection.recv(256).startswith(reply)
    except ConnectionError:
        return False


class Server:
    def __init__(self, command: Sequence[object], cpus: Sequence[int], log: Path,
                 ready: Callable[[], bool]) -> None:
        self.command = pinned(cpus, command)
        self.log = log
        self.ready = ready
        self.start_seconds = 0.0

    def __enter__(self: Self) -> Self:
        began = time.monotonic()
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log,
                                            stderr=log)
        try:
            while not self.ready():
                if self.process.poll() is not None or time.monotonic() > began + PATIENCE_S:
                    raise Failure(f"a server did not start: {self.log.read_text().strip()}")
                time.sleep(0.005)
        except BaseException:
            self.__exit__()
            raise
        self.start_seconds = time.monotonic() - began
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(PATIENCE_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def memory_mib(self, field: str) -> float:
        """A line of /proc/PID/status, such as VmRSS, or VmHWM for its peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def settle(self) -> None:
        """Waits until it is idle. An index goes on growing for a while after a load."""
        deadline, used = time.monotonic() + PATIENCE_S, -1.0
        while used != (used := self.cpu_seconds()) and time.monotonic() < deadline:
            time.sleep(0.1)


class Kvd(Server):
    def __init__(self, programs: Path, stem: Path, settings: dict[str, object],
                 cpus: Sequence[int]) -> None:
        self.socket = str(stem.with_suffix(".sock"))
        self.kvctl = programs / "kvctl"
        self.settings = settings
        command: list[object] = [programs / "kvd", "-o", f"socket={self.socket}"]
        for name, value in settings.items():
            command += ["-o", f"{name}={value}"]
        super().__init__(command, cpus, stem.with_suffix(".log"),
                         lambda: b"ready to serve" in self.log.read_bytes())

    @property
    def tcp(self) -> str:
        return f"tcp://{self.settings['listen']}"

    @property
    def tls(self) -> str:
        return f"tls://{self.settings['listen']}"

    def stats(self) -> dict[str, int]:
        return dict(json.loads(output_of([self.kvctl, "-s", self.socket, "stats", "--json"])))

    def histogram(self, name: str) -> list[tuple[float, int]]:
        """Each bucket's upper bound in seconds, with the number of samples up to it."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.settings['metrics.listen']}/metrics") as reply:
            text = reply.read().decode()
        buckets = re.findall(rf'^kvd_{name}\w*_bucket{{le="(.*)"}} (\d+)$', text, re.MULTILINE)
        if not buckets:
            raise Failure(f"/metrics has no histogram of {name}")
        return [(float(bound), int(count)) for bound, count in buckets]


class Memcached(Server):
    def __init__(self, program: Path, stem: Path, megabytes: int, cpus: Sequence[int],
                 *options: object) -> None:
        port = free_port()
        self.address = f"memcached://127.0.0.1:{port}"
        user = ["-u", "root"] if os.geteuid() == 0 else []
        super().__init__([program, "-l", "127.0.0.1", "-p", port, "-U", 0, "-t", 1, "-m",
                          megabytes, *user, *options], cpus, stem.with_suffix(".log"),
                         lambda: answers(port, b"version\r\n", b"VERSION"))


class Etcd(Server):
    def __init__(self, program: Path, stem: Path, directory: Path) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        own = f"http://127.0.0.1:{free_port()}"
        super().__init__([program, "--data-dir", directory, "--listen-client-urls", self.url,
                          "--advertise-client-urls", self.url, "--listen-peer-urls", own,
                          "--initial-advertise-peer-urls", own, "--initial-cluster",
                          f"default={own}"], (), stem.with_suffix(".log"),
                         lambda: answers(port, b"GET /health HTTP/1.0\r\n\r\n", b"HTTP/1.0 200"))


class Valkey(Server):
    """Ready once it has loaded the snapshot in its directory, if there is one."""

    def __init__(self, program: Path, stem: Path, directory: Path, cpus: Sequence[int],
                 *options: object) -> None:
        self.port = free_port()
        self.address = f"valkey://127.0.0.1:{self.port}"
        self.program = program
        super().__init__([program, "--bind", "127.0.0.1", "--port", self.port, "--dir", directory,
                          "--save", "", "--appendonly", "no", *options], cpus,
                         stem.with_suffix(".log"),
                         lambda: answers(self.port, b"PING\r\n", b"+PONG"))

    def tool(self, name: str, *arguments: object, cpus: Sequence[int] = (),
             feed: Optional[bytes] = None) -> str:
        """Runs the `cli` or `benchmark` that came with the server."""
        program = self.program.with_name(self.program.name.replace("server", name))
        return output_of([program, "-h", "127.0.0.1", *self.way_in(), *arguments], cpus, input=feed)

    def benchmark(self, *arguments: object, cpu: int) -> dict[str, float]:
        """Runs valkey-benchmark, and gives its rate as kvbench's report would."""
        text = self.tool("benchmark", "--csv", *arguments, cpus=[cpu])
        return {"ops_per_s": float(list(csv.reader(text.splitlines()))[-1][1])}

    def way_in(self) -> tuple[object, ...]:
        return ("-p", self.port)


class TlsValkey(Valkey):
    """Its tools use TLS, with the cipher that kvd prefers."""

    def __init__(self, program: Path, stem: Path, directory: Path, cpus: Sequence[int]) -> None:
        self.tls_port = free_port()
        pem = stem.with_suffix(".pem")
        output_of(["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=valkey",
                   "-keyout", pem, "-out", pem])
        super().__init__(program, stem, directory, cpus, "--tls-port", self.tls_port,
                         "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no",
                         "--tls-ciphersuites", "TLS_AES_128_GCM_SHA256", "--dbfilename", "tls.rdb")

    def way_in(self) -> tuple[object, ...]:
        return ("-p", self.tls_port, "--tls", "--insecure")
