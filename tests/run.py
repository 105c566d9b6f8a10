"""Runs suites of tests side by side, and ends with the line "N passed, N failed, N skipped".

    run.py KIND:BUILD...

KIND is a directory in tests/, and BUILD one such as build/asan. Each cmocka program and
each pytest file is a job, whose output is shown only if it fails. $TESTS, a regular expression,
picks jobs by name, and $TEST_JOBS says how many run at a time. They start in the order given, so
name the slowest suite first. Before the last line come the failed tests, each with a few lines that
say why, because often only the end of a log is kept.

Where the system tests run in both build/asan and build, the plain build repeats only the files in
REPEATED, or all with KVD_LONG=1. Of the others it runs just the tests that are marked unsanitized.

$TEST_REQUIRED lists the kinds whose tests must run, such as "guest". A skip there is a failure,
unless the test runs only on request or needs GPU support that the build lacks.
"""

import collections
import concurrent.futures
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import harness

JOB_TIMEOUT = int(os.environ.get("TEST_TIMEOUT", 900))
NO_TESTS_COLLECTED = 5
REQUIRED_KINDS = os.environ.get("TEST_REQUIRED", "").split()
EXCUSED_SKIP = re.compile(r"set KVD_\w+=|GPU support")

# These do more in the plain build, or hold the data path, where its speed and its optimizer matter.
REPEATED = re.compile(r"test_(behaviour|daemon|memcached|memcached_differential|simulator|storage)")

# The account of the failures must fit in the last 100 lines of the output.
MOST_LINES, MOST_LINES_EACH, MOST_COLUMNS = 90, 15, 240
COMPLAINT = re.compile(r"\dZ (warning|error): |(ERROR|WARNING|SUMMARY): \w+Sanitizer|runtime error")
EXPECTED_COMPLAINT = "this is a new, empty store"


def lines_of(text):
    return [line.rstrip() for line in (text or "").splitlines() if line.strip()]


class Job:
    def __init__(self, source, build):
        self.source, self.build = source, build
        self.name = f"{source} ({Path(build).name})" if build != "build" else str(source)
        self.counts = collections.Counter()
        self.skip_reasons = set()
        self.failures = []  # Each is a name, and lines that say why, the most telling first.
        self.process = None

    def execute(self, command):
        """Returns the exit status. Whatever the command leaves running is ended with it."""
        with tempfile.TemporaryFile() as output:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output,
                env=harness.environment({"KVD_BUILD": self.build}), start_new_session=True)
            try:
                self.process.wait(JOB_TIMEOUT)
            except subprocess.TimeoutExpired:
                os.write(output.fileno(), f"\nEnded after {JOB_TIMEOUT} s.\n".encode())
            self.kill()
            status = self.process.wait()
            self.process = None
            output.seek(0)
            self.output = output.read().decode(errors="backslashreplace")
        return status

    def kill(self):
        if process := self.process:
            try:
                os.killpg(process.pid, signal.SIGKILL)
            except ProcessLookupError:
                pass

    def run(self):
        started = time.monotonic()
        if not self.run_tests() and not self.counts["failed"]:
            self.count_failure("", lines_of(self.output)[1 - MOST_LINES_EACH:])
        self.seconds = time.monotonic() - started
        return self

    def count_failure(self, test, why):
        self.counts["failed"] += 1
        self.failures.append((f"{self.name}: {test}" if test else self.name, why))

    def count_skip(self, test, reason):
        if self.source.parent.name in REQUIRED_KINDS and not EXCUSED_SKIP.search(reason):
            reason += " (a failure, since TEST_REQUIRED names this kind)"
            self.count_failure(test, [f"skipped: {reason}"])
        else:
            self.counts["skipped"] += 1
        self.skip_reasons.add(reason)


class CmockaJob(Job):
    def run_tests(self):
        status = self.execute([f"{self.build}/tests/{self.source.stem}"])
        # A test's own line follows its RUN line; the summary at the end repeats some.
        for test in re.split(r"\[ RUN      \]", self.output)[1:]:
            verdict = re.search(r"\[ +(OK|SKIPPED|FAILED) +\] (\S+)", test)
            word = verdict[1] if verdict else "FAILED"
            name, *said = lines_of(test[:verdict.start()] if verdict else test) or [""]
            name = name.strip()
            if word == "SKIPPED":
                self.count_skip(name, said[-1].strip() if said else name)
            elif word == "FAILED":
                self.count_failure(name, self.why(said, status, ended=not verdict))
            else:
                self.counts["passed"] += 1
        return status == 0 and bool(self.counts)

    @staticmethod
    def why(said, status, ended):
        """A sanitizer says the most at the start of its report, and a test at its end."""
        for place, line in enumerate(said):
            if harness.SANITIZER_REPORT.search(line.encode()):
                return said[place:]
        return said[-6:] + [f"the program ended with status {status}"] * ended


