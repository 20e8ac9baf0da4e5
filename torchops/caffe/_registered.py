"""The Module behind a registered layer: making it, finding its blobs, and trying it out."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchops.caffe import _blobs, _registry
from torchops.caffe._blobs import InferredShapes
from torchops.caffe._errors import Shape
from torchops.caffe._registry import Factory
from torchops.caffe._spec import LayerSpec


def made_by(factory: Factory | None, spec: LayerSpec, shapes: Sequence[Shape]) -> nn.Module:
    factory = factory or _registry.factory_for(spec)  # It may have come since an unpickling.
    if factory is None:
        raise _registry.unknown_types([spec])
    module = factory(spec.as_mapping(), list(shapes))
    if not isinstance(module, nn.Module):
        raise TypeError(f"{spec}: its factory must return a Module, got {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        with _evaluating(module):
            module(*map(torch.zeros, shapes))
    return module


def blobs_of(module: nn.Module) -> list[Tensor]:
    if (listed := getattr(module, "blobs", None)) is not None:
        return list(listed)
    saved = module.state_dict(keep_vars=True)
    buffers = [b for name, b in module.named_buffers() if name in saved and b.is_floating_point()]
    return [*module.parameters(), *buffers]


def follow_text(spec: LayerSpec, blobs: Sequence[Tensor]) -> None:
    """Gives new blobs the values that the text spells out, and freezes those with `lr_mult: 0`."""
    fillers = _blobs.fillers_in_text(spec, [tuple(blob.shape) for blob in blobs])
    for index, blob in enumerate(blobs):
        if fillers:
            fillers[index](blob)
        if spec.param(index).lr_mult == 0:
            blob.requires_grad_(False)


def tops_of(result: object, spec: LayerSpec, count: int) -> Sequence[Tensor]:
    tops = () if result is None else (result,) if isinstance(result, Tensor) else result
    if not isinstance(tops, (tuple, list)) or not all(isinstance(top, Tensor) for top in tops):
        raise TypeError(f"{spec}: its module must return tensors, got {type(result).__name__}")
    if len(tops) != count:
        raise spec.error(f"has {count} top(s), but its module returned {len(tops)}")
    return tops


def shapes_of(
    built: nn.Module | None, factory: Factory | None, spec: LayerSpec, *trial: Any
) -> InferredShapes:
    """`trial` is the bottoms' shapes, the number of tops, and a tensor of the blobs' kind."""
    shapes, num_tops, like = trial
    if built is None:
        # Unless it reads values; any other fault shows again below.
        with contextlib.suppress(Exception), torch.device("meta"):
            return shapes_of(made_by(factory, spec, shapes), None, spec, *trial)
        built = made_by(factory, spec, shapes).to(like)
    tops = tops_of(_try_out(built, shapes, like), spec, num_tops)
    return InferredShapes(*([tuple(t.shape) for t in part] for part in (blobs_of(built), tops)))


def _try_out(module: nn.Module, shapes: Sequence[Shape], like: Tensor) -> Any:
    """The module's result for bottoms of these shapes: on the meta device, or else on zeros."""
    named = [*module.named_parameters(), *module.named_buffers()]
    with _evaluating(module):
        try:
            shadows = {name: tensor.to("meta") for name, tensor in named}
            bottoms = tuple(like.new_empty(shape, device="meta") for shape in shapes)
            return torch.func.functional_call(module, shadows, bottoms)
        except Exception:  # it reads values; any other fault shows again just below
            return module(*[like.new_zeros(shape) for shape in shapes])


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """So that a trial call records no graph and updates no statistics."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training
