"""tests/run.py, on a made-up tree whose only guest test is skipped."""

import shutil
import subprocess
import sys

import pytest

import harness

pytestmark = pytest.mark.unsanitized


@pytest.mark.parametrize("required, reason, summary, status", [
    ("", "QEMU is missing", "0 passed, 0 failed, 1 skipped", 0),
    ("guest", "QEMU is missing", "0 passed, 1 failed, 0 skipped", 1),
    ("system", "QEMU is missing", "0 passed, 0 failed, 1 skipped", 0),
    ("guest", "slow; set KVD_LONG=1", "0 passed, 0 failed, 1 skipped", 0),
])
def test_a_skip_fails_only_where_its_kind_is_required(tmp_path, required, reason, summary, status):
    tests = tmp_path / "tests"
    (tests / "guest").mkdir(parents=True)
    (tests / "guest/test_one.py").write_text(
        f"import pytest\ndef test_one(): pytest.skip({reason!r})\n")
    for name in "run.py", "harness.py":
        shutil.copy(harness.ROOT / "tests" / name, tests)
    result = subprocess.run([sys.executable, tests / "run.py", "guest:build"], text=True,
                            env=harness.environment({"TEST_REQUIRED": required, "TESTS": ""}),
                            capture_output=True)
    assert (result.stdout.splitlines()[-1], result.returncode) == (summary, status)
    assert f"skipped: {reason}" in result.stdout