class PytestJob(Job):
    marks = ""

    def run_tests(self):
        with tempfile.TemporaryDirectory(prefix="kvd-pytest-") as scratch:
            report = Path(scratch, "report.xml")
            status = self.execute([sys.executable, "-m", "pytest", "-q", f"--junitxml={report}",
                                   "-o", "junit_logging=system-out", "-m", self.marks, self.source])
            if report.exists():
                for case in ElementTree.parse(report).iter("testcase"):
                    self.count(case)
        return status in (0, NO_TESTS_COLLECTED)

    def count(self, case):
        skipped = case.find("skipped")
        if faults := case.findall("failure") + case.findall("error"):
            self.count_failure(case.get("name"), self.why(faults[0], case))
        elif skipped is not None:
            self.count_skip(case.get("name"), skipped.get("message"))
        else:
            self.counts["passed"] += 1

    @staticmethod
    def why(fault, case):
        """The exception, the places that led to it, and the last complaints in daemons' logs."""
        trace = lines_of(fault.text)
        errors = [line[1:].strip() for line in trace if line.startswith("E ")]
        errors = list(filter(None, errors)) or lines_of(fault.get("message"))
        places = [line.split(": ")[0] for line in trace if re.match(r"tests/\S+:\d+: ?", line)]
        complaints = [line for output in case.iter("system-out") for line in lines_of(output.text)
                      if COMPLAINT.search(line) and EXPECTED_COMPLAINT not in line]
        where = ["at " + ", ".join(place.rstrip(":") for place in places)] if places else []
        return errors[:1] + where + errors[1:9] + complaints[-4:]


def find_jobs(suite):
    kind, build = suite.split(":")
    job, pattern = (CmockaJob, "*_test.c") if kind == "unit" else (PytestJob, "test_*.py")
    jobs = [job(source, build) for source in sorted(Path("tests", kind).glob(pattern))]
    return [job for job in jobs if re.search(os.environ.get("TESTS", ""), job.name)]


def divide_tests(jobs):
    """Chooses each pytest job's tests, and leaves out the jobs that would have none."""
    under_asan = {job.source for job in jobs if job.build == "build/asan"}
    for job in jobs:
        if isinstance(job, PytestJob):
            if Path(job.build).name in harness.SANITIZERS:
                job.marks = "not unsanitized"
            elif job.source in under_asan and not (harness.LONG or
                                                   REPEATED.fullmatch(job.source.stem)):
                job.marks = "unsanitized"
                if job.marks not in job.source.read_text():
                    continue
        yield job


def summary(counts):
    return ", ".join(f"{counts[word]} {word}" for word in ("passed", "failed", "skipped"))


def report(job):
    if job.counts["failed"]:
        print(job.output)
    if job.counts:
        verdict = "FAIL" if job.counts["failed"] else "ok"
        detail = ", ".join(f"{count} {word}" for word, count in sorted(job.counts.items()))
        print(f"{verdict:4} {job.seconds:6.1f} s  {job.name}: {detail}")
    for reason in sorted(job.skip_reasons):
        print(f"{'':15}skipped: {reason}")
    sys.stdout.flush()


def report_failures(failures):
    shown = failures[:MOST_LINES // 3]
    for name, why in shown:
        print(f"failed: {name}")
        for line in why[:min(MOST_LINES // len(shown), MOST_LINES_EACH) - 1]:
            print(f"    {line[:MOST_COLUMNS]}")
    if len(failures) > len(shown):
        print(f"{len(failures) - len(shown)} more failures are shown only above.")


def run_jobs(jobs, at_a_time):
    pool = concurrent.futures.ThreadPoolExecutor(at_a_time)
    try:
        for done in concurrent.futures.as_completed([pool.submit(job.run) for job in jobs]):
            report(done.result())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for job in jobs:
            job.kill()


def main(suites):
    os.chdir(harness.ROOT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    jobs = list(divide_tests([job for suite in suites for job in find_jobs(suite)]))
    run_jobs(jobs, int(os.environ.get("TEST_JOBS", min(len(os.sched_getaffinity(0)), 4))))

    total = sum((job.counts for job in jobs), collections.Counter())
    report_failures([failure for job in jobs for failure in job.failures])
    print(summary(total))
    return 1 if total["failed"] or not total else 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
