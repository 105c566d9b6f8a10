"""Earlier releases of kvd, built from the project's history into build/releases."""

import fcntl
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

import harness
from installed import output

# One row for each release: its version, and its whole commit hash.
COMMITS = {
    "0.1.0": "23fc8e4ba1cbc40f453e8ada2983ce9826c98904",
}

CACHE = harness.ROOT / "build" / "releases"
TARGETS = ("build/bin/kvd", "build/bin/kvctl", "build/lib/libkvd.so", "build/tests/behaviour")

# A release is built for its behaviour, not its speed, and with none of our own make's settings.
MAKE_ARGUMENTS = ("CFLAGS=-O0 -g0", "VARIANT=", "WERROR=", "CUDA_HOME=none")


def _git(*arguments):
    # Naming the directory keeps a copy of the tree from using the history of a checkout around it.
    return ["git", f"--git-dir={harness.ROOT / '.git'}", *arguments]


def _build(commit, tree):
    if subprocess.run(_git("cat-file", "-e", f"{commit}^{{tree}}"), capture_output=True).returncode:
        pytest.skip(f"this tree has no git history with the released commit {commit[:7]}; "
                    "use a full clone, or run git fetch --unshallow")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        unfinished, archive = Path(scratch, "tree"), Path(scratch, "tree.tar")
        unfinished.mkdir()
        output(*_git("archive", "-o", archive, commit))
        output("tar", "-xf", archive, "-C", unfinished)
        output("make", "-C", unfinished, f"-j{len(os.sched_getaffinity(0))}", *MAKE_ARGUMENTS,
               *TARGETS, env={"MAKEFLAGS": ""})
        unfinished.rename(tree)


def build_of(version):
    """Returns the release's build directory. The first caller builds it, and others wait."""
    tree = CACHE / COMMITS[version]
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            _build(COMMITS[version], tree)
    return tree / "build"
