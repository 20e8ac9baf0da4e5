"""A GPU that the kernels were not built for gets the plain ones, and the reason."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.robustness.isolation import run_alone
from tests.robustness.workloads import Workloads
from torchops import _native
from torchops._harness import operator

WHEEL = ["7.5", "8.0", "9.0", "10.0", "12.0+PTX"]


@pytest.fixture
def report_with(monkeypatch):
    def report_with(architectures, *capabilities):
        gpus = [SimpleNamespace(name="Some GPU", major=a, minor=b) for a, b in capabilities]
        monkeypatch.setitem(_native.kernels, "cuda", _native.Kernels(architectures))
        monkeypatch.setattr(_native, "unserved_gpus", {})
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
        _native.find_unserved_gpus()
        return torchops.info()

    return report_with


# The rules are those of "Binary Compatibility" and "PTX Compatibility" in CUDA's programming guide.
@pytest.mark.parametrize(
    ("architectures", "served", "unserved"),
    [
        (WHEEL, [(7, 5), (8, 6), (8, 9), (9, 0), (10, 3), (12, 1), (13, 0)], [(7, 0), (11, 0)]),
        (["8.0", "9.0+PTX"], [(8, 7), (10, 0), (12, 0)], [(7, 5)]),
        (["8.6"], [(8, 6), (8, 9)], [(8, 0), (9, 0)]),
        (["10.0a+PTX"], [(10, 0)], [(10, 3), (12, 0)]),
    ],
)
def test_which_gpus_a_build_serves(report_with, architectures, served, unserved):
    report = report_with(architectures, *served, *unserved)
    devices = [torch.device("cuda", index) for index in range(len(report["gpus"]))]
    assert list(map(_native.serves, devices)) == [True] * len(served) + [False] * len(unserved)
    assert report["cuda"] == architectures
    assert report["cuda_reason"].count("Some GPU") == len(unserved)


def test_the_report_gives_the_reason(report_with):
    assert report_with(WHEEL, (7, 5))["cuda_reason"] is None
    report = report_with(["8.0", "9.0+PTX"], (7, 5))
    assert report["cuda"] is None
    assert report["cuda_reason"] == (
        "GPU 0 (Some GPU) has compute capability 7.5, but the kernels were built for 8.0, 9.0+PTX; "
        "build again with that GPU visible"
    )


def test_a_wheel_for_the_other_cuda_is_named(monkeypatch):
    monkeypatch.setattr(_native, "build", {"no_cuda_reason": None, "cuda_version": "13.0"})
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert "install the +cu12 wheel" in _native._load_cuda().failure


def assert_plain_kernels_serve(device, expected, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        workloads = Workloads(side=12, device=device)
        assert_close(workloads.run_all(), expected, rtol=1e-3, atol=1e-3, check_device=False)
    (warning,) = caught
    assert f"slow plain-torch kernels on {device}: {reason}" in str(warning.message)
    assert torch.Tag.cudagraph_unsafe in torch.ops.torchops.window_sum.default.tags


def check_a_real_gpu():
    assert not torch.cuda.is_initialized()
    _native.kernels["cuda"] = _native.Kernels(["99.0"])
    assert_plain_kernels_serve("cuda", Workloads(side=12).run_all(), "GPU 0")


def check_the_cpu_in_its_place():
    expected = Workloads(side=12).run_all()
    _native.unserved_gpus["cpu", 1] = "another one"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        operator._check_gpus()
        assert_close(Workloads(side=12).run_all(), expected, rtol=0, atol=0)
    _native.unserved_gpus["cpu", None] = "not built for"
    assert_plain_kernels_serve("cpu", expected, "not built for")


@pytest.mark.unemulated
def test_the_plain_kernels_take_over_on_that_device_alone(device):
    run_alone(check_a_real_gpu if device == "cuda" else check_the_cpu_in_its_place)
