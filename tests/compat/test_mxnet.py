import collections
import math

import pytest
import torch
from torch.testing import assert_close

from torchops.compat import mxnet

X = [[1.0, 2.0, 3.0], [11.0, 7.0, 5.0]]


def enclosing_simplex(position):
    """The corners and weights of Adams, Baek and Davis, in the paper's own D + 1 coordinates."""
    d = len(position)
    scaled = [x * (d + 1) * math.sqrt(2 / 3 / (j + 1) / (j + 2)) for j, x in enumerate(position)]
    elevated = [sum(scaled[i:]) - (i * scaled[i - 1] if i else 0) for i in range(d + 1)]
    origin = [round(x / (d + 1)) * (d + 1) for x in elevated]
    while excess := sum(origin):  # walk back onto the plane, along the axis that minds least
        choose = min if excess > 0 else max
        axis = choose(range(d + 1), key=lambda i: elevated[i] - origin[i])
        origin[axis] -= int(math.copysign(d + 1, excess))
    order = sorted(range(d + 1), key=lambda i: elevated[i] - origin[i])
    rising = [(elevated[i] - origin[i]) / (d + 1) for i in order]
    weights = [1 + rising[0] - rising[d]] + [rising[k] - rising[k - 1] for k in range(1, d + 1)]
    corners = [
        tuple(origin[i] + k - (d + 1) * (i in order[:k]) for i in range(d + 1))
        for k in range(d + 1)
    ]
    return list(zip(corners, weights, strict=True))


def unscaled_filter(data, pos):
    """One image through splat, a blur of [1/2, 1, 1/2] and slice, with a dict for a lattice."""
    d = len(pos)
    simplices = [enclosing_simplex(point) for point in pos.flatten(1).T.tolist()]
    values = collections.defaultdict(int)
    for simplex, point in zip(simplices, data.flatten(1).T, strict=True):
        for corner, weight in simplex:
            values[corner] += weight * point
    for axis in range(d + 1):
        step = [d if i == axis else -1 for i in range(d + 1)]
        values = {
            corner: value
            + sum(
                values.get(tuple(c + sign * s for c, s in zip(corner, step, strict=True)), 0) / 2
                for sign in (-1, 1)
            )
            for corner, value in values.items()
        }
    sliced = [sum(weight * values[corner] for corner, weight in simplex) for simplex in simplices]
    return torch.stack(sliced, 1).view(data.shape)


@pytest.mark.parametrize("dims", [1, 2, 5])
@pytest.mark.parametrize("normalize", [False, True])
def test_permutohedral_has_mxnets_values(device, dims, normalize):
    data, pos = (torch.randn(2, channels, 5, 6, dtype=torch.float64) for channels in (3, dims))
    filtered, ones = (
        torch.stack([unscaled_filter(*item) for item in zip(values, pos, strict=True)])
        for values in (data, torch.ones_like(data[:, :1]))
    )
    expected = filtered / (ones if normalize else 1 + 2.0 ** -(dims + 1))
    data, pos = data.to(device), pos.to(device)
    output, norm = mxnet.permutohedral(data, pos, normalize, return_norm=True)
    assert_close((output.cpu(), norm.cpu()), (expected, 1 / ones))
    assert_close(mxnet.permutohedral(data, pos, normalize), output)


def test_softmax_cross_entropy_sums_and_truncates_float_labels(device):
    loss = mxnet.softmax_cross_entropy(
        torch.tensor(X).to(device), torch.tensor([2.9, -0.5]).to(device)
    )
    assert_close(loss.cpu(), torch.tensor([0.4281871]))


@pytest.mark.parametrize("logit", [-50.0, -1e30, -math.inf])
def test_the_cap_holds_the_value_but_not_the_gradient(device, logit):
    data = torch.tensor([[logit, 0.0], [0.0, 0.0]], device=device, requires_grad=True)
    loss = mxnet.softmax_cross_entropy(data, torch.zeros(2, device=device))
    loss.backward()
    assert_close(loss.cpu(), torch.tensor([18.420681 + math.log(2)]))
    assert_close(data.grad.cpu(), torch.tensor([[-1, 1], [-0.5, 0.5]]))


@pytest.mark.parametrize("label", [-100.0, 3.0, math.inf])
def test_no_label_is_ignored(label):
    with pytest.raises(IndexError, match=r"^label .* out of range: expected 0 to 2; NaN"):
        mxnet.softmax_cross_entropy(torch.tensor(X), torch.tensor([0, label]))


def test_torch_criterion_repeats_the_scaled_loss(device):
    data, label = (torch.randn(4, 3, device=device, requires_grad=True) for _ in range(2))
    loss = torch.nn.functional.mse_loss(data, label)
    output = mxnet.TorchCriterion(torch.nn.MSELoss(), (3,), 0.25)(data, label)
    assert_close(output, (loss * 0.25).expand(4))
    output.sum().backward()
    assert_close(data.grad, torch.autograd.grad(loss, data)[0] * 0.25 * 4)
    assert label.grad is None


ROWS, IMAGE = torch.ones(2, 3), torch.ones(1, 2, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: mxnet.permutohedral(IMAGE[0], IMAGE),
            ValueError,
            r"data must have shape \(B, C, H",
        ),
        (
            lambda: mxnet.permutohedral(IMAGE, IMAGE[0]),
            ValueError,
            r"pos must have shape \(B, D, H",
        ),
        (lambda: mxnet.permutohedral(IMAGE, IMAGE[:, :, :2]), ValueError, "pos"),
        (
            lambda: mxnet.softmax_cross_entropy(IMAGE, ROWS[0, :1]),
            ValueError,
            r"\(N, C\) and \(N,\)",
        ),
        (lambda: mxnet.softmax_cross_entropy(ROWS, ROWS), ValueError, r"got \(2, 3\) and \(2, 3\)"),
        (
            lambda: mxnet.TorchCriterion("nn.MSECriterion()"),
            TypeError,
            "criterion must be a Module",
        ),
        (lambda: mxnet.TorchCriterion(torch.dist, (), 1e39), ValueError, "grad_scale must be"),
        (lambda: mxnet.permutohedral(IMAGE, torch.ones(1, 1080, 3, 3)), ValueError, "1 to 32"),
        (lambda: mxnet.softmax_cross_entropy(ROWS[:, :0], ROWS[:, 0]), ValueError, "data.*C > 0"),
        (
            lambda: mxnet.softmax_cross_entropy(ROWS, ROWS[:, 0].to("meta")),
            ValueError,
            "label must be on data's device",
        ),
        (
            lambda: mxnet.softmax_cross_entropy(ROWS, ROWS[:, 0] * math.nan),
            IndexError,
            "label -1 is out of range: expected 0 to 2; NaN and infinity count as -1",
        ),
        (lambda: mxnet.TorchCriterion(torch.dist, (-1,)), ValueError, "label_shape must be at"),
        (lambda: mxnet.TorchCriterion(torch.dist, 3), TypeError, "label_shape must be a tuple"),
        (
            lambda: mxnet.TorchCriterion(torch.dist)(ROWS, ROWS),
            ValueError,
            r"= \(2,\), got \(2, 3\)",
        ),
        (lambda: mxnet.TorchCriterion(torch.sub, (3,))(ROWS, ROWS), ValueError, "one number"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
