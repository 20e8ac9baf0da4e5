"""pos_grad="smooth", against the true Gaussian's gradient."""

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.direct.oracles import squared_distances
from tests.lattice.oracles import gaussian_filter, plain_filter, relative_error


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


def test_second_derivatives_follow_the_gaussians(device):
    data, pos, _ = cloud(device)

    def loss_of(function):
        return lambda scales: function(data, pos * scales.view(2, 1)).square().sum()

    scales = pos.new_ones(2)
    actual = torch.autograd.functional.hessian(loss_of(smooth_filter), scales)
    expected = torch.autograd.functional.hessian(loss_of(gaussian_filter), scales)
    assert relative_error(actual, expected) < 0.2
    assert_close(torch.func.hessian(loss_of(smooth_filter))(scales), actual)
    assert_close(torch.func.jacrev(torch.func.jacfwd(loss_of(smooth_filter)))(scales), actual)


# Around the four channels of a field and the 32 of a panel, and around the axes of one row.
@pytest.mark.parametrize(("channels", "dims"), [(1, 1), (3, 3), (4, 5), (7, 7), (33, 2), (2, 9)])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_kernels_give_the_formula(device, channels, dims, normalize, dtype):
    data, pos, query = (
        torch.randn(shape, device=device, dtype=dtype).requires_grad_()
        for shape in ((2, channels, 60), (1, dims, 60), (1, dims, 25))
    )
    mask, cotangent = torch.rand(1, 60, device=device) > 0.2, torch.randn(2, channels, 25).to(data)
    options = {"mask": mask, "query": query / 2}
    output = torchops.permutohedral_filter(data, pos / 2, normalize, pos_grad="smooth", **options)
    actual = torch.autograd.grad(output, (data, pos, query), cotangent)

    identity = torch.eye(60, device=device)[None]
    matrix = plain_filter(identity, pos.detach() / 2, mask=mask, query=query.detach() / 2).mT
    exponents = -squared_distances(query / 2, pos / 2) / 2
    matrix = matrix * (exponents - exponents.detach()).exp()
    matrix = matrix / matrix.sum(2, keepdim=True).clamp(min=1e-300) if normalize else matrix
    expected = torch.autograd.grad(
        data.double() @ matrix.mT, (data, pos, query), cotangent.double()
    )
    for one, other in zip(actual, expected, strict=True):
        assert relative_error(one, other) < (1e-4 if dtype == torch.float32 else 1e-10)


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
