"""tests/run.py, on made-up trees."""

import shutil
import subprocess
import sys

import pytest

import harness

pytestmark = pytest.mark.unsanitized


def run(root, files, *suites, **env):
    for name, text in files.items():
        (root / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "tests" / name).write_text(f"import pytest\n{text}\n")
    for name in "run.py", "harness.py":
        shutil.copy(harness.ROOT / "tests" / name, root / "tests")
    return subprocess.run([sys.executable, root / "tests/run.py", *suites], text=True,
                          env=harness.environment({"TESTS": "", **env}), capture_output=True)


@pytest.mark.parametrize("required, reason, summary, status", [
    ("", "QEMU is missing", "0 passed, 0 failed, 1 skipped", 0),
    ("guest", "QEMU is missing", "0 passed, 1 failed, 0 skipped", 1),
    ("system", "QEMU is missing", "0 passed, 0 failed, 1 skipped", 0),
    ("guest", "slow; set KVD_LONG=1", "0 passed, 0 failed, 1 skipped", 0),
])
def test_a_skip_fails_only_where_its_kind_is_required(tmp_path, required, reason, summary, status):
    result = run(tmp_path, {"guest/test_one.py": f"def test_one(): pytest.skip({reason!r})"},
                 "guest:build", TEST_REQUIRED=required)
    assert (result.stdout.splitlines()[-1], result.returncode) == (summary, status)
    assert f"skipped: {reason}" in result.stdout


@pytest.mark.parametrize("name, long, count", [("one", "", 2), ("one", "1", 3), ("storage", "", 3)])
def test_each_test_runs_in_one_build_unless_it_is_to_be_repeated(tmp_path, name, long, count):
    tests = "def test_any(): pass\n@pytest.mark.unsanitized\ndef test_plain(): pass"
    result = run(tmp_path, {f"system/test_{name}.py": tests}, "system:build/asan", "system:build",
                 KVD_LONG=long)
    assert result.stdout.splitlines()[-1] == f"{count} passed, 0 failed, 0 skipped"


def test_the_output_ends_with_each_failure_and_its_cause(tmp_path):
    program = tmp_path / "build/tests/two_test"
    program.parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\nprintf '[ RUN      ] counts\\n1 != 2\\n[  FAILED  ] counts\\n"
                       "[ RUN      ] crashes\\n'\nexit 7\n")
    program.chmod(0o755)
    result = run(tmp_path, {"unit/two_test.c": "", "system/test_one.py": (
        "def test_one():\n"
        "    print('12:00:00.000Z warning: the disk is full' + '\\nnoise' * 200)\n"
        "    assert 3 == 4")}, "system:build", "unit:build")
    assert result.stdout.splitlines()[-9:] == [
        "failed: tests/system/test_one.py: test_one",
        "    assert 3 == 4",
        "    at tests/system/test_one.py:4",
        "    12:00:00.000Z warning: the disk is full",
        "failed: tests/unit/two_test.c: counts",
        "    1 != 2",
        "failed: tests/unit/two_test.c: crashes",
        "    the program ended with status 7",
        "0 passed, 3 failed, 0 skipped"]


def test_the_account_of_many_failures_fits_in_a_hundred_lines(tmp_path):
    result = run(tmp_path, {"system/test_one.py": (
        "@pytest.mark.parametrize('number', range(40))\n"
        "def test_one(number): raise OSError('why\\n' * 50)")}, "system:build")
    assert "failed: tests/system/test_one.py: test_one[0]" in result.stdout.splitlines()[-100:]
