"""The kernels in another machine's driver.cpp, against plain torch in float64 on this one.

checks/test_compilers.py builds the driver, and gives its command in _TORCHOPS_DRIVER.
"""

import os
import shlex
import subprocess

import pytest
import torch

from tests.crf.oracles import lattice_matrix, matrix_mean_field
from tests.lattice.oracles import plain_filter, relative_error
from tests.logits import oracle
from torchops.lattice._geometry import gaussian_scale

# In the order of DType in csrc/common/dtype.h.
TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-11, torch.float16: 2e-3, torch.bfloat16: 2e-2}
EVERY_DTYPE = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
# Rows that are short, long and ragged; then interleaved, with and without a ragged end.
EVERY_GEOMETRY = pytest.mark.parametrize(
    "shape", [(70, 3, 1), (33, 21, 1), (5, 32003, 1), (2, 21, 515), (3, 150, 64)], ids=str
)


@pytest.fixture
def drive(tmp_path):
    def drive(kernel, dtype, inputs, outputs, **numbers):
        """`outputs` maps each name to a tensor that the result is like."""
        arrays = inputs | {name: torch.full_like(t, torch.nan) for name, t in outputs.items()}
        for name, tensor in arrays.items():
            if tensor is not None:
                flat = tensor.contiguous().view(-1).view(torch.uint8)
                (tmp_path / name).write_bytes(flat.numpy().tobytes())
        numbers["dtype"] = list(TOLERANCES).index(dtype)
        words = [f"{name}={float(value)!r}" for name, value in numbers.items()]
        command = [*shlex.split(os.environ["_TORCHOPS_DRIVER"]), kernel, *words]
        subprocess.run(command, cwd=tmp_path, check=True)
        return [
            torch.frombuffer(bytearray((tmp_path / name).read_bytes()), dtype=t.dtype).view(t.shape)
            for name, t in outputs.items()
        ]

    return drive


def assert_matches(results, output, inputs, upstream, tolerance):
    expected = [output, *torch.autograd.grad(output, inputs, upstream.double())]
    for actual, wanted in zip(results, expected, strict=True):
        assert relative_error(actual, wanted) < tolerance


def compute_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


def check_filter(drive, data, pos, normalize=True, channels_last=False, mask=None):
    def laid_out(tensor):
        return tensor.mT if channels_last else tensor

    upstream = torch.randn_like(data)
    output, grad_data, grad_pos = drive(
        "filter",
        data.dtype,
        {"data": laid_out(data), "pos": pos, "mask": mask, "upstream": laid_out(upstream)},
        {"output": laid_out(data), "grad_data": laid_out(data), "grad_pos": pos},
        **dict(zip(["batch", "channels", "points"], data.shape, strict=True)),
        dims=pos.shape[1],
        scale=gaussian_scale(pos.shape[1]),
        normalize=normalize,
        channels_last=channels_last,
    )
    inputs = [tensor.double().requires_grad_() for tensor in (data, pos)]
    expected = plain_filter(*inputs, normalize, mask=mask)
    results = laid_out(output), laid_out(grad_data), grad_pos
    assert_matches(results, expected, inputs, upstream, TOLERANCES[data.dtype])


