"""Finds the servers that kvd is compared with: conda-forge's current ones, else the system's."""

import dataclasses
import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from bench.servers import PATIENCE_S, output_of

PREFIX = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvd" / "peers"
MOONCAKE, MOONCAKE_VERSION = "mooncake-transfer-engine-non-cuda", "0.3.13.post1"


class Missing(Exception):
    """A section needs something that this machine or this run does not have."""


@dataclasses.dataclass
class Peer:
    program: Path
    name: str  # with its version


def _install(package: str) -> None:
    if not shutil.which("micromamba"):
        return
    print(f"installing conda-forge's {package} into {PREFIX}", file=sys.stderr)
    verb = "install" if (PREFIX / "conda-meta").exists() else "create"
    result = subprocess.run(["micromamba", verb, "-y", "-q", "-p", str(PREFIX),
                             "--override-channels", "-c", "conda-forge", package],
                            capture_output=True, timeout=PATIENCE_S)
    if result.returncode != 0:
        print(f"micromamba could not install {package}; trying the system's", file=sys.stderr)


def _find(package: str, system_names: dict[str, str]) -> Peer:
    own = PREFIX / "bin" / package
    if not own.exists():
        _install(package)
    candidates = [(str(own), system_names[package]), *system_names.items()]
    for name, title in candidates:
        if found := shutil.which(name):
            version = re.findall(r"\d+\.\d+\.\d+", output_of([found, "--version"]))[0]
            return Peer(Path(found), f"{title} {version}")
    raise Missing(f"no {package}; install it, or micromamba to fetch it")


@functools.cache
def valkey() -> Peer:
    return _find("valkey-server", {"valkey-server": "Valkey", "redis-server": "Redis"})


def mooncake() -> Peer:
    """Its program is the folder that has its Python package."""
    folder = PREFIX / f"mooncake-{MOONCAKE_VERSION}-{sys.implementation.cache_tag}"
    if not folder.exists():
        print(f"installing {MOONCAKE} into {folder}", file=sys.stderr)
        result = subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target",
                                 str(folder), f"{MOONCAKE}=={MOONCAKE_VERSION}"],
                                capture_output=True, timeout=PATIENCE_S)
        if result.returncode != 0:
            raise Missing(f"pip could not install {MOONCAKE} {MOONCAKE_VERSION}")
    return Peer(folder, f"Mooncake {MOONCAKE_VERSION.partition('.post')[0]}")


def etcd() -> Path:
    if found := shutil.which("etcd"):
        return Path(found)
    raise Missing("no etcd; install Debian's etcd-server")


@functools.cache
def memcached() -> Peer:
    return _find("memcached", {"memcached": "memcached"})
