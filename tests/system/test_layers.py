"""tools/check-layers, on small made-up trees."""

import subprocess
import sys

import pytest

import harness

pytestmark = pytest.mark.unsanitized

# Each file with the files that it includes. This tree keeps every rule.
SOUND = {
    "proto/base/bytes.h": [],
    "proto/wire/op.h": ["proto/base/bytes.h"],
    "client/lib/public/kvd.h": [],
    "client/lib/session/private.h": ["proto/wire/op.h"],
    "client/lib/session/lane_private.h": [],
    "client/lib/session/session.h": ["client/lib/public/kvd.h"],
    "client/lib/session/session.c": ["client/lib/session/private.h"],
    "client/kvctl/command.h": ["client/lib/public/kvd.h", "proto/base/bytes.h"],
    "daemon/daemon.h": [],
    "daemon/daemon.c": ["daemon/link/tcp/tcp.h", "daemon/serve/serve.h"],
    "daemon/link/listener.h": [],
    "daemon/link/shm/shm.h": ["daemon/link/listener.h"],
    "daemon/link/tcp/tcp.h": ["daemon/link/listener.h", "daemon/serve/serve.h"],
    "daemon/serve/serve.h": ["daemon/store/store.h", "client/lib/session/session.h"],
    "daemon/store/store.h": ["proto/base/bytes.h"],
    "tests/rig.h": ["client/lib/session/private.h", "daemon/daemon.h"],
}


def including(*names):
    return "#include <stdio.h>\n" + "".join(f'#include "{name}"\n' for name in names)


def run_tool(root):
    return subprocess.run([sys.executable, harness.ROOT / "tools/check-layers", "-I.",
                           "-Iclient/lib/public", "-Idaemon/link"], cwd=root, text=True,
                          capture_output=True)