@pytest.mark.parametrize("dims", [1, 2, 3, 4, 5, 6, 7, 12, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_filter_in_every_dimension(drive, dims, dtype):
    pos = torch.randn(2, dims, 67, dtype=dtype) * 2 / dims
    check_filter(drive, torch.randn(2, 3, 67, dtype=dtype), pos, normalize=dims % 2 == 0)


@pytest.mark.parametrize("channels", [1, 4, 8, 15, 21, 32, 81])
@pytest.mark.parametrize("channels_last", [False, True])
@EVERY_DTYPE
def test_filter_at_every_row_width(drive, channels, channels_last, dtype):
    pos = torch.randn(1, 2, 70, dtype=compute_dtype(dtype))
    check_filter(drive, torch.randn(1, channels, 70).to(dtype), pos, channels_last=channels_last)


# The widest cloud has keys that must be hashed and verified.
@pytest.mark.parametrize("spread", [0.01, 3.0, 1e4])
def test_filter_on_many_masked_points(drive, spread):
    pos = torch.randn(2, 5, 20011, dtype=torch.float64) * spread
    data, mask = torch.randn(2, 3, 20011, dtype=torch.float64), torch.rand(2, 20011) > 0.2
    check_filter(drive, data, pos, normalize=False, mask=mask)


@pytest.mark.parametrize("classes", [2, 21, 40])
@pytest.mark.parametrize("is_matrix", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_mean_field(drive, classes, is_matrix, dtype):
    logits, pos = torch.randn(2, classes, 131, dtype=dtype), torch.randn(2, 3, 131, dtype=dtype)
    compatibility = torch.randn([classes] * (1 + is_matrix), dtype=dtype)
    kernel = lattice_matrix(pos)
    factor = kernel.sum(2).rsqrt().to(dtype)
    (output,) = drive(
        "mean_field",
        dtype,
        {"logits": logits, "pos": pos, "factor": factor, "compatibility": compatibility},
        {"output": logits},
        **dict(zip(["batch", "classes", "points"], logits.shape, strict=True)),
        dims=3,
        scale=gaussian_scale(3),
        normalize=False,
        is_matrix=is_matrix,
        iterations=3,
    )
    expected = matrix_mean_field(logits, [(kernel, compatibility)], 3)
    assert relative_error(output, expected) < TOLERANCES[dtype]


def geometry(shape):
    return dict(zip(["outer", "classes", "inner"], shape, strict=True))


@EVERY_GEOMETRY
@EVERY_DTYPE
@pytest.mark.parametrize("log", [False, True])
def test_softmax(drive, shape, dtype, log):
    input, upstream = (2 * torch.randn(shape)).to(dtype), torch.randn(shape).to(dtype)
    arrays = {"input": input, "upstream": upstream}, {"output": input, "grad_input": input}
    results = drive("softmax", dtype, *arrays, **geometry(shape), log=log)
    precise = input.double().requires_grad_()
    expected = precise.log_softmax(1) if log else precise.softmax(1)
    assert_matches(results, expected, [precise], upstream, TOLERANCES[dtype])


@EVERY_GEOMETRY
@EVERY_DTYPE
@pytest.mark.parametrize("kind", ["plain", "every-option", "probabilities"])
def test_cross_entropy(drive, shape, dtype, kind):
    input = (3 * torch.randn(shape)).to(dtype)
    upstream = torch.randn(shape[0], shape[2]).to(dtype)
    options = {"label_smoothing": 0.0, "z_loss": 0.0, "softcap": None, "logit_scale": 1.0}
    weight = None
    if kind == "every-option":
        options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "logit_scale": 0.7}
        weight = torch.rand(shape[1], dtype=compute_dtype(dtype))
    if kind == "probabilities":
        name, target = "probabilities", torch.randn(shape).softmax(1).to(dtype)
    else:
        name, target = "labels", torch.randint(shape[1], upstream.shape)
        target[0, 0] = -100
    results = drive(
        "cross_entropy",
        dtype,
        {"input": input, name: target, "weight": weight, "upstream": upstream},
        {"output": upstream, "grad_input": input},
        **geometry(shape),
        **{option: value or 0 for option, value in options.items()},
    )
    precise = input.double().requires_grad_()
    target = target.double() if target.is_floating_point() else target
    weight = None if weight is None else weight.double()
    expected = oracle.cross_entropy(precise, target, weight, reduction="none", **options)
    assert_matches(results, expected, [precise], upstream, TOLERANCES[dtype])


@EVERY_DTYPE
def test_softmax_of_extreme_values(drive, dtype):
    largest = torch.finfo(dtype).max
    rows = [[largest, -largest, 0], [-torch.inf, 1, 2], [torch.nan, 0, 0], [torch.inf, 0, 0]]
    input = torch.tensor(rows, dtype=dtype).repeat(1, 7)
    arrays = {"input": input, "upstream": input}, {"output": input, "grad_input": input}
    output, _ = drive("softmax", dtype, *arrays, **geometry((4, 21, 1)), log=False)
    torch.testing.assert_close(output, input.double().softmax(1).to(dtype), equal_nan=True)
