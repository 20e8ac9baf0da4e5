import numpy as np
import pytest
import torch
from PIL import Image

from tests.external_data import external_folder
from torchops.compat.pydensecrf import densecrf, utils


@pytest.mark.parametrize("number", [1, 2])
def test_the_published_pictures(number):
    folder = external_folder("crf")
    image, marks, published = (
        np.asarray(Image.open(folder / f"{name}{number}.png").convert("RGB"))
        for name in ("im", "anno", "out")
    )
    codes = np.array([1, 256, 65536])
    colors, labels = np.unique(marks @ codes, return_inverse=True)
    has_unknown = colors[0] == 0
    colors = colors[1:] if has_unknown else colors
    crf = densecrf.DenseCRF(labels.size, len(colors))
    crf.setUnaryEnergy(utils.unary_from_labels(labels, len(colors), 0.7, zero_unsure=has_unknown))
    crf.addPairwiseEnergy(utils.create_pairwise_gaussian((3, 3), image.shape[:2]), compat=3)
    crf.addPairwiseEnergy(utils.create_pairwise_bilateral((80, 80), 13, image, chdim=2), compat=10)
    assert np.mean(colors[crf.inference(5).argmax(0)] == (published @ codes).ravel()) >= 0.999


def refine(energy, image):
    crf = densecrf.DenseCRF2D(5, 4, 3)
    crf.setUnaryEnergy(energy)
    crf.addPairwiseBilateral(3, 20, image, 4)
    return crf.inference(2)


def test_it_accepts_arrays_that_pydensecrf_refuses():
    energy, grey = torch.randn(3, 20).numpy(), torch.randint(60, (4, 5)).byte().numpy()
    frozen = np.asfortranarray(energy, dtype=np.float64)
    frozen.flags.writeable = False
    reversed_twice = grey[::-1].astype(float)[::-1]
    np.testing.assert_array_equal(refine(frozen, reversed_twice), refine(energy, grey[..., None]))


def test_arrays_may_change_once_given():
    energy, compat = np.zeros((2, 3), np.float32), np.zeros(2, np.float32)
    crf = densecrf.DenseCRF(3, 2)
    crf.setUnaryEnergy(energy)
    crf.addPairwiseEnergy(np.zeros((1, 3)), compat)
    energy[0] = compat[0] = 9
    np.testing.assert_array_equal(crf.inference(2), np.full((2, 3), 0.5))


