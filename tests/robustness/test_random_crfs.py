"""The CRF on random shapes, strides, dtypes and extreme values, against explicit matrices."""

import math

import torch
from hypothesis import note

import torchops
from tests.crf.oracles import image_positions, lattice_matrix, matrix_loss, matrix_mean_field
from tests.direct.oracles import window_matrix
from tests.robustness import drawing
from tests.robustness.drawing import assert_near, exact, for_random_cases, largest, strided


def draw_compatibility(rng, classes):
    shape = rng.choice([(), (classes,), (classes, classes)])
    return drawing.normal(shape, torch.float32, 2).double()


@for_random_cases(25)
def test_mean_field(device, rng):
    batch, classes, dtype = rng.randint(1, 3), drawing.length(rng, 70) + 1, drawing.float_dtype(rng)
    shape = [max(size, 1) for size in drawing.spatial_shape(rng, rng.choice([200] * 9 + [1100]))]
    spread = rng.choice([0, 1, 1, 30, 1e4, 1e30])
    values = drawing.normal([batch, classes, *shape], dtype, spread, rng.choice([0, 0, 1e4]))
    values[:, 1:] = drawing.sprinkle(rng, values[:, 1:], [-math.inf], rng.choice([0, 0.3]))
    terms = []
    for _ in range(rng.randint(1, 3)):
        pos_shape = [
            rng.choice([1, batch]),
            rng.randint(1, 2 if math.prod(shape) > 200 else 7),
            *shape,
        ]
        pos = drawing.positions(rng, pos_shape, drawing.float_dtype(rng))
        terms.append((pos, draw_compatibility(rng, classes)))
    iterations = rng.randint(0, 3)
    note(f"{spread=} {iterations=}")

    matrices = [(lattice_matrix(pos), compatibility) for pos, compatibility in terms]
    shifted = values.double() - values.double().amax(1, keepdim=True)
    expected = matrix_mean_field(shifted, matrices, iterations)
    terms = [(strided(rng, pos, device), strided(rng, weight, device)) for pos, weight in terms]
    units = 4 * drawing.last_places(
        torch.promote_types(dtype, torch.float32), *(pos for pos, _ in terms)
    )
    for is_composed in (False, True):
        logits = strided(rng, values, device).requires_grad_(is_composed)
        output = torchops.mean_field(logits, terms, iterations=iterations)
        assert_near(output, expected, 1 + expected.abs(), units)


@for_random_cases(20)
def test_a_masked_image_its_loss_and_their_gradients(device, rng):
    classes, dtype = drawing.length(rng, 40) + 1, drawing.float_dtype(rng)
    shape = [max(size, 1) for size in drawing.spatial_shape(rng, 150)]
    image = torch.randint(40, [1, rng.randint(1, 4), *shape])
    image = image.to(rng.choice([torch.uint8, torch.int16, torch.int64, torch.float16]))
    mask = torch.rand(1, *shape) < rng.choice([0.5, 1])
    mask.view(-1)[0] = True
    values = torch.where(mask, drawing.normal([1, classes, *shape], dtype, 3), math.nan)
    logits = strided(rng, values, device).requires_grad_()
    weight = draw_compatibility(rng, classes)
    # Powers of two make the same positions in any precision.
    sigmas = {"sigma_spatial": rng.choice([0.25, 4, 2.0**40]), "sigma_color": rng.choice([1, 16])}
    method = rng.choice(["direct", "lattice"])
    options = {"mask": strided(rng, mask, device), "method": method, **sigmas}

    def present(tensor):
        return tensor[:, :, mask[0].to(tensor.device)]

    def matrix(guide, *widths):
        if method == "lattice":
            return lattice_matrix(present(image_positions(guide, *widths)))
        return window_matrix(guide, *widths)[:, mask.flatten()][..., mask.flatten()]

    appearance, smoothness = matrix(image, *sigmas.values()), matrix(image[:, :0], 1, 1)
    given = exact(logits)
    expected = matrix_mean_field(present(given), [(appearance, weight), (smoothness, 3.0)], 2)
    image = strided(rng, image, device)
    for input in (logits.detach(), logits):
        output = present(torchops.dense_crf(input, image, iterations=2, weight=weight, **options))
        assert_near(output, expected, 1 + expected.abs(), 1024)
    loss = torchops.dense_crf_loss(logits, image, **options)
    expected_loss = matrix_loss(present(given), appearance)
    assert_near(loss, expected_loss, 1, 256)

    for result, oracle in ((output, expected), (loss, expected_loss)):
        upstream = drawing.upstream_for(rng, result)
        (gradient,) = torch.autograd.grad(result, logits, upstream)
        (slope,) = torch.autograd.grad(oracle, given, exact(upstream))
        assert_near(gradient, slope, largest(slope) + largest(upstream) / int(mask.sum()), 2048)
