"""The code in each release's docs still runs. It needs the repository's history."""

import re
import sys

import pytest

from checks.commands import ROOT, run
from tools.doc_tables import code

RELEASES = {"0.2.0": "3bb653b"}
IN_THE_CHANGELOG = {"docs/adding-an-operator.md"}  # Their code has an upgrade step there.
# Each example of the reference is a doctest, with its section's names in scope.
DOCTESTS = """
import doctest, importlib, re, sys
import numpy as np, torch, torchops

runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
sections = re.split(r"^## `(.+)`$", open(sys.argv[1], encoding="utf-8").read(), flags=re.M)
for module, text in zip(sections[1::2], sections[2::2]):
    for example in re.findall(r"```pycon\\n(.*?)```", text, re.S):
        scope = {"np": np, "torch": torch, "torchops": torchops}
        scope |= vars(importlib.import_module(module))
        runner.run(doctest.DocTestParser().get_doctest(example, scope, module, None, 0))
assert runner.tries > 50 and not runner.failures
"""


def released(commit, name):
    return run(["git", "show", f"{commit}:{name}"], ROOT)


@pytest.mark.parametrize("version", RELEASES)
def test_the_pages(version):
    names = run(["git", "ls-tree", "-r", "--name-only", RELEASES[version]], ROOT).split()
    pages = [name for name in names if re.fullmatch(r"(README|docs/.*)\.md", name)]
    pages = [name for name in pages if name not in IN_THE_CHANGELOG]
    programs = list(filter(None, (code(released(RELEASES[version], page)) for page in pages)))
    assert len(programs) > 5
    for program in programs:
        run([sys.executable, "-c", program], ROOT)


@pytest.mark.parametrize("version", RELEASES)
def test_the_reference(version, tmp_path):
    (tmp_path / "api.md").write_text(released(RELEASES[version], "docs/api.md"), "utf-8")
    run([sys.executable, "-c", DOCTESTS, tmp_path / "api.md"], ROOT)
