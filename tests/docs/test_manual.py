"""The manual's code runs, and what it names exists."""

import ast
import dataclasses
import inspect
import re
import shlex

import pytest

import rmm_ext
from rmm_ext._base.pointer_needs import TABLE, Need
from rmm_ext._cli.parser import parse
from support import ROOT

TOP = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES = {path: path.read_text() for path in [*TOP, *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(*languages):
    return [
        pytest.param(code, id=f"{path.stem}-{index}")
        for path, text in PAGES.items()
        for index, (language, code) in enumerate(FENCED.findall(text))
        if language in languages
    ]


def anchors(text):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.gpu
@pytest.mark.parametrize("code", blocks("python"))
def test_an_example_runs(code, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    exec(compile(code, "example", "exec"), {"__name__": "__main__"})


def test_the_command_lines_parse():
    shell = "\n".join(block.values[0] for block in blocks("sh", "bash", "dockerfile"))
    commands = re.findall(r"(?:rmm-ext|-m rmm_ext) (\w[^)\n]*)", shell)
    assert len(commands) > 5
    for command in commands:
        parse(shlex.split(command, comments=True))  # exits if it is malformed


def test_every_link_leads_somewhere():
    broken = []
    for path, text in PAGES.items():
        for link in re.findall(r"\]\((?!https:)(.+?)\)", FENCED.sub("", text)):
            name, _, anchor = link.partition("#")
            target = (path.parent / name).resolve() if name else path
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append(f"{path.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page for page in pages if f"({page.relative_to(ROOT)})" not in PAGES[readme]] == []


def test_the_changelog_starts_with_this_version():
    releases = re.findall(r"^## (.*)", PAGES[ROOT / "CHANGELOG.md"], re.MULTILINE)
    assert releases[0] == rmm_ext.__version__


def test_the_table_of_libraries_is_the_products():
    ways = {
        Need.ONE_ALLOCATION: "In one allocation",
        Need.ONE_ALLOCATION | Need.LEGACY_IPC: "With `cudaMalloc`",
        Need.LEGACY_IPC_FOR_GRAPHS: "With `cudaMalloc`, for graphs only",
    }
    table = PAGES[ROOT / "docs/sharing.md"].partition("| rmm_ext acts when |")[2].split("\n\n")[0]
    written = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    for row, (library, when, way) in zip(TABLE, written, strict=True):
        assert (library.lower(), way) == (row.library.lower(), ways[row.needs])
        assert [module for module in row.modules if f"`{module}`" not in when] == []


def test_the_messages_under_troubleshooting_are_the_products():
    texts = []
    for path in [*ROOT.glob("rmm_ext/**/*.*p[py]"), *ROOT.glob("rmm_ext/**/*.pyx")]:
        texts.append(re.sub(r'"\s+"', "", path.read_text()))
    for path in (ROOT / "rmm_ext").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    page = PAGES[ROOT / "docs/troubleshooting.md"].partition("## With no message")[0]
    messages = re.findall(r"`(.+?)`", " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)))
    assert len(messages) > 15
    source = "\n".join(texts)
    assert [message for message in messages if message not in source] == []


def test_the_api_page_has_every_name_argument_and_field():
    names = [*rmm_ext.__all__, *inspect.signature(rmm_ext.reinitialize).parameters]
    for record in (rmm_ext.Stats, rmm_ext.Explanation, rmm_ext.Site):
        names += [field.name for field in dataclasses.fields(record) if field.name[0] != "_"]
    page = PAGES[ROOT / "docs/api.md"]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", page)] == []
