"""broken_rules.py BUILD [RULE...]: breaks each rule of replication, and sees the simulator fail.

A break replaces part of one line in a copy of a source file, so the product needs no hook for it.
"""

import pathlib
import subprocess
import sys
from typing import NamedTuple

ROOT = pathlib.Path(__file__).resolve().parent.parent
MOST_SEEDS = 5000


class Break(NamedTuple):
    name: str  # the rule's number, and a letter if it can be broken in several ways
    effect: str
    path: str
    old: str
    new: str

    def source(self) -> str:
        text = (ROOT / self.path).read_text()
        if text.count(self.old) != 1:
            raise ValueError(f"{self.path} must have this exactly once: {self.old}")
        return text.replace(self.old, self.new)


BREAKS = [
]


def is_caught(build: str, broken: Break) -> bool:
    copy = ROOT / build / f"broken/{broken.name}.c"
    copy.parent.mkdir(exist_ok=True)
    copy.write_text(broken.source())
    simulator = f"{build}/broken/{broken.name}.simulator"
    subprocess.run(["make", "-s", simulator], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    result = subprocess.run([ROOT / simulator, "managed", "1", str(MOST_SEEDS)],
                            capture_output=True, text=True, check=False)
    (ROOT / simulator).unlink()
    print(f"{broken.name:>3} {broken.effect}")
    if result.returncode == 0:
        print(f"    NOT CAUGHT in {MOST_SEEDS} seeds", flush=True)
        return False

    # The judge's last words come before the seed. A failed assertion is on standard error.
    *said, replay = result.stdout.splitlines()
    seed = replay.split()[1]
    if subprocess.run([ROOT / build / "tests/simulator", "managed", seed, "1"],
                      capture_output=True, check=False).returncode != 0:
        print(f"    NOT CAUGHT: seed {seed} fails without the break too", flush=True)
        return False
    print(f"    caught by seed {seed}: {(said or result.stderr.splitlines() or ['a crash'])[-1]}",
          flush=True)
    return True


def main(build: str, *rules: str) -> int:
    chosen = [broken for broken in BREAKS
              if not rules or {broken.name, broken.name.rstrip("abcdef")} & set(rules)]
    if not chosen:
        sys.exit(f"no such rule; there are {' '.join(broken.name for broken in BREAKS)}")
    caught = sum(is_caught(build, broken) for broken in chosen)
    print(f"{caught} of {len(chosen)} caught")
    return 0 if caught == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
