"""pos_grad="smooth", against the true Gaussian's gradient."""

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.lattice.oracles import gaussian_filter, relative_error


def smooth_filter(data, pos, normalize=False, query=None):
    return torchops.permutohedral_filter(data, pos, normalize, query=query, pos_grad="smooth")


def cloud(device, items=1):
    pos = torch.rand(items, 2, 1500, dtype=torch.float64, device=device) * 8
    query = torch.rand(items, 2, 200, dtype=torch.float64, device=device) * 8
    data = torch.cat([torch.sin(pos[:1]), torch.cos(pos[-1:] * 0.7)])
    return data.requires_grad_(), pos.requires_grad_(), query.requires_grad_()


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("has_query", [False, True])
@pytest.mark.parametrize("items", [1, 2])
def test_it_follows_the_gaussians_gradient(device, normalize, has_query, items):
    data, pos, query = cloud(device, items)
    query = query if has_query else None
    inputs = [data, pos, query][: 2 + has_query]
    actual, expected = (
        torch.autograd.grad(function(data, pos, normalize, query).square().sum(), inputs)
        for function in (smooth_filter, gaussian_filter)
    )
    for one, other in zip(actual, expected, strict=True):
        assert relative_error(one, other) < 0.2


@pytest.mark.parametrize("normalize", [False, True])
def test_forward_mode_is_the_adjoint_of_backward(device, normalize):
    inputs = cloud(device)
    tangents = tuple(torch.randn_like(tensor) for tensor in inputs)

    def function(data, pos, query):
        return smooth_filter(data, pos, normalize, query)

    output, pushed = torch.func.jvp(function, inputs, tangents)
    cotangent = torch.randn_like(output)
    pulled = torch.func.vjp(function, *inputs)[1](cotangent)
    expected = sum((one * other).sum() for one, other in zip(pulled, tangents, strict=True))
    assert_close((pushed * cotangent).sum(), expected)


def test_float32_data_far_from_the_origin(device):
    data, pos, _ = cloud(device)
    actual, expected = (
        torch.autograd.grad(smooth_filter(values, pos + 5e6, True).square().sum(), pos)[0]
        for values in (data.float(), data)
    )
    assert relative_error(actual, expected) < 1e-4


def test_higher_derivatives_raise(device):
    data, pos, _ = cloud(device)

    def loss(pos):
        return smooth_filter(data, pos).sum()

    (gradient,) = torch.autograd.grad(loss(pos), pos, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(gradient.square().sum(), pos)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.func.jvp(torch.func.grad(loss), (pos,), (pos,))
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.func.grad(lambda pos: torch.func.jvp(loss, (pos,), (pos,))[1])(pos)


@pytest.mark.compiles
def test_it_compiles(device):
    data, pos, _ = cloud(device)
    compiled = torch.compile(smooth_filter, fullgraph=True, backend="aot_eager")
    assert_close(
        *(torch.autograd.grad(f(data, pos, True).sum(), pos) for f in (compiled, smooth_filter))
    )


@pytest.mark.parametrize("pos_dtype", [torch.float32, torch.float64])
def test_an_outlier_leaves_the_other_points_gradients(device, pos_dtype):
    data, pos, _ = cloud(device)
    moved = pos.detach().to(pos_dtype, copy=True)
    moved[..., 0] = 1e10

    def gradient(data, pos):
        output = smooth_filter(data, pos.requires_grad_(), True)
        return torch.autograd.grad(output.square().sum(), pos)[0]

    expected = gradient(data[..., 1:], moved[..., 1:].double().clone())
    assert relative_error(gradient(data.float(), moved)[..., 1:], expected) < 1e-3
