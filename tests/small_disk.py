"""A real file system that a test can fill."""

import errno
import subprocess
from pathlib import Path

import pytest


class SmallDisk:
    """A tmpfs in a mount namespace of the test's own, which outlives each daemon."""

    def __init__(self, stack, directory, size):
        directory.mkdir()
        holder = subprocess.Popen(
            ["unshare", "--map-root-user", "--mount", "sh", "-c",
             f'mount -t tmpfs -o size={size} tmpfs "$0" && echo mounted && exec cat', directory],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        stack.enter_context(holder)
        answer = holder.stdout.readline().strip()
        if answer != "mounted":
            pytest.skip(f"cannot mount a tmpfs in a namespace: {answer}")
        self.path = Path(f"/proc/{holder.pid}/root{directory}")
        self.filler = self.path / "filler"

    def fill(self):
        with pytest.raises(OSError) as raised, self.filler.open("ab", buffering=0) as file:
            for _ in range(100000):
                file.write(bytes(4096))
        assert raised.value.errno == errno.ENOSPC
