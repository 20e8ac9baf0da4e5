"""Past each stated limit, the refusal comes before the work and the memory."""

import math
import re
import signal

import numpy as np
import pytest
import torch

import torchops
from tests.robustness.isolation import address_space_capped, needs_own_allocator, run_alone
from torchops.compat import mxnet, rloss
from torchops.compat.pydensecrf import densecrf

pytestmark = needs_own_allocator

ROOM = 64 << 20
CPU_SECONDS = 2  # for one refusal, where one pass over most of these inputs would take longer


def huge(*shape, dtype=torch.float16):
    """It takes no memory until it is copied or converted."""
    return torch.zeros((), dtype=dtype).expand(shape)


def too_many_points():
    side = 2**16
    planes, image = huge(1, 2, side, side), huge(1, 3, side, side, dtype=torch.uint8)
    mask, few = huge(1, side, side, dtype=torch.bool), torch.zeros(1, 2, 8)
    array = np.broadcast_to(np.uint8(0), (side, side, 3))
    crf = densecrf.DenseCRF2D(side, side, 2)
    return [
        lambda: torchops.permutohedral_filter(planes, planes, mask=mask),
        lambda: torchops.PermutohedralFunction.apply(planes, planes, True),
        lambda: torchops.Lattice(huge(1, 1, 2**30 - 2**15)),  # the first size to be refused
        lambda: torchops.Lattice(few, query=planes),
        lambda: torchops.Lattice(few, mask=huge(2**27, 8, dtype=torch.bool)),
        lambda: torchops.bilateral_filter(image, sigma_spatial=1, sigma_color=1, mask=mask),
        lambda: torchops.dense_crf(planes, image, mask=mask),
        lambda: torchops.DenseCRF(2)(planes, image),
        lambda: torchops.dense_crf_loss(planes, image),
        lambda: torchops.mean_field(planes, [(planes, 1.0)]),
        lambda: mxnet.permutohedral(planes, planes),
        lambda: crf.addPairwiseGaussian(3, 3),
        lambda: crf.addPairwiseBilateral(3, 3, array, 3),
        lambda: crf.addPairwiseEnergy(np.broadcast_to(np.float64(0), (2, side**2)), 3),
        lambda: rloss.DenseCRFLoss(1, 15, 100, 1)(image, planes, mask),
        lambda: rloss.bilateralfilter(array, array[..., 0], np.zeros(1), side, side, 15, 100),
    ]


def too_many_dimensions():
    wide, planes = huge(1, 33, 4096, 4096), huge(1, 2, 4096, 4096)
    array = np.broadcast_to(np.uint8(0), (4096, 4096, 31))
    return [
        lambda: torchops.permutohedral_filter(planes, wide),
        lambda: torchops.bilateral_filter(wide[:, :31], sigma_spatial=1, sigma_color=1),
        lambda: torchops.dense_crf(planes, wide[:, :31], sigma_color=1),
        lambda: torchops.mean_field(planes, [(wide, 1.0)]),
        lambda: densecrf.DenseCRF2D(4096, 4096, 2).addPairwiseBilateral(3, 3, array, 3),
    ]


def too_many_classes():
    logits, labels = huge(4, 2**31 - 2**20 + 1), torch.zeros(4, dtype=torch.long)
    return [
        lambda: torchops.softmax(logits, 1),
        lambda: torchops.log_softmax(logits, 1, torch.float32),
        lambda: torchops.cross_entropy(logits, labels),
        lambda: torchops.cross_entropy(logits, logits),
    ]


def too_many_channels():
    return [lambda: torchops.permutohedral_filter(huge(1, 2**31, 2), torch.zeros(1, 1, 2))]


def stray_positions(value):
    pos = torch.zeros(1, 5, 2**18)
    pos[0, -1, -1] = value
    return [lambda: torchops.Lattice(pos), lambda: torchops.Lattice(pos[..., :9], query=pos)]


def check_refusals():
    torchops.Lattice(torch.zeros(1, 1, 2**18))  # Threads get their stacks before the cap.
    limits = {
        r"too many points.*2\^31": too_many_points(),
        "(at most|1 to) 32 channels": too_many_dimensions(),
        "at most 2146435072 classes": too_many_classes(),
        r"channels must be below 2\^31": too_many_channels(),
        "1e11": stray_positions(1.01e11),
        "finite": stray_positions(math.nan),
    }
    faults = []
    for pattern, calls in limits.items():
        for index, call in enumerate(calls):
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # It ends the process.
            with address_space_capped(ROOM), pytest.raises(Exception) as caught:  # noqa: PT011
                call()
            if caught.type is not ValueError or not re.search(pattern, str(caught.value)):
                faults.append(f"call {index} for {pattern!r}: {caught.value!r}")
    signal.setitimer(signal.ITIMER_PROF, 0)
    assert not faults, "\n".join(faults)


def test_refusals_are_quick_and_need_no_memory():
    run_alone(check_refusals, MALLOC_ARENA_MAX="1")
