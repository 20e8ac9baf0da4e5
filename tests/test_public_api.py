"""The public names: their signatures, their docstrings, and the reference made from them."""

import doctest
import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch

import torchops
from tools import public_api

NAMES = {
    f"{module}.{name}": value
    for module in public_api.MODULES
    for name, value in public_api.callables(module).items()
}


def test_the_signatures_are_the_pinned_ones():
    """Programs rely on every line. Add lines, or arguments with defaults at a line's end."""
    pinned = Path(__file__).with_name("public_signatures.txt").read_text().splitlines()
    assert list(public_api.signatures()) == pinned


@pytest.mark.parametrize("package", ["torchops", "torchops.caffe", "torchops.compat.mxnet"])
def test_nothing_else_looks_public(package):
    module = importlib.import_module(package)
    visible = {name for name, value in vars(module).items() if not inspect.ismodule(value)}
    assert {name for name in visible if not name.startswith("_")} <= set(module.__all__)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if "transformers" in n else n for n in NAMES]
)
def test_docstring_examples(name):
    if "transformers" in name:
        pytest.importorskip("transformers")
    siblings = public_api.exports(name.rpartition(".")[0])
    scope = {"np": np, "torch": torch, "torchops": torchops, **siblings}
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    # Without a module, as the methods of a class that names its public one would be passed over.
    for example in doctest.DocTestFinder().find(NAMES[name], name, module=False, globs=scope):
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize("module", public_api.MODULES)
def test_the_reference_has_every_name(module):
    docs = Path(__file__).parents[1] / "docs"
    index = (docs / "api.md").read_text("utf-8")
    assert [name for name in public_api.callables(module) if f"`{name}`" not in index] == []
    assert any(f"::: {module}\n" in page.read_text("utf-8") for page in docs.glob("reference/*.md"))
