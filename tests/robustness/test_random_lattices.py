"""The filter on random shapes, strides, dtypes and extreme values."""

import math

import pytest
import torch
from hypothesis import note

import torchops
from tests.lattice.oracles import plain_filter
from tests.robustness import drawing
from tests.robustness.drawing import assert_near, exact, for_random_cases, largest, strided

NOT_FINITE = [math.nan, math.inf, -math.inf]


def spoiled(rng, values, mask):
    """Masked points hold what must not be read."""
    if mask is None or len(mask) != len(values):
        return values
    return torch.where(mask.unsqueeze(1), values, rng.choice(NOT_FINITE))


@for_random_cases(60)
def test_the_filter(device, rng):
    dims = rng.choice([1, 2, 3, 4, 5, 6, 7, 8, rng.randint(9, 32)])
    batch, channels = (
        rng.choice([0, *[1, 2, 3] * 9]),
        rng.choice([0, *[drawing.length(rng, 70)] * 30]),
    )
    items, dtype = rng.choice([1, batch]), drawing.float_dtype(rng)
    most = 30_000 // (dims + 1) ** 2
    shape = drawing.spatial_shape(rng, most)
    mask = drawing.mask(rng, items, shape)
    pos = spoiled(
        rng, drawing.positions(rng, [items, dims, *shape], drawing.float_dtype(rng)), mask
    )
    arguments = {"pos": pos, "mask": mask}
    normalize, transpose = rng.random() < 0.5, False
    if rng.random() < 0.3:
        query_shape = drawing.spatial_shape(rng, most)
        query = drawing.positions(rng, [items, dims, *query_shape], drawing.float_dtype(rng))
        if pos.numel() and rng.random() < 0.7:  # in reach of the points
            picks = torch.randint(math.prod(shape), [math.prod(query_shape)])
            query = pos.nan_to_num(0, 0, 0).flatten(2)[..., picks].view(query.shape)
        query_mask = drawing.mask(rng, items, query_shape)
        arguments |= {"query": spoiled(rng, query, query_mask), "query_mask": query_mask}
        if not normalize and rng.random() < 0.4:
            transpose, shape, mask = True, query_shape, query_mask
    size = 1 if dtype == torch.float16 else rng.choice([1e-20, 1, 1, 1e20])
    values = spoiled(rng, drawing.normal([batch, channels, *shape], dtype, size), mask)
    data = strided(rng, values, device).requires_grad_()
    arguments = {
        name: strided(rng, tensor, device).requires_grad_(tensor.is_floating_point())
        for name, tensor in arguments.items()
        if tensor is not None
    }
    note(f"{list(arguments)} {normalize=} {transpose=} {size=}")

    output = torchops.Lattice(**arguments).filter(data, normalize, transpose=transpose)
    given = {name: exact(tensor) for name, tensor in {"data": data, **arguments}.items()}
    expected = plain_filter(normalize=normalize, transpose=transpose, **given)
    is_wide = dtype == torch.float64 and any(t.dtype == dtype for t in arguments.values())
    computed_in = torch.float64 if is_wide else torch.float32
    scale = largest(expected) + largest(data)
    positions = [tensor for tensor in arguments.values() if tensor.is_floating_point()]
    units = drawing.last_places(computed_in, *positions)
    assert_near(output, expected, scale, units, computed_in)

    upstream = drawing.upstream_for(rng, output)
    learned = {name: t for name, t in {"data": data, **arguments}.items() if t.requires_grad}
    gradients = torch.autograd.grad(output, list(learned.values()), upstream)
    slopes = torch.autograd.grad(
        expected, [given[name] for name in learned], exact(upstream), materialize_grads=True
    )
    for name, gradient, slope in zip(learned, gradients, slopes, strict=True):
        note(name)
        terms = largest(upstream) * (1 if name == "data" else scale * channels * dims)
        coarsest = computed_in if gradient.dtype == torch.float64 else torch.float32
        assert_near(gradient, slope, largest(slope) + terms, 4 * units, coarsest)


@for_random_cases(30)
def test_a_stray_position_anywhere_is_refused(device, rng):
    shape = [max(size, 1) for size in drawing.spatial_shape(rng, 3000)]
    dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16])
    pos = drawing.normal([rng.randint(1, 3), rng.randint(1, 32), *shape], dtype)
    stray = rng.choice([*NOT_FINITE, 1.1e11, torch.finfo(dtype).min])
    pos.view(-1)[rng.randrange(pos.numel())] = stray
    with pytest.raises(ValueError, match="too large" if math.isfinite(stray) else "must be finite"):
        torchops.Lattice(strided(rng, pos, device))
