"""The same scripts on pydensecrf and on the drop-in. `make test-all` installs pydensecrf."""

import platform

import numpy as np
import pytest
from skimage import data as photos

from torchops.compat.pydensecrf import densecrf, utils

pytestmark = pytest.mark.slow

IMAGE = np.ascontiguousarray(photos.astronaut()[100:220:2, 150:330:2])
HEIGHT, WIDTH, LABELS = 60, 90, 4
RANDOM = np.random.default_rng(0)
ENERGY = RANDOM.normal(size=(LABELS, HEIGHT * WIDTH)).astype(np.float32)
COMPATS = {
    "number": 3,
    "vector": np.array([-3, -1, 0.5, -2], np.float32),
    "matrix": RANDOM.normal(size=(LABELS, LABELS)).astype(np.float32),
}
NORMALIZATIONS = ["NO_NORMALIZATION", "NORMALIZE_BEFORE", "NORMALIZE_AFTER", "NORMALIZE_SYMMETRIC"]


@pytest.fixture
def modules():
    return densecrf, pytest.importorskip("pydensecrf.densecrf")


def image_crf(module, compat=3, normalization="NORMALIZE_SYMMETRIC"):
    crf = module.DenseCRF2D(WIDTH, HEIGHT, LABELS)
    crf.setUnaryEnergy(ENERGY)
    compat = compat / 40 if normalization == "NO_NORMALIZATION" else compat
    options = {"kernel": module.FULL_KERNEL, "normalization": getattr(module, normalization)}
    crf.addPairwiseGaussian(sxy=(2, 3), compat=compat, **options)
    crf.addPairwiseBilateral(sxy=(20, 9), srgb=(13, 9, 20), rgbim=IMAGE, compat=compat, **options)
    return crf


def assert_same(ours, theirs):
    assert np.abs(ours - np.array(theirs)).mean() < 1e-5


@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize("compat", COMPATS.values(), ids=COMPATS)
def test_inference(modules, normalization, compat):
    assert_same(*(image_crf(module, compat, normalization).inference(4) for module in modules))


@pytest.mark.parametrize("compat", COMPATS.values(), ids=COMPATS)
def test_step_by_step_with_the_divergence(modules, compat):
    crfs = [image_crf(module, compat) for module in modules]
    states = [crf.startInference() for crf in crfs]
    for _ in range(3):
        assert_same(states[0][0], states[1][0])
        ours, theirs = (crf.klDivergence(state[0]) for crf, state in zip(crfs, states, strict=True))
        assert ours == pytest.approx(theirs, rel=1e-4)
        for crf, state in zip(crfs, states, strict=True):
            crf.stepInference(*state)


def test_generic_features_and_logistic_energies(modules):
    features = utils.create_pairwise_bilateral((9, 9), 20, IMAGE[..., 0])
    weights = np.linspace(-1, 1, LABELS * 3, dtype=np.float32).reshape(LABELS, 3) ** 3

    def run(module):
        crf = module.DenseCRF(HEIGHT * WIDTH, LABELS)
        crf.setUnary(module.LogisticUnary(weights, features / 9))
        crf.addPairwiseEnergy(features, 2)
        return crf.inference(3)

    assert_same(*map(run, modules))


@pytest.mark.filterwarnings("ignore:.*as in pydensecrf")
@pytest.mark.parametrize(
    ("sizes", "niter", "sxy"),
    [((4.0, 3.0, 2), 2.0, 3), ((4.7, np.float32(3.2), 2.5), np.array(2.9), (2, 3, 9))],
)
def test_floats_for_integers_and_a_sigma_too_many(modules, sizes, niter, sxy):
    def run(module):
        crf = module.DenseCRF2D(*sizes)
        crf.setUnaryEnergy(ENERGY[:2, :12].copy())
        crf.addPairwiseGaussian(sxy, 3, 1.0, 3.0)
        return crf.inference(niter)

    assert_same(*map(run, modules))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only its SSE code pads the points")
@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize("width", [5, 6, 7, 8])
def test_sizes_that_are_no_multiple_of_four(modules, width, normalization):
    random = np.random.default_rng(width)
    image = random.integers(30, size=(3, width, 3), dtype=np.uint8)
    features = random.normal(size=(4, 3 * width)).astype(np.float32)

    def run(module):
        crf = module.DenseCRF2D(width, 3, LABELS)
        crf.setUnaryEnergy(ENERGY[:, : 3 * width].copy())
        options = {"normalization": getattr(module, normalization)}
        crf.addPairwiseGaussian(2.3, 0.5, **options)
        crf.addPairwiseBilateral(4.3, 13, image, 2, **options)
        crf.addPairwiseEnergy(features, COMPATS["matrix"], **options)
        state = crf.startInference()
        crf.stepInference(*state)
        return np.array(crf.inference(3)), np.array(state[0]), crf.klDivergence(state[0])

    for ours, theirs in zip(*map(run, modules), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


MARKS = RANDOM.integers(0, LABELS + 1, (7, 9))
SOFTMAX = RANDOM.dirichlet([0.1] * LABELS, (7, 9)).transpose(2, 0, 1).astype(np.float32)


@pytest.mark.filterwarnings("ignore:.*as in pydensecrf")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("unary_from_labels", (MARKS, LABELS, 0.7)),
        ("unary_from_labels", (MARKS.astype(np.uint8), LABELS + 1, 0.9, False)),
        ("compute_unary", (MARKS, LABELS)),
        ("unary_from_softmax", (SOFTMAX,)),
        ("unary_from_softmax", (SOFTMAX.astype(float), 0.6, None)),
        ("softmax_to_unary", (SOFTMAX, 0.8)),
        ("create_pairwise_gaussian", ((2, 3, 0.7), (4, 5, 6))),
        ("create_pairwise_bilateral", ((2, 3), (4, 5, 6), IMAGE, 2)),
        ("create_pairwise_bilateral", ((2, 3), 0.1, SOFTMAX, 0)),
        ("create_pairwise_bilateral", ((2, 3, 4), (7,), IMAGE)),
        ("create_pairwise_bilateral", ((10, 10), (13,), IMAGE, 2)),
        ("create_pairwise_bilateral", ((10, 10), [13, 5], IMAGE, 2)),
        ("create_pairwise_bilateral", ((10, 10), np.array([0.1]), SOFTMAX, 0)),
        ("create_pairwise_bilateral", ((10,), (), IMAGE, 2)),
        ("create_pairwise_bilateral", ((10, 5), 13, IMAGE)),
    ],
)
def test_utils(name, arguments):
    expected = getattr(pytest.importorskip("pydensecrf.utils"), name)(*arguments)
    np.testing.assert_allclose(getattr(utils, name)(*arguments), expected, 1e-6, 1e-6, strict=True)
