"""The docs' code runs, their links lead somewhere, and the README repeats their figures."""

import re
import sys

import pytest

from tests.processes import ROOT, run_python
from tools import doc_tables, figures, guides

PAGES = {page.relative_to(ROOT).as_posix(): page for page in doc_tables.pages()}
CODE = {name: doc_tables.code(page.read_text("utf-8")) for name, page in PAGES.items()}


@pytest.mark.unemulated
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if "transformers" in code else name
        for name, code in CODE.items()
        if code
    ],
)
def test_the_code_runs(name):
    if "transformers" in CODE[name]:
        pytest.importorskip("transformers")
    if PAGES[name] in guides.PAGES:
        assert guides.run(PAGES[name], [sys.executable])
    else:
        run_python("-c", CODE[name])


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    page = PAGES[name]
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), anchor


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text("utf-8")
    unlisted = [name for name in PAGES if f"({name})" not in readme]
    assert [name for name in unlisted if not name.startswith("docs/reference/")] == ["README.md"]


def test_the_headline_repeats_the_docs():
    tables = doc_tables.marked()
    assert tables[figures.SELF, "Headline"] == figures.headline(tables)
