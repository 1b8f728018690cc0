"""The manual stays true to the code: its generated pages, example commands, flags, links and paths."""

import re
import shlex
from pathlib import Path

import pytest

from twostroke.deploy.cli.docs_tables import PAGES
from twostroke.deploy.cli.main import parse

ROOT = Path(__file__).parents[1]
MANUAL = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: str(page.relative_to(ROOT)))
# These pages also name the flags of benchmark scripts, pytest or another program.
PAGES_WITH_OTHER_FLAGS = {"benchmarks.md", "testing.md", "CONTRIBUTING.md"}


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """Returns the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_current(name):
    assert (ROOT / "docs" / "reference" / name).read_text() == PAGES[name](), (
        "run: python -m twostroke.deploy.cli.docs_tables docs/reference"
    )


def test_every_example_command_parses(monkeypatch):
    monkeypatch.setenv("TWOSTROKE_CLUSTER_KEY", "the-key-of-the-manuals-examples")
    commands = set()
    for page in MANUAL:
        text = page.read_text().replace("\\\n", "")
        for name, value in re.findall(r"^([A-Z]+)=\"?(.*?)\"?$", text, re.MULTILINE):
            text = text.replace(f"${name}", value)
        for example in re.findall(r"^twostroke (?!\w+: error)(.*?)&?$", text, re.MULTILINE):
            commands.add(parse(shlex.split(example, comments=True))[0])
    assert commands >= {"up", "serve", "prefill", "decode", "router", "bench", "plan", "doctor", "scale"}


def test_the_prose_names_only_real_flags():
    flag = re.compile(r"(?<![\w#-])--[a-z][a-z-]*[a-z](?![-\w])")
    real = {name for page in PAGES.values() for name in flag.findall(page())} | {"--help"}
    checked = [page for page in MANUAL if page.name not in PAGES_WITH_OTHER_FLAGS]
    assert {name for page in checked for name in flag.findall(prose_of(page))} - real == set()


@each_page
def test_links_lead_to_files_and_headings_that_exist(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


@each_page
def test_the_source_paths_that_a_page_names_exist(page):
    folders = "common|engine|transfer|prefill|decode|router|deploy|tests|benchmarks"
    paths = re.findall(rf"`((?:{folders})/[\w/.]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "index.md"
    linked = {(index.parent / link).resolve() for link in re.findall(r"\]\(([^)#]*)\)", index.read_text())}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} - linked == {index.resolve()}


def test_the_page_on_adding_a_model_shows_the_real_file():
    page = (ROOT / "docs" / "internals" / "adding-a-model.md").read_text()
    family, registry_line = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert family == (ROOT / "engine" / "models" / "families" / "qwen3.py").read_text()
    assert registry_line in (ROOT / "engine" / "models" / "registry.py").read_text()
