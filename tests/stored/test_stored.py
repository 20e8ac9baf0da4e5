"""What each release stored still opens, and behaves as it did then."""

import inspect
import io

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.stored.recipes import FOLDER, MODULES, behaviour
from tools import public_api

RELEASES = {path.stem: torch.load(path, weights_only=True) for path in sorted(FOLDER.glob("*.pt"))}
STORED = [(version, name) for version, release in RELEASES.items() for name in release["modules"]]


def unpickled(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def test_this_version_has_stored_every_public_module():
    public = {
        f"{module}.{name}"
        for module in public_api.MODULES
        for name, value in public_api.exports(module).items()
        if inspect.isclass(value) and issubclass(value, torch.nn.Module)
    }
    assert set(RELEASES[torchops.__version__]["modules"]) == public


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
@pytest.mark.parametrize(("version", "name"), STORED)
def test_a_stored_module(version, name, form):
    stored = RELEASES[version]["modules"][name]
    if form == "pickle":
        module = unpickled(stored["pickle"])
    else:
        module = MODULES[name][0]().double()
        module.load_state_dict(stored["state_dict"])
        if version == "0.2.0" and hasattr(module, "method"):
            module.method, module.pos_grad = "lattice", "exact"  # as the changelog says
    assert type(module).__name__ in repr(module)
    assert_close(module.state_dict(), stored["state_dict"], rtol=0, atol=0)
    actual = behaviour(module, name, RELEASES[version]["inputs"])
    assert_close(actual, stored["behaviour"], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", MODULES)
def test_a_pickle_names_only_public_classes(name):
    file = io.BytesIO()
    lattice = torchops.Lattice(torch.zeros(1, 1, 1))
    torch.save([MODULES[name][0](), lattice, torchops.cross_entropy], file)
    file.seek(0)
    named = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    public = {
        f"{module}.{own}" for module in public_api.MODULES for own in public_api.exports(module)
    }
    assert {name, "torchops.Lattice"} <= {one for one in named if "torchops" in one} <= public


@pytest.mark.parametrize("version", RELEASES)
def test_a_stored_lattice(version):
    pickle, expected = RELEASES[version]["lattice"]
    assert_close(unpickled(pickle).filter(RELEASES[version]["inputs"]["scores"]), expected)


def test_a_pickle_that_names_a_file_opens_with_weights_only():
    stored = RELEASES["0.2.0"]["modules"]["torchops.DenseCRF"]
    allowed = [(torchops.DenseCRF, "torchops.crf._dense_crf.DenseCRF"), set]
    with torch.serialization.safe_globals(allowed):
        module = torch.load(io.BytesIO(stored["pickle"]), weights_only=True)
    assert_close(module.state_dict(), stored["state_dict"])
