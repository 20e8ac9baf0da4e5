"""Ctrl-C and other signals reach Python while a kernel runs. Each check has its own Python."""

import contextlib
import faulthandler
import signal
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.lattice.oracles import plain_filter
from tests.robustness.isolation import run_alone
from torchops.compat.pydensecrf import densecrf

pytestmark = [
    pytest.mark.unemulated,
    pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers"),
]

FOREVER = 2**62
HANG_SECONDS = 300


@contextlib.contextmanager
def signals_in_a_kernel(act):
    """Calls act() from a signal's handler, once that has run five times during one operator.

    Python by itself would run it at most as the call begins and as it ends.
    """
    last, count = None, 0

    def handler(number, frame):
        nonlocal last, count
        place = frame, frame.f_lasti
        last, count = place, count + 1 if place == last else 1
        if count == 5:
            act()

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def press_ctrl_c():
    signal.default_int_handler(signal.SIGINT, None)


def endless_crf(side=48):
    logits = torch.randn(1, 3, side, side)
    return torchops.dense_crf(logits, logits.byte(), iterations=FOREVER)


def endless_drop_in():
    crf = densecrf.DenseCRF2D(48, 48, 2)
    crf.addPairwiseBilateral(3, 3, np.zeros((48, 48, 3), np.uint8), 3)
    crf.inference(FOREVER)


def long_build():
    pos = torch.randn(1, 32, 200_000)
    torchops.permutohedral_filter(pos[:, :1], pos)


def wide_window():
    image = torch.rand(1, 1, 2000, 2000)
    torchops.bilateral_filter(image, sigma_spatial=500, sigma_color=1, method="direct")


def dense_cloud():
    torchops.gauss_transform(*torch.rand(2, 1, 1, 10**6))


def check_ctrl_c():
    torch.set_num_threads(2)
    data, pos = torch.randn(2, 1, 3, 5000)
    crfs = endless_crf, lambda: endless_crf(side=0), endless_drop_in
    for call in (*crfs, long_build, wide_window, dense_cloud):
        with signals_in_a_kernel(press_ctrl_c), pytest.raises(KeyboardInterrupt) as caught:
            call()
        assert caught.value.__context__ is None
    actual = torchops.permutohedral_filter(data, pos, True)
    assert_close(actual, plain_filter(data, pos, True).float())


def test_ctrl_c_stops_a_kernel_and_the_next_call_works():
    run_alone(check_ctrl_c)


def check_other_handlers():
    torch.set_num_threads(2)
    data, pos = torch.randn(2, 1, 3, 5000)
    results = []

    def filter_then_exit():
        results.append(torchops.permutohedral_filter(data, pos, True))
        sys.exit(7)

    # The four runs before the fifth raise nothing, and the kernel goes on after each.
    with signals_in_a_kernel(filter_then_exit), pytest.raises(SystemExit, match="7"):
        endless_crf()
    assert_close(results, [plain_filter(data, pos, True).float()])


def test_a_handler_may_return_or_filter_or_raise_its_own_exception():
    run_alone(check_other_handlers)


def check_compiled():
    compiled = torch.compile(endless_crf, fullgraph=True, backend="aot_eager")
    with signals_in_a_kernel(press_ctrl_c), pytest.raises(KeyboardInterrupt):
        compiled()


@pytest.mark.slow
@pytest.mark.compiles
def test_ctrl_c_stops_compiled_code():
    run_alone(check_compiled)


@pytest.mark.parametrize("count", [2**63, 2**70])
def test_iterations_that_no_kernel_can_count(count):
    logits = torch.zeros(1, 2, 4)
    for call in (
        lambda: torchops.dense_crf(logits, logits.byte(), iterations=count),
        lambda: torchops.mean_field(logits, [(logits, 1)], iterations=count),
        lambda: torchops.DenseCRF(2, iterations=count),
        lambda: densecrf.DenseCRF(4, 2).inference(count),
    ):
        with pytest.raises(ValueError, match=r"(iterations|niter) must be below 2\^63"):
            call()
