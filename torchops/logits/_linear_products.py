"""The output layer's three matrix products, where the factors may be of a half type.

On a CPU without instructions for that type, torch's products are up to 170 times slower than in
float32. There the factors are widened instead, some classes at a time.
"""

import torch
from torch import Tensor

from torchops._dtypes import compute_dtype

# Of the logits or the weight, widened at once.
_TILE_ELEMENTS = 1 << 20
_INSTRUCTIONS = {torch.bfloat16: "avx512_bf16", torch.float16: "amx_fp16"}


def write_logits(logits: Tensor, features: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """`logits[:] = features @ weight.T + bias`."""
    if not _widens(logits):
        _linear(logits, features, weight, bias)
        return
    features = features.float()
    for classes in _tiles(len(weight), features):
        tile = weight[classes].float()
        wide = features.new_empty(len(features), len(tile))
        _linear(wide, features, tile, None if bias is None else bias[classes].float())
        logits[:, classes] = wide


def features_gradient(grad_logits: Tensor, weight: Tensor) -> Tensor:
    """`grad_logits @ weight`, in float32 or float64."""
    if not _widens(weight):
        return (grad_logits @ weight).to(compute_dtype(weight))
    total = weight.new_zeros(len(grad_logits), weight.shape[1], dtype=torch.float32)
    for classes in _tiles(len(weight), total):
        total.addmm_(grad_logits[:, classes].float(), weight[classes].float())
    return total


def add_weight_gradient(total: Tensor, grad_logits: Tensor, features: Tensor) -> None:
    """`total += grad_logits.T @ features`, where `total` is float32 or float64."""
    if features.dtype == total.dtype:
        total.addmm_(grad_logits.T, features)
    elif total.is_cuda:
        torch.addmm(total, grad_logits.T, features, out_dtype=total.dtype, out=total)
    # A sum over a chunk could overflow float16.
    elif _widens(features) or features.dtype == torch.float16:
        features = features.float()
        for classes in _tiles(len(total), features):
            total[classes].addmm_(grad_logits[:, classes].float().T, features)
    else:
        for classes in _tiles(len(total), features):
            total[classes].add_(grad_logits[:, classes].T @ features)


def _linear(logits: Tensor, features: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(features, weight.T, out=logits)
    else:
        torch.addmm(bias, features, weight.T, out=logits)


def _tiles(classes: int, features: Tensor) -> list[slice]:
    size = max(_TILE_ELEMENTS // max(*features.shape, 1), 1)
    return [slice(start, start + size) for start in range(0, classes, size)]


def _widens(factor: Tensor) -> bool:
    return factor.is_cpu and factor.dtype in _INSTRUCTIONS and not _cpu_multiplies(factor.dtype)


def _cpu_multiplies(dtype: torch.dtype) -> bool:
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(has_onednn and torch.cpu.get_capabilities().get(_INSTRUCTIONS[dtype]))