@pytest.fixture
def faults(tmp_path):
    """faults(files) adds files to the sound tree, and returns the lines that the tool prints."""
    def check(files):
        for name, text in {**{name: including(*it) for name, it in SOUND.items()}, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        result = run_tool(tmp_path)
        assert result.returncode == (1 if result.stderr else 0) and "Traceback" not in result.stderr
        return result.stderr.splitlines()

    return check


def test_a_sound_tree_passes(faults):
    assert faults({}) == []


def test_the_wrong_directory_does_not_pass_for_a_sound_tree(tmp_path):
    result = run_tool(tmp_path)
    assert result.returncode == 2 and "root of the tree" in result.stderr


@pytest.mark.parametrize("source, target, rule", [
    ("proto/base/x.c", "client/lib/public/kvd.h", "proto may include only proto"),
    ("proto/base/x.c", "daemon/daemon.h", "proto may include only proto"),
    ("client/lib/x.c", "daemon/daemon.h", "client/lib may include only proto, client/lib"),
    ("client/lib/x.c", "client/kvctl/command.h", "client/lib may include only"),
    ("daemon/x.c", "tests/rig.h", "daemon may include only proto, client/lib, daemon"),
    ("client/kvbench/x.c", "daemon/daemon.h", "nothing in client may include daemon"),
    ("client/kvctl/x.c", "client/lib/session/session.h", "only kvd.h"),
    ("client/python/native/x.c", "client/lib/session/session.h", "only kvd.h"),
    ("client/lib/public/kvd.h", "proto/base/bytes.h", "installed alone"),
    ("client/lib/x.c", "client/lib/session/private.h", "private to"),
    ("client/lib/session/below/x.c", "client/lib/session/lane_private.h", "private to"),
    ("bench/x.c", "client/lib/session/private.h", "private to"),
])
def test_a_forbidden_include_is_named_with_its_rule(faults, source, target, rule):
    fault, = faults({source: including(target)})
    assert fault.startswith(f"{source}:2: includes {target}; ") and rule in fault


@pytest.mark.parametrize("source, target, other_steps", [
    ("daemon/store/x.c", "daemon/serve/serve.h",
     ["daemon/serve/serve.h:2: includes daemon/store/store.h"]),
    # A child includes its parent.
    ("daemon/serve/x.c", "daemon/daemon.h", ["daemon/daemon.c:3: includes daemon/serve/serve.h"]),
    # A parent includes its child.
    ("daemon/link/x.c", "daemon/link/shm/shm.h",
     ["daemon/link/shm/shm.h:2: includes daemon/link/listener.h"]),
    # No single folder is reached again, but daemon/link is, with all that lies below it.
    ("daemon/store/deep/x.c", "daemon/link/shm/shm.h",
     ["daemon/link/tcp/tcp.h:3: includes daemon/serve/serve.h",
      "daemon/serve/serve.h:2: includes daemon/store/store.h"]),
    ("proto/base/x.c", "proto/wire/op.h", ["proto/wire/op.h:2: includes proto/base/bytes.h"]),
])
def test_a_circle_is_shown_step_by_step(faults, source, target, other_steps):
    heading, *steps = faults({source: including(target)})
    assert heading.startswith("a circle of includes: ") and heading.count("->") == len(steps)
    circle = [f"  {step}" for step in (f"{source}:2: includes {target}", *other_steps)]
    assert any(steps[i:] + steps[:i] == circle for i in range(len(steps))), steps


def test_each_separate_circle_is_shown(faults):
    lines = faults({"proto/base/x.c": including("proto/wire/op.h"),
                    "daemon/store/x.c": including("daemon/serve/serve.h")})
    assert sum(line.startswith("a circle") for line in lines) == 2


@pytest.mark.parametrize("text, line", [
    ('#include "../../daemon/link/listener.h"', 1),
    ('#include "proto/../daemon/./link/listener.h"', 1),
    ("#include <daemon/link/listener.h>", 1),
    ('#include "listener.h"', 1),
    ("#include<listener.h>", 1),
    ('#include "alias.h"', 1),
    ("#include_next <listener.h>", 1),
    ('/* one\n two */\n  #  /* three */ include "listener.h" // four', 3),
    ('#define A \\\n 1\n#inc\\\nlude \\\n"listener.h"', 3),
    ('#ifdef RARE\n#include "listener.h"\n#endif', 2),
    ('char *glob = "/*", quote = \'"\';\n#include "listener.h"\n/* */', 2),
])
def test_every_way_to_name_a_header_is_followed(faults, tmp_path, text, line):
    (tmp_path / "proto/base").mkdir(parents=True)
    (tmp_path / "proto/base/alias.h").symlink_to("../../daemon/link/listener.h")
    fault, = faults({"proto/base/x.c": text + "\n"})
    assert fault.startswith(f"proto/base/x.c:{line}: includes daemon/link/listener.h;")


def test_a_header_beside_the_file_comes_first_but_only_in_quotes(faults):
    beside = {"proto/base/listener.h": ""}
    assert faults({**beside, "proto/base/x.c": '#include "listener.h"\n'}) == []
    assert len(faults({**beside, "proto/base/x.c": "#include <listener.h>\n"})) == 1


def test_an_included_file_is_checked_whatever_its_suffix(faults):
    fault, = faults({"proto/base/x.c": including("rows.inc"),
                     "proto/base/rows.inc": including("daemon/daemon.h")})
    assert fault.startswith("proto/base/rows.inc:2: ")


def test_comments_do_not_count(faults):
    text = '/*\n#include "daemon/daemon.h"\n*/\n// #include "daemon/daemon.h"\n'
    assert faults({"proto/base/x.c": text}) == []


def test_a_name_from_a_macro_is_refused(faults):
    fault, = faults({"proto/base/x.c": '#define NAME "daemon/daemon.h"\n#include NAME\n'})
    assert fault.startswith("proto/base/x.c:2: ") and "write the file's name out" in fault
