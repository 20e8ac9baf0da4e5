"""The direct sums on random shapes, strides, dtypes and extreme values, against dense matrices."""

import math

import torch
from hypothesis import note

import torchops
from tests.direct.oracles import true_transform, window_filter
from tests.robustness import drawing
from tests.robustness.drawing import assert_near, exact, for_random_cases, largest, strided


def compare(rng, function, oracle, tensors, device, slope_scale):
    """The first tensor is the data. Gradients are judged beside `slope_scale` times its size."""
    given = [strided(rng, tensor, device).requires_grad_() for tensor in tensors]
    copies = [exact(tensor) for tensor in given]
    output, expected = function(*given), oracle(*copies)
    size = max(largest(tensors[0]), largest(expected))
    assert_near(output, expected, size, 256)
    upstream = drawing.upstream_for(rng, output)
    gradients = torch.autograd.grad(output, given, upstream, materialize_grads=True)
    slopes = torch.autograd.grad(expected, copies, exact(upstream), materialize_grads=True)
    for gradient, slope in zip(gradients, slopes, strict=True):
        scale = largest(slope) + (1 + size * slope_scale) * largest(upstream)
        assert_near(
            gradient, slope, scale, 1024, output.dtype if output.itemsize > 2 else torch.float32
        )


@for_random_cases(30)
def test_the_window(device, rng):
    batch, dtype = rng.randint(1, 3), drawing.float_dtype(rng)
    shape = [max(size, 1) for size in drawing.spatial_shape(rng, rng.choice([150] * 9 + [700]))]
    guide_shape = [rng.choice([1, batch]), rng.choice([0, 1, 2, 3, 5, 9]), *shape]
    data = drawing.normal([batch, drawing.length(rng, 30), *shape], dtype)
    guide = drawing.normal(guide_shape, dtype, rng.choice([0, 0.5, 2, 1e3]))
    widths = [0.125, 0.5, 1, 2, 8, 2.0**40]  # Powers of two scale alike in any precision.
    spatial, color = (
        torch.tensor(
            [[rng.choice(widths) for _ in range(count)] for _ in range(rng.choice([1, batch]))]
        )
        for count in (len(shape), rng.choice([1, max(guide_shape[1], 1)]))
    )
    mask = drawing.mask(rng, rng.choice([1, batch]), shape)
    note(f"{spatial=} {color=}")

    def ours(data, guide, spatial):
        own_mask = None if mask is None else strided(rng, mask, device)
        sigmas = {"sigma_spatial": spatial, "sigma_color": color.to(device)}
        return torchops.bilateral_filter(data, guide, **sigmas, mask=own_mask, method="direct")

    def oracle(data, guide, spatial):
        return window_filter(data, guide, sigma_spatial=spatial, sigma_color=color, mask=mask)

    spatial = spatial.to(torch.promote_types(dtype, torch.float32))
    compare(rng, ours, oracle, [data, guide, spatial], device, 8 * math.sqrt(data.numel()))


@for_random_cases(30)
def test_the_transform(device, rng):
    batch, dims, dtype = rng.randint(1, 3), drawing.length(rng, 20), drawing.float_dtype(rng)
    shapes = [[max(size, 1) for size in drawing.spatial_shape(rng, most)] for most in (300, 70)]
    spread, centre = rng.choice([0, 1e-30, 0.3, 1, 3]), rng.choice([0, 0, 1e3])
    tensors = [drawing.normal([batch, drawing.length(rng, 40), *shapes[0]], dtype)]
    tensors += [
        drawing.normal([rng.choice([1, batch]), dims, *shape], dtype, spread, centre)
        for shape in shapes[: rng.randint(1, 2)]
    ]
    mask, normalize = drawing.mask(rng, rng.choice([1, batch]), shapes[0]), rng.random() < 0.5
    if mask is not None:
        mask.flatten(1)[:, 0] = True
    note(f"{spread=} {centre=} {normalize=}")

    def ours(data, pos, query=None):
        own_mask = None if mask is None else strided(rng, mask, device)
        return torchops.gauss_transform(data, pos, normalize, mask=own_mask, query=query)

    def oracle(data, pos, query=None):
        return true_transform(data, pos, normalize, mask=mask, query=query)

    compare(rng, ours, oracle, tensors, device, tensors[0].shape[1] * (1 + spread))
