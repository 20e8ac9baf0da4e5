"""The NumPy drop-ins in workers that are forked after the parent has used torch's threads."""

import multiprocessing
import sys

import numpy as np
import pytest
import torch

from tests.processes import run_python

pytestmark = [
    pytest.mark.unemulated,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely"),
]

SIDE = 200  # Torch shares an operator on this many pixels among threads.
HANG_SECONDS = 200


def use_everything():
    """Imports as it runs, so that a worker can be the first to."""
    from torchops.compat import rloss
    from torchops.compat.pydensecrf import densecrf, utils

    random = np.random.default_rng(0)
    image = random.integers(60, size=(SIDE, SIDE, 3), dtype=np.uint8)
    energy = utils.unary_from_labels(random.integers(3, size=SIDE**2), 2, 0.7)
    crf = densecrf.DenseCRF2D(SIDE, SIDE, 2)
    crf.setUnaryEnergy(energy)
    crf.setUnary(densecrf.LogisticUnary(np.eye(2), energy))
    crf.addPairwiseGaussian(3, 3)
    crf.addPairwiseBilateral(80, 13, image, 4)
    crf.addPairwiseEnergy(utils.create_pairwise_bilateral(40, 20, image, 2), 1)
    stepped, *spares = crf.startInference()
    crf.stepInference(stepped, *spares)
    filtered = np.empty_like(energy)
    rloss.bilateralfilter(image.transpose(2, 0, 1), energy, filtered, SIDE, SIDE, 15, 100)
    return crf.inference(2), stepped, crf.klDivergence(stepped), filtered, torch.get_num_threads()


def check_pool(parent_imports):
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    if parent_imports:
        use_everything()
    assert ("torchops" in sys.modules) == parent_imports
    with multiprocessing.get_context("fork").Pool(1) as pool:
        results = pool.apply_async(use_everything).get(HANG_SECONDS)
    for actual, expected in zip(results, use_everything(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("parent_imports", [True, False])
def test_a_forked_pool_gives_the_parents_results_and_keeps_its_thread_count(parent_imports):
    run_python("-c", f"from {__name__} import check_pool; check_pool({parent_imports})")