IMAGE = np.ones((4, 5, 3), np.uint8)
MISTAKES = [
    (lambda crf: crf.addPairwiseGaussian(3, np.eye(3) * 3e38), ValueError, "compat must be finite"),
    (lambda crf: crf.addPairwiseGaussian(3, [1, np.nan, 1]), ValueError, "compat must be finite"),
    (lambda crf: crf.addPairwiseGaussian(0, 3), ValueError, "sxy must be positive"),
    (lambda crf: crf.addPairwiseBilateral(3, 1e-12, IMAGE, 3), ValueError, "srgb.*too large"),
    (lambda crf: crf.addPairwiseBilateral(3, 3, IMAGE * np.nan, 3), ValueError, "rgbim.*finite"),
    (
        lambda crf: crf.addPairwiseBilateral(3, 3, IMAGE.swapaxes(0, 1), 3),
        ValueError,
        "width first",
    ),
    (lambda crf: crf.addPairwiseGaussian(3, np.ones(2)), ValueError, r"compat.*\(3,\).*got \(2,\)"),
    (lambda crf: crf.addPairwiseGaussian(3, 3, normalization=7), ValueError, "NormalizationType"),
    (
        lambda crf: crf.addPairwiseEnergy(np.ones((2, 19)), 3),
        ValueError,
        "features must have shape",
    ),
    (
        lambda crf: crf.addPairwiseEnergy(np.full((2, 20), np.inf), 3),
        ValueError,
        "features must be",
    ),
    (lambda crf: crf.setUnaryEnergy(np.ones((20, 3))), ValueError, r"\(nlabels, nvar\)"),
    (lambda crf: crf.setUnaryEnergy(np.full((3, 20), np.nan)), ValueError, "must not hold NaN"),
    (lambda crf: crf.stepInference([[0.0]], None, None), TypeError, "Q must be a writeable"),
    (lambda crf: utils.unary_from_labels(np.array([255]), 3, 0.7), IndexError, "holds 255"),
    (lambda crf: utils.create_pairwise_bilateral(3, [5] * 4, IMAGE, 2), ValueError, "schan.*got 4"),
    (lambda crf: crf.inference(np.inf), ValueError, "niter must be finite"),
    (lambda crf: densecrf.DenseCRF2D(2**40, 2**40, 2), ValueError, r"nvar must be below 2\^60"),
    (lambda crf: utils.create_pairwise_bilateral(3, 5, IMAGE, 3), ValueError, "chdim must be -1"),
    (lambda crf: utils.create_pairwise_bilateral(3, 5, IMAGE, None), TypeError, "chdim must be"),
    (lambda crf: utils.create_pairwise_gaussian(3, 20), ValueError, "shape must be a sequence"),
    (lambda crf: utils.unary_from_softmax(0.5), ValueError, r"sm must have shape \(L, \*S\)"),
    (lambda crf: utils.unary_from_softmax(IMAGE * 1j), TypeError, "sm must be an array of real"),
    (lambda crf: utils.unary_from_softmax(IMAGE, clip=1), ValueError, "clip must be below 1"),
    (lambda crf: utils.unary_from_softmax(IMAGE, clip=np.nan), ValueError, "clip must be below 1"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(densecrf.DenseCRF2D(5, 4, 3))


@pytest.mark.parametrize("true", [True, np.True_])
@pytest.mark.parametrize(
    "call",
    [
        lambda crf, true: densecrf.DenseCRF2D(true, 4, 3),
        lambda crf, true: crf.inference(true),
        lambda crf, true: crf.addPairwiseGaussian(true, 3),
        lambda crf, true: crf.addPairwiseGaussian((2, true), 3),
        lambda crf, true: crf.addPairwiseGaussian(3, true),
        lambda crf, true: crf.addPairwiseGaussian(3, [2.0, 1.0, true]),
        lambda crf, true: crf.addPairwiseGaussian(3, np.full((3, 3), true)),
        lambda crf, true: crf.addPairwiseGaussian(3, 3, kernel=true),
        lambda crf, true: crf.addPairwiseGaussian(3, 3, normalization=true),
        lambda crf, true: crf.addPairwiseBilateral(3, true, IMAGE, 3),
        lambda crf, true: utils.unary_from_labels([1], 2, true),
        lambda crf, true: utils.unary_from_softmax(IMAGE, true),
        lambda crf, true: utils.unary_from_softmax(IMAGE, clip=not true),
        lambda crf, true: utils.create_pairwise_gaussian(3, (2, true)),
        lambda crf, true: utils.create_pairwise_bilateral(3, (2, 2, true), IMAGE, 2),
    ],
)
def test_a_bool_is_no_number(call, true):
    with pytest.raises(TypeError, match="got bool"):
        call(densecrf.DenseCRF2D(5, 4, 3), true)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda crf: densecrf.DenseCRF2D(5, 4, 1), "Q is 1 everywhere.*sigmoid.*two rows"),
        (lambda crf: densecrf.DenseCRF(20, 1), "two rows"),
        (lambda crf: crf.inference(2.5), "niter=2.5 is read as 2"),
        (lambda crf: crf.addPairwiseGaussian((3, 3, 3), 3), "only the first 2 are used"),
        (lambda crf: utils.create_pairwise_bilateral(3, (5,), IMAGE, 2), "schan has 1.*mistake"),
        (lambda crf: utils.create_pairwise_bilateral((3, 3), 5, IMAGE), "mistake.*chdim=2"),
    ],
)
def test_likely_mistakes_warn_once_at_the_callers_line(call, message):
    with pytest.warns(UserWarning, match=message) as caught:
        call(densecrf.DenseCRF2D(5, 4, 3))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_whole_floats_and_plain_numbers_do_not_warn():
    assert densecrf.DenseCRF2D(4.0, np.float32(3), 2).inference(2.0).shape == (2, 12)
    assert utils.create_pairwise_bilateral(3, np.float32(2), IMAGE, 2)[2:].max() == 0.5


def test_a_short_schan_leaves_the_other_channels_unscaled():
    with pytest.warns(UserWarning, match="schan"):
        features = utils.create_pairwise_bilateral((1, 1), (4,), IMAGE, chdim=2)
    assert features[2:, 0].tolist() == [0.25, 1, 1]


@pytest.mark.parametrize(
    ("columns", "spare"), [(slice(3), 0), (slice(3), np.nan), (slice(1, 4), 0)]
)
def test_a_q_that_is_part_of_a_larger_array(columns, spare):
    crf = densecrf.DenseCRF(3, 2)
    crf.addPairwiseEnergy([[0, 0.5, 1]], 3)
    whole = np.array([[[0.9, 0.2, 0.6, spare], [0.1, 0.8, 0.4, spare]]], np.float32)
    part, alone = whole[0, :, columns], whole[0, :, columns].copy()
    for q in (part, alone):
        crf.stepInference(q)
    np.testing.assert_array_equal(part, alone)


def test_a_label_count_taken_from_a_uint8_mask():
    labels = np.array([0, 1, 255], np.uint8)
    actual = utils.unary_from_labels(labels, labels.max(), 0.7)
    np.testing.assert_array_equal(actual, utils.unary_from_labels(labels, 255, 0.7))


def test_a_reversed_axis_of_length_one():
    row = np.array([[0, 4, 8]], np.float32)[::-1]
    features = utils.create_pairwise_bilateral(1, 2, row)
    assert features.tolist() == [[0, 0, 0], [0, 1, 2], [0, 2, 4]]


def test_autocast_changes_nothing():
    weights, features = np.array([[1.001], [0]]), np.array([[1.0, 3.0]])
    crf = densecrf.DenseCRF(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        crf.setUnaryEnergy(weights, features)
        probabilities = crf.inference(1)
    np.testing.assert_allclose(probabilities[0], 1 / (1 + np.exp([1.001, 3.003])), rtol=1e-6)


@pytest.mark.parametrize("method", ["stepInference", "klDivergence"])
def test_a_q_with_nan_is_refused(method):
    q = np.array([[0.5, np.nan], [0.5, 0.5]])
    with pytest.raises(ValueError, match="Q must hold probabilities"):
        getattr(densecrf.DenseCRF(2, 2), method)(q)
    assert q[0, 0] == 0.5
