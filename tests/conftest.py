import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

import torchops
from tests.draws import draw_on_the_cpu
from tests.ranks import Ranks
from tools import emulated_gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
NOT_ON_THE_EMULATOR = {"slow", "compiles", "unemulated"}
KERNEL_TESTS = ("tests/lattice", "tests/direct", "tests/bilateral", "tests/logits", "tests/crf")

# cuDNN would otherwise round float32 factors to 10 bits, and miss the oracles' tolerances.
torch.backends.cudnn.allow_tf32 = False
CUDA_DRAWS = draw_on_the_cpu("CUDA") if "cuda" in DEVICES else None


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], help="run only this device's tests")


def pytest_sessionstart(session):
    report = torchops.info()
    for device in DEVICES:
        if report[device] is None:
            pytest.exit(f"no native {device} kernels: {report[f'{device}_reason']}", returncode=1)


def pytest_generate_tests(metafunc):
    """Tests that take `device` run on each one, with the kernels in use named in their ids."""
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("device")
        devices = [chosen] if chosen else DEVICES
        names = {"cpu": f"cpu_{torchops.info()['cpu']}", "cuda": "cuda"}
        metafunc.parametrize("device", devices, ids=[names[device] for device in devices])


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        items[:] = [item for item in items if "device" in item.fixturenames]
        # A run that is cut short should have said the most about the kernels.
        items.sort(key=lambda item: not item.nodeid.startswith(KERNEL_TESTS))
    if emulated_gpu.IS_LOADED:
        items[:] = [
            item
            for item in items
            if NOT_ON_THE_EMULATOR.isdisjoint(mark.name for mark in item.iter_markers())
        ]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Blames a kernel's crash on the test that launched it, and on no later one."""
    try:
        return (yield)
    finally:
        leave_if_the_gpu_is_spoilt(item)


def leave_if_the_gpu_is_spoilt(item):
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        elif emulated_gpu.IS_LOADED:
            emulated_gpu.synchronize()
    except RuntimeError as error:
        message = f"{item.nodeid} spoilt the CUDA context: {error}"
        if not hasattr(item.config, "workerinput"):
            pytest.exit(message, returncode=1)
        with item.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print(message, file=sys.stderr, flush=True)
        os._exit(1)  # pytest-xdist fails this test, and starts another worker.


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def ranks_of_size(tmp_path_factory):
    """Starts each group of processes once."""
    groups = {}

    def group(size):
        if size not in groups:
            groups[size] = Ranks(size, tmp_path_factory.mktemp("ranks"))
        return groups[size]

    yield group
    for ranks in groups.values():
        ranks.close()
