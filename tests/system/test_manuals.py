"""The docs, the man pages and the shipped settings stay in step with the programs."""

import re

import pytest

import harness
from harness import ROOT
from installed import code_blocks, output

pytestmark = pytest.mark.unsanitized


def help_of(program):
    return harness.run(program, "--help").stdout.decode()


def flowing(path):
    return " ".join((ROOT / path).read_text().split())


@pytest.fixture(scope="module")
def table():
    """(name, default, follows a reload, meaning) for each setting."""
    rows = re.findall(r"^  ([a-z_.]+)=?(\S*)( \(follows a reload\))?\n +(.*)",
                      help_of("kvd").split("Settings,")[1], re.M)
    assert len(rows) > 30
    return rows


def test_the_docs_have_every_setting(table):
    rows = re.findall(r"^\| `([a-z_.]+)` \| (\S+) \|.*\| (yes|) \| (.*) \|$",
                      (ROOT / "docs/settings.md").read_text(), re.M)
    assert rows == [(name, f"`{default}`" if default else "none", "yes" if live else "", meaning)
                    for name, default, live, meaning in table]


def test_the_man_page_has_every_setting(table):
    page = flowing("man/kvd.conf.5.scd")
    for name, default, _, meaning in table:
        assert f"*{name}*{f' = {default}' if default else ''} {meaning}" in page


def test_the_shipped_file_shows_every_setting_with_its_default(table):
    shown, group = {}, ""
    for indent, mark, name, value in re.findall(r'^( *)(#?)(\w+) = "?(.*?)"?;?$',
                                                (ROOT / "conf/kvd.conf").read_text(), re.M):
        if value == "{":
            group = f"{name}."
        else:
            shown[(group if indent else "") + name] = value if mark else None
    assert set(shown) == {row[0] for row in table}
    for name, default, *_ in table:
        assert not default or shown[name] in (None, default)


def test_the_settings_in_the_docs_are_valid(tmp_path):
    blocks = code_blocks(ROOT / "docs/settings.md", "conf")
    assert blocks
    for block in blocks:
        (tmp_path / "kvd.conf").write_text(block)
        harness.run("kvd", "-c", tmp_path / "kvd.conf", "--check")


@pytest.mark.parametrize("page", ["kvd.8", "kvctl.1", "kvbench.1"])
def test_a_man_page_has_its_programs_options_and_commands(page):
    text, usage = flowing(f"man/{page}.scd"), help_of(page.split(".")[0])
    option_lines = "\n".join(re.findall(r"^ +-.*", usage, re.M))
    options = set(re.findall(r"--[a-z][a-z-]+", option_lines))
    assert set(re.findall(r"\*(--[a-z][a-z-]+)\*", text)) == options
    for command in re.findall(r"^  (\w+)", usage.partition("Commands:")[2].split("\n\n")[0], re.M):
        assert f"*{command}*" in text


def test_the_librarys_man_page_has_every_call():
    calls = re.findall(r"\b(kvd_\w+)@", (ROOT / "tests/exported-symbols.txt").read_text())
    assert set(re.findall(r"\*(kvd_\w+)\*\(\)", flowing("man/libkvd.3.scd"))) == set(calls)


def test_the_c_examples_compile():
    blocks = code_blocks(ROOT / "docs/c-api.md", "c")
    assert blocks
    for block in blocks:
        output("cc", "-Wall", "-Wextra", "-Werror", "-I", ROOT / "client/lib/include",
               "-fsyntax-only",
               "-xc", "-", input=block)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            for heading in re.findall(r"^#+ (.*)", prose, re.M)}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {path}#{anchor}")
    assert broken == []
