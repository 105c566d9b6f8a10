"""The packages that `make deb` has built. They are unpacked, not installed."""

import pytest

import harness
from installed import output, use_installed

PACKAGES = harness.ROOT / "build" / "deb"


def package(name):
    (path,) = PACKAGES.glob(f"{name}_*.deb")
    return path


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    path = tmp_path_factory.mktemp("root")
    for name in "kvd", "kvd-tools", "libkvd0", "libkvd-dev":
        output("dpkg-deb", "--extract", package(name), path)
    return path


def test_lintian_finds_no_errors():
    (changes,) = PACKAGES.glob("*.changes")
    print(output("lintian", "--allow-root", "--fail-on", "error", changes))


def test_the_packages_have_the_programs_version(root):
    version = output(root / "usr/bin/kvd", "--version").split()[1]
    assert output("dpkg-deb", "--field", package("kvd"), "Version").strip() == version


def test_the_user_exists_before_the_service_starts():
    script = output("dpkg-deb", "--info", package("kvd"), "postinst")
    assert script.index("systemd-sysusers") < script.index("deb-systemd-invoke")
    assert output("dpkg-deb", "--info", package("kvd"), "conffiles") == "/etc/kvd/kvd.conf\n"


def test_no_script_waits_for_ever_for_the_service_to_start():
    script = output("dpkg-deb", "--info", package("kvd"), "postinst")
    assert script.count("deb-systemd-invoke") == script.count("timeout 60 deb-systemd-invoke") == 1
    assert "deb-systemd-invoke stop" in output("dpkg-deb", "--info", package("kvd"), "prerm")


def test_the_packages_work_outside_the_checkout(root, tmp_path, make_kvd):
    (libraries,) = root.glob("usr/lib/*/pkgconfig")
    env = {"PKG_CONFIG_PATH": libraries, "PKG_CONFIG_SYSROOT_DIR": root,
           "LD_LIBRARY_PATH": libraries.parent}
    use_installed(root / "usr/bin", tmp_path, make_kvd, env)
