"""Runs the behaviour tests in tests/behaviour against a harness.Kvd."""

import contextlib
import signal
import subprocess
import threading
from pathlib import Path

import pytest

import harness

PROGRAM = harness.BUILD / "tests" / "behaviour"
STAND_IN = harness.BUILD / "tests" / "fake_cuda"
TIMEOUT = 600


def stand_in(**variables):
    """The environment in which a process finds the stand-in CUDA driver."""
    if not (STAND_IN / "libcuda.so.1").exists():
        pytest.skip("this build has no GPU support")
    return {"LD_LIBRARY_PATH": STAND_IN, **variables}


def pause(daemon):
    """Stops the daemon, and returns once each of its threads stands still."""
    def states():
        # A thread may end between the listing and the reading.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return {stat.read_text().rpartition(")")[2].split()[0]
                    for stat in Path(f"/proc/{daemon.pid}/task").glob("*/stat")}

    daemon.signal(signal.SIGSTOP)
    harness.wait_until(lambda: states() == {"T"}, "the daemon to stop")


def failures_in(output):
    """The seed, and the name and the output of each test that neither passed nor was skipped."""
    start, *tests = output.split("[ RUN      ] ")
    failed = [test.partition("[  FAILED  ]")[0] for test in tests
              if "[       OK ]" not in test and "[  SKIPPED ]" not in test.partition("[====")[0]]
    return start.partition("[====")[0] + ("".join(failed) or output[-1000:])


def run(daemon, link, groups, *arguments, env=None, program=PROGRAM):
    """link is "shm", "tcp" or "tls". Returns what the suite printed."""
    actions = {"pause": lambda: pause(daemon), "resume": lambda: daemon.signal(signal.SIGCONT),
               "kill": daemon.kill, "start": daemon.start}
    address = daemon.socket if link == "shm" else getattr(daemon, link)
    lines = []
    with subprocess.Popen([program, "--groups", groups, *map(str, arguments)], text=True,
                          errors="replace", stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT,
                          env=harness.environment({"KVD_SERVER": address, **(env or {})})) as suite:
        watchdog = threading.Timer(TIMEOUT, suite.kill)
        watchdog.start()
        try:
            for line in suite.stdout:
                lines.append(line)
                if line.startswith("@daemon "):
                    actions[line.split()[1]]()
                    print("done", file=suite.stdin, flush=True)
            suite.wait()
        finally:
            watchdog.cancel()
            suite.kill()
    output = "".join(lines)
    print(output)
    assert suite.returncode == 0, f"the suite failed over {link}:\n{failures_in(output)}"
    assert "[       OK ]" in output
    return output
