"""`CaffeOp`: one Caffe layer as a Module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchops._checks import FLOAT_DTYPES, INTEGER_DTYPES, check_integer, check_tensor
from torchops._harness import modes
from torchops.caffe import _blobs, _registered, _registry
from torchops.caffe._blobs import InferredShapes
from torchops.caffe._errors import Shape
from torchops.caffe._holder import BlobHolder
from torchops.caffe._layers.base import Tensors
from torchops.caffe._layers.dtypes import wide
from torchops.caffe._layers.sources import Input
from torchops.caffe._spec import LayerSpec, read_layer

BOTTOM_DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES, torch.bool)
_BUILT_TYPES = (nn.Parameter, Tensor)
# Rebuilt from the text, so that a pickle names no private class.
_DERIVED = ("_spec", "_layer", "_factory", "_names", "_stopped", "_fixed_mode")


def _count(spec: LayerSpec, name: str, given: int | None, in_text: int, default: int) -> int:
    if given is None:
        return in_text or default
    if check_integer(name, given) < 0:
        raise ValueError(f"{name} must not be negative, got {given}")
    if in_text not in (0, given):
        raise spec.error(f"{name} is {given}, but the text has {in_text}")
    return int(given)


def _are_ready(bottom: object, blobs: Tensors) -> bool:
    """Whether there is nothing to build or to cast. Torch checks little of an empty tensor."""
    if not (isinstance(bottom, Tensor) and bottom.dtype in FLOAT_DTYPES and bottom.numel() > 1):
        return False
    needed = torch.float32 if modes.autocasts(bottom) else bottom.dtype
    return not [b for b in blobs if type(b) not in _BUILT_TYPES or b.dtype is not needed]


class CaffeOp(BlobHolder):
    """A Caffe layer, from its text. ``op(*bottoms)`` gives its top, or a tuple of several.

    The blobs depend on the bottoms' shapes, so they are made by `build`, by the first call,
    or by ``load_state_dict``. Until then they are uninitialized parameters, as in a lazy module,
    and an optimizer may already hold them. Only a registered layer must be built before that.
    ``.train()`` and ``.eval()`` are Caffe's phases.

    Args:
        prototxt: the layer's text, with or without ``layer { }`` around it.
        num_data: the number of bottoms. None takes it from the text, or is 1 if that names none.
        num_weight: the number of blobs. None takes it from the text.
        num_out: the number of tops. None takes it from the text, or is 1 if that names none.

    Raises:
        CaffeError: the text is malformed, has an unknown type or field, or contradicts a count.
            A call raises it for bottoms of the wrong number or shape.
        TypeError: in a call, a bottom is not a tensor, or not of the blobs' float type.
        IndexError: in a call, a label or an index is out of range.

    Examples:
        >>> text = 'type: "InnerProduct" inner_product_param { num_output: 5 }'
        >>> op = torchops.caffe.CaffeOp(text)
        >>> op.infer_shapes((8, 3, 4))
        InferredShapes(blobs=[(5, 12), (5,)], tops=[(8, 5)])
        >>> op(torch.randn(8, 3, 4)).shape, list(op.state_dict())
        (torch.Size([8, 5]), ['weight', 'bias'])
    """

    def __init__(
        self,
        prototxt: str,
        num_data: int | None = None,
        num_weight: int | None = None,
        num_out: int | None = None,
    ) -> None:
        super().__init__()
        spec = prototxt if isinstance(prototxt, LayerSpec) else read_layer(prototxt)
        kind = _registry.built_in_for(spec)
        if _registry.reads_data(spec) or (kind is not None and issubclass(kind, Input)):
            raise spec.error("only declares a net's inputs, and computes nothing")
        if kind is None and _registry.factory_for(spec) is None:
            raise _registry.unknown_types([spec])
        most = (kind.bottom_counts[1], kind.top_counts[1]) if kind else (1, 1)
        self.num_data = _count(spec, "num_data", num_data, len(spec.bottoms), min(most[0], 1))
        self.num_out = _count(spec, "num_out", num_out, len(spec.tops), min(most[1], 1))
        self._num_weight = None if num_weight is None else check_integer("num_weight", num_weight)
        self._is_registered = kind is None
        self._derive(spec)
        self._declare()
        if isinstance(prototxt, str):  # A net passes specs, and builds their layers at once.
            self._hold_places()

    def _derive(self, spec: LayerSpec) -> None:
        self._spec, self._factory = spec, _registry.factory_for(spec)
        kind = None if self._is_registered else _registry.built_in(spec)
        self._layer = None if kind is None else kind(spec, self.num_data, self.num_out)
        self._names = () if self._layer is None else (*self._layer.blob_names, *self._constants)
        flags = spec.common.propagate_down
        if len(flags) not in (0, self.num_data):
            raise spec.error(f"has {len(flags)} propagate_down for {self.num_data} bottom(s)")
        self._stopped = {index for index, flag in enumerate(flags) if not flag}
        self._fixed_mode = None if spec.common.phase is None else spec.common.phase == "TRAIN"

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in super().__getstate__().items() if k not in _DERIVED}  # type: ignore[no-untyped-call]
        carried = {"carried": self._layer.carried} if self._layer and self._layer.carried else {}
        return state | carried | {"prototxt": self.prototxt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = {k: v for k, v in state.items() if k not in ("prototxt", "carried")}
        super().__setstate__(own)  # type: ignore[no-untyped-call]
        self._derive(read_layer(state["prototxt"]))
        if self._layer is not None and "carried" in state:
            self._layer.carried = state["carried"]
        self._hold_places()

    @property
    def prototxt(self) -> str:
        """The layer's text, on one line."""
        return self._spec.text()

    @property
    def blobs(self) -> list[Tensor]:
        """The live tensors, in Caffe's order and shapes; none until it is built."""
        if self._layer is None:
            return [] if self.module is None else _registered.blobs_of(self.module)
        return self._tensors()[: len(self._layer.blob_names)] if self._is_built() else []

    def infer_shapes(self, *bottom_shapes: Sequence[int]) -> InferredShapes:
        """Returns ``.blobs`` and ``.tops``, lists of shapes, and allocates nothing.

        A registered layer is tried on the meta device, or on zeros if it reads values.

        Raises:
            CaffeError: the bottoms' number or shapes do not suit the layer.
            TypeError, ValueError: a shape is not a sequence of sizes.
        """
        shapes = self._checked_shapes(bottom_shapes)
        if self._layer is not None:
            return _blobs.shapes_of(self._layer, shapes)
        trial = self._spec, shapes, self.num_out, self._template
        return _registered.shapes_of(self.module, self._factory, *trial)

    def _checked_shapes(self, shapes: Sequence[Sequence[int]]) -> list[Shape]:
        self._check_num_data(len(shapes))
        return [_blobs.checked_shape("a bottom's shape", shape) for shape in shapes]

    def _check_num_data(self, count: int) -> None:
        if count != self.num_data:
            raise self._spec.error(f"takes {self.num_data} bottom(s), got {count}")

    def build(self, *bottom_shapes: Sequence[int]) -> "CaffeOp":
        """Makes the blobs with Caffe's fillers, or checks those that it has. Returns ``self``.

        It raises as `infer_shapes` does, and ``CaffeError`` if its blobs do not fit the
        shapes, or new ones would be over a limit.

        Examples:
            >>> op = torchops.caffe.CaffeOp('type: "PReLU"').build((1, 3, 8, 8))
            >>> op.blobs[0].tolist()
            [0.25, 0.25, 0.25]
        """
        self._build(self._checked_shapes(bottom_shapes))
        return self

    def forward(self, *bottoms: Tensor) -> Any:
        tops = () if self._stopped or modes.is_recorded() else self._unchecked(bottoms)
        tops = tops or self._checked(bottoms)
        return tops[0] if self.num_out == 1 else tuple(tops)

    def _unchecked(self, bottoms: Tensors, more_blobs: Tensors = ()) -> Tensors:
        """The tops, if the layer may go first, as the checks can take longer than it. Or none."""
        if self._layer is None or not self._layer.refuses_misfits:
            return ()
        blobs = [*self._tensors(), *more_blobs]
        if not (len(bottoms) == self.num_data == 1 and _are_ready(bottoms[0], blobs)):
            return ()
        try:
            return self._layer.forward(bottoms, blobs, self._is_training())
        except (RuntimeError, ValueError, IndexError):
            self._accepted(bottoms)  # which names the cause, if that is the bottom
            raise

    def _checked(self, bottoms: Tensors) -> Tensors:
        bottoms = self._accepted(bottoms)
        if self._stopped:
            bottoms = [b.detach() if i in self._stopped else b for i, b in enumerate(bottoms)]
        if self._layer is None:
            return _registered.tops_of(self.module(*bottoms), self._spec, self.num_out)
        return self._layer.forward(bottoms, self._tensors(), self._is_training())

    def _is_training(self) -> bool:
        return self.training if self._fixed_mode is None else self._fixed_mode

    def _accepted(self, bottoms: Tensors) -> Tensors:
        """The bottoms, checked and cast. It builds the blobs, if it must."""
        self._check_num_data(len(bottoms))
        for index, bottom in enumerate(bottoms):
            check_tensor(f"bottom {index} of {self._spec}", bottom, BOTTOM_DTYPES)
        shapes = [tuple(bottom.shape) for bottom in bottoms]
        if modes.is_recorded() or any(isinstance(n, torch.SymInt) for s in shapes for n in s):
            if self._is_built():
                return self._cast(bottoms)
            if modes.is_exported() or not modes.is_compiled():
                raise RuntimeError(f"{self._spec} must be built before it is exported")
            return modes.uncompiled(self._accepted)(bottoms)  # type: ignore[no-any-return]
        self._build(shapes, bottoms[0] if bottoms else None)
        bottoms = self._cast(bottoms)
        if self._layer is not None and self._layer.blob_names:
            held, first = self._tensors()[0].dtype, self._layer.blob_names[0]
            for index, bottom in enumerate(bottoms):
                needed = wide(bottom.dtype) if first in self._layer.statistics else bottom.dtype
                is_free = index in self._layer.integer_bottoms or modes.autocasts(bottom)
                if needed != held and not is_free:
                    cause = f"must have its blobs' {held}, got {bottom.dtype}"
                    raise TypeError(f"bottom {index} of {self._spec} {cause}")
        return bottoms

    def _cast(self, bottoms: Tensors) -> Tensors:
        if self._layer is None or all(bottom.is_floating_point() for bottom in bottoms):
            return bottoms
        floats = [b for b in (*self._tensors(), *bottoms) if b.is_floating_point()]
        dtype = floats[0].dtype if floats else self._template.dtype
        keeps = self._layer.integer_bottoms
        pairs = [(b, b.is_floating_point() or i in keeps) for i, b in enumerate(bottoms)]
        return [bottom if stays else bottom.to(dtype) for bottom, stays in pairs]

    def extra_repr(self) -> str:
        shapes = [tuple(blob.shape) for blob in self.blobs]
        return f"{self._spec}" + (f", blobs={shapes}" if shapes else "")
