"""The output layer's three matrix products, where the factors may be of a half type.

Some devices need the classes taken in tiles. On a CPU without instructions for that type, torch's
products are up to 170 times slower than in float32, so each tile's factors are widened. On a GPU,
products are only fast where rows and their lengths are aligned, so the logits' rows are padded and
the few classes past the last aligned one make a tile of their own.
"""

import torch
from torch import Tensor

from torchops._numerics import compute_dtype

# Of the logits or the weight, widened at once.
_TILE_ELEMENTS = 1 << 20
# Classes; in a half type they make 128 bytes, which is a line of cache.
_ALIGNMENT = 64
_INSTRUCTIONS = {torch.bfloat16: "avx512_bf16", torch.float16: "amx_fp16"}


def empty_logits(rows: int, weight: Tensor) -> Tensor:
    classes = len(weight)
    padding = -classes % _ALIGNMENT if _aligns(weight) else 0
    return weight.new_empty(rows, classes + padding)[:, :classes]


def write_logits(logits: Tensor, features: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """`logits[:] = features @ weight.T + bias`."""
    if not _widens(logits):
        for classes in _aligned_tiles(weight):
            own_bias = None if bias is None else bias[classes]
            _linear(logits[:, classes], features, weight[classes], own_bias)
        return
    features = features.float()
    for classes in _tiles(len(weight), features):
        tile = weight[classes].float()
        wide = features.new_empty(len(features), len(tile))
        _linear(wide, features, tile, None if bias is None else bias[classes].float())
        logits[:, classes] = wide


def features_gradient(grad_logits: Tensor, weight: Tensor) -> Tensor:
    """`grad_logits @ weight`, in float32 or float64."""
    total = weight.new_empty(len(grad_logits), weight.shape[1], dtype=compute_dtype(weight))
    widens = _widens(weight)
    for classes in _tiles(len(weight), total) if widens else _aligned_tiles(weight):
        factors = grad_logits[:, classes], weight[classes]
        _multiply(total, *factors, widens=widens, adds=classes.start > 0)
    return total


def weight_gradient(total: Tensor, grad_logits: Tensor, features: Tensor, adds: bool) -> None:
    """Writes `grad_logits.T @ features` to `total`, which is float32 or float64, or `adds` it."""
    in_tiles = features.dtype != total.dtype and (_widens(features) or not total.is_cuda)
    # A sum over a chunk could overflow float16.
    widens = in_tiles and (_widens(features) or features.dtype == torch.float16)
    features = features.float() if widens else features
    tiles = _tiles(len(total), features) if in_tiles else _aligned_tiles(grad_logits.T)
    for classes in tiles:
        _multiply(total[classes], grad_logits[:, classes].T, features, widens=widens, adds=adds)


def _multiply(total: Tensor, left: Tensor, right: Tensor, *, widens: bool, adds: bool) -> None:
    if widens or left.dtype == total.dtype:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=int(adds))
    elif total.is_cuda:  # cuBLAS would otherwise add the parts of a long sum in the half type.
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(adds), out=total)
    elif adds:
        total.add_(left @ right)
    else:
        total.copy_(left @ right)


def _linear(logits: Tensor, features: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(features, weight.T, out=logits)
    else:
        torch.addmm(bias, features, weight.T, out=logits)


def _tiles(classes: int, features: Tensor) -> list[slice]:
    size = max(_TILE_ELEMENTS // max(*features.shape, 1), 1)
    return [slice(start, start + size) for start in range(0, classes, size)]


def _aligned_tiles(weight: Tensor) -> list[slice]:
    classes = len(weight)
    aligned = classes - classes % _ALIGNMENT if _aligns(weight) else classes
    return [slice(*ends) for ends in ((0, aligned), (aligned, classes)) if ends[0] < ends[1]]


def _aligns(weight: Tensor) -> bool:
    return weight.is_cuda and len(weight) * weight.element_size() % 16 != 0


def _widens(factor: Tensor) -> bool:
    if factor.is_cuda and factor.dtype == torch.bfloat16:
        # Before Ampere there are no instructions for it, and torch refuses a float32 result.
        return torch.cuda.get_device_capability(factor.device) < (8, 0)
    return factor.is_cpu and factor.dtype in _INSTRUCTIONS and not _cpu_multiplies(factor.dtype)


def _cpu_multiplies(dtype: torch.dtype) -> bool:
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(has_onednn and torch.cpu.get_capabilities().get(_INSTRUCTIONS[dtype]))
