"""Builds libkvd with the checkout's Makefile and links it into the package.

The repository's root links to this file, since pip looks there when it installs from git.
"""

import os
import re
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
SCRATCH = ROOT / "build" / "setuptools"
LIBRARY = "build/lib/libkvd.a"
HEADER = "build/include/kvd.h"

if not (ROOT / "client" / "lib").is_dir():
    raise SystemExit("kvd builds only inside its checkout: run `pip install .` in its root, or "
                     "install from its git URL")


def declared(path, pattern):
    return re.search(pattern, (ROOT / path).read_text(), re.MULTILINE)[1]


class BuildWithLibrary(build_ext):
    def build_extension(self, extension):
        # An earlier build for one version of Python would end up in the wheel, and be preferred.
        for stale in Path(self.build_lib).glob("kvd/_native.cpython*.so"):
            stale.unlink()
        if subprocess.run([ROOT / "tools" / "deps", "--check", "build"]).returncode:
            raise SystemExit("install what is named above, then try again")
        subprocess.run(["make", f"-j{len(os.sched_getaffinity(0))}", "VARIANT=", LIBRARY, HEADER],
                       cwd=ROOT, check=True)
        extension.extra_link_args += subprocess.check_output(
            ["make", "-s", "--no-print-directory", "VARIANT=", "python-link-flags"], cwd=ROOT,
            text=True).split()
        super().build_extension(extension)


SCRATCH.mkdir(parents=True, exist_ok=True)
setup(
    name="kvd",
    version=declared("proto/base/version.h", r'KVD_VERSION "(.*)"'),
    description="The client of kvd, a key-value store over RDMA, shared memory and TCP",
    license="MIT",
    license_files=["LICENSE"],
    python_requires=">=3.9",
    packages=["kvd", "kvd.engines"],
    package_dir={"kvd": os.path.relpath(HERE / "kvd")},
    package_data={"kvd": ["py.typed", "*.pyi"]},
    ext_modules=[Extension(
        "kvd._native",
        sorted(map(os.path.relpath, HERE.glob("native/*.c"))),
        depends=[*map(str, HERE.glob("native/*.h")), str(ROOT / LIBRARY)],
        include_dirs=[str((ROOT / HEADER).parent)],
        extra_compile_args=["-fvisibility=hidden"],
        extra_objects=[str(ROOT / LIBRARY)],
        py_limited_api=True)],
    cmdclass={"build_ext": BuildWithLibrary},
    options={"build": {"build_base": str(SCRATCH)}, "egg_info": {"egg_base": str(SCRATCH)},
             "bdist_wheel": {"py_limited_api": "cp39"}},
)
