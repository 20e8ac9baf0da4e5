"""Uses an installed torchops, with gradients, and prints a line of JSON about it.

It needs only torch, and its oracles are torch's own losses, the exact Gaussian and finite
differences. Run it as a script with `python -I`, so that no source folder is imported instead.
"""

import importlib
import json
import pkgutil
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close


def with_gradients(function: Any, *inputs: Tensor) -> list[Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    cotangent = torch.linspace(-1, 2, output.numel(), dtype=output.dtype).view(output.shape)
    return [tensor.double() for tensor in (output, *torch.autograd.grad(output, leaves, cotangent))]


def check_filter(torchops: Any) -> None:
    def lattice(data: Tensor, pos: Tensor) -> Any:
        return torchops.permutohedral_filter(data, pos, normalize=True)

    def gaussian(data: Tensor, pos: Tensor) -> Tensor:
        return data @ (-(pos[..., None] - pos[:, :, None]).square().sum(1) / 2).softmax(1)

    pos = 6 * torch.rand(2, 3, 600)
    data = torch.cat([pos, pos.sin(), torch.rand(2, 1, 600)], dim=1)
    results = with_gradients(lattice, data, pos)
    # The lattice only approximates the Gaussian, and its position gradient least of all.
    exact = with_gradients(gaussian, data, pos)
    for name, actual, expected in zip(["output", "data gradient"], results, exact, strict=False):
        error = float((actual - expected).detach().norm() / expected.detach().norm())
        assert error < 0.05, f"the filter's {name} is {error:.0%} from the Gaussian's"
    precise = with_gradients(lattice, data.double(), pos.double())
    assert_close(results, precise, rtol=1e-3, atol=1e-3)
    few = [tensor[:1, :2, :12].double().requires_grad_() for tensor in (data, pos / 2)]
    assert torch.autograd.gradcheck(lattice, tuple(few), check_forward_ad=True)


def check_losses(torchops: Any) -> None:
    for shape in [(37, 1001), (2, 21, 9, 11)]:
        logits = 3 * torch.randn(shape)
        labels = torch.randint(shape[1], (shape[0], *shape[2:]))
        labels[0] = -100
        for ours, theirs in [
            (torchops.CrossEntropyLoss(), torch.nn.CrossEntropyLoss()),
            (torchops.cross_entropy, F.cross_entropy),
        ]:
            actual = with_gradients(lambda x, f=ours, y=labels: f(x, y), logits)
            expected = with_gradients(lambda x, f=theirs, y=labels: f(x, y), logits.double())
            assert_close(actual, expected, rtol=1e-4, atol=1e-7)
        actual = with_gradients(lambda x: torchops.softmax(x, 1), logits)
        expected = with_gradients(lambda x: x.softmax(1), logits.double())
        assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    scaled = with_gradients(lambda x: torchops.scale_grad(x, 3.0), logits)
    assert_close(scaled[1], with_gradients(lambda x: 3 * x, logits)[1])


def check_crf(torchops: Any) -> None:
    truth = (torch.arange(16) >= 7).long().expand(1, 12, 16)
    image = (200 * truth[:, None]).to(torch.uint8)
    noisy = torch.where(torch.rand(truth.shape) < 0.15, 1 - truth, truth)
    logits = torchops.logits_from_labels(noisy, 2)
    refined = torchops.dense_crf(logits, image)
    assert not torch.equal(noisy, truth)
    assert torch.equal(refined.argmax(1), truth), "the CRF left noise in the labels"
    # With gradients, inference takes another route.
    assert_close(torchops.dense_crf(logits.requires_grad_(), image), refined, rtol=1e-4, atol=1e-4)
    guide = image[..., :2, 5:9]
    few = torch.randn(1, 2, 2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: torchops.dense_crf(x, guide, iterations=2), few)
    sigmas = {"sigma_spatial": 3.0, "sigma_color": 50.0}
    assert torch.autograd.gradcheck(lambda x: torchops.dense_crf_loss(x, guide, **sigmas), few)


def check_transforms(torchops: Any) -> None:
    """These lean on private names, which may differ from one torch to the next."""
    pos, labels = torch.rand(1, 2, 20), torch.randint(3, (1, 20))

    def loss(data: Tensor) -> Any:
        return torchops.cross_entropy(torchops.permutohedral_filter(data, pos, True), labels)

    data = torch.randn(1, 3, 20)
    expected = with_gradients(loss, data)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(with_gradients(compiled, data), expected)
    leaf = data.clone().requires_grad_()
    assert_close(torch.func.grad(loss)(data), torch.autograd.grad(loss(leaf), leaf)[0])


def import_every_module(torchops: Any) -> None:
    for module in pkgutil.walk_packages(torchops.__path__, "torchops."):
        try:
            importlib.import_module(module.name)
        except ImportError as error:
            # The drop-ins for other libraries take and return NumPy's arrays.
            if not (module.name.startswith("torchops.compat.") and error.name == "numpy"):
                raise


def main() -> None:
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torchops = importlib.import_module("torchops")
        at_import = len(caught)
        for check in (check_filter, check_losses, check_crf, check_transforms, import_every_module):
            check(torchops)
    messages = [str(warning.message) for warning in caught]
    report = {
        **torchops.info(),
        "file": torchops.__file__,
        "torch_cuda": torch.version.cuda,
        "capability": torch.backends.cpu.get_cpu_capability().lower(),
        "warnings_at_import": [text for text in messages[:at_import] if "torchops" in text],
        "warnings_in_use": [text for text in messages[at_import:] if "torchops" in text],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
