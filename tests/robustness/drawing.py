"""Random shapes, strides and values for the property tests."""

import math
import os

import torch
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from tests.logits.layouts import DTYPES

# tools/sanitize.py raises this.
EFFORT = int(os.environ.get("TORCHOPS_TEST_EFFORT", "1"))


def for_random_cases(count):
    """The test draws from `rng` and from torch; a failure prints its seed and strides."""
    # A smaller seed is no simpler case, so there is nothing to shrink.
    options = settings(max_examples=count * EFFORT, phases=[Phase.generate])
    return lambda test: options(given(rng=st.randoms(use_true_random=True).map(_seed_torch))(test))


def _seed_torch(rng):
    torch.manual_seed(rng.getrandbits(32))
    return rng


def length(rng, most):
    """Kernels change their ways at powers of two, so half of the lengths lie next to one."""
    if rng.random() < 0.5:
        return min(max(2 ** rng.randint(0, int(math.log2(most))) + rng.randint(-1, 1), 1), most)
    return int((most + 1) ** rng.random())


def spatial_shape(rng, most, least_axes=1):
    """Up to three axes, with at most `most` points, and now and then none."""
    shape = []
    for _ in range(rng.randint(least_axes, 3)):
        shape.append(length(rng, most // math.prod(shape)))
    if shape and rng.random() < 0.03:
        shape[0] = 0
    rng.shuffle(shape)
    return shape


def float_dtype(rng):
    return rng.choice(DTYPES)


def normal(shape, dtype, spread=1.0, centre=0.0):
    """Finite, whatever the spread."""
    largest = torch.finfo(dtype).max
    values = torch.randn(shape, dtype=torch.float64) * spread + centre
    return values.clamp(-largest, largest).to(dtype)


def sprinkle(rng, tensor, values, share=0.1):
    """A copy in which about `share` of the elements are among `values`."""
    result = tensor.clone()
    for value in values:
        result[torch.rand(tensor.shape) < share / len(values)] = value
    return result


def positions(rng, shape, dtype):
    """From all in one place to all isolated, out to the limit, and on a grid with many ties."""
    spread, centre = rng.choice([0, 1e-30, 0.3, 1, 1, 3, 1e3, 1e11]), rng.choice([0, 0, 1e4, -9e10])
    values = normal(shape, torch.float64, spread, centre).clamp(-9.9e10, 9.9e10)
    note(f"{spread=} {centre=}")
    bound = torch.finfo(dtype).max
    return (values.round() if rng.random() < 0.2 else values).clamp(-bound, bound).to(dtype)


def last_places(dtype, *positions):
    """Points are located in float64, so far ones get coarser weights. In units of `dtype`."""
    reach = max(largest(pos) * pos.shape[1] for pos in positions)
    return 256 + 16 * reach * torch.finfo(torch.float64).eps / torch.finfo(dtype).eps


def mask(rng, batch, shape):
    return torch.rand(batch, *shape) < rng.choice([0, 0.5, 0.9]) if rng.random() < 0.4 else None


def strided(rng, tensor, device):
    """Equal values with the axes in any order, and sometimes gaps or an odd start.

    The memory ends with the last element, so that a sanitizer sees any access beyond it, and its
    gaps hold NaN or a wild index.
    """
    order = list(range(tensor.dim()))
    if rng.random() < 0.6:
        rng.shuffle(order)
    has_gaps = rng.random() < 0.25
    strides, stride = [0] * tensor.dim(), rng.choice([1, 2, 3]) if has_gaps else 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(tensor.shape[axis], 1) + (has_gaps and rng.randint(0, 2))
    start = rng.choice([0, 0, 1, 3])
    last = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
    filler = math.nan if tensor.is_floating_point() else 101
    memory = torch.full((start + last + 1,), filler).to(device, tensor.dtype)
    note(f"{tensor.dtype} {tuple(tensor.shape)}, strides {strides}, from {start}")
    return memory.as_strided(tensor.shape, strides, start).copy_(tensor)


def upstream_for(rng, output):
    """A gradient for `output`, sometimes with a stride of 0, as a sum's is."""
    shape = [1 if size and rng.random() < 0.15 else size for size in output.shape]
    return strided(rng, normal(shape, output.dtype), output.device).expand(output.shape)


def exact(tensor):
    """An oracle's own copy."""
    if tensor is None or not tensor.is_floating_point():
        return tensor if tensor is None else tensor.cpu().contiguous()
    copy = tensor.detach().to("cpu", torch.float64, copy=True).contiguous()
    return copy.requires_grad_(tensor.requires_grad)


def assert_near(actual, expected, scale, units=32, computed_in=None):
    """Allows one rounding to `actual`'s dtype, after an error of `units` last places of `scale`.

    `scale` is the size of the terms that made each value. What is not finite must be equal.
    """
    assert actual.shape == expected.shape
    stored = torch.finfo(actual.dtype)
    computed = torch.finfo(computed_in or torch.promote_types(actual.dtype, torch.float32))
    expected = expected.detach()
    rounded = expected.to(actual.dtype).double()
    actual = actual.detach().cpu().double()
    allowed = stored.eps * (expected.abs() + stored.smallest_normal)
    allowed = allowed + units * (computed.eps * scale + computed.smallest_normal)
    error = (actual.clamp(stored.min, stored.max) - expected).abs()
    right = (error <= allowed) & expected.isfinite()
    right |= (actual == rounded) | (actual.isnan() & expected.isnan())
    assert right.all(), (
        f"{int((~right).sum())} of {right.numel()} differ: got {actual[~right][:4].tolist()}, "
        f"expected {expected[~right][:4].tolist()}"
    )


def largest(tensor):
    return float(tensor.detach().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0
