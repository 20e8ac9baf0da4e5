"""`CaffeOp`: one Caffe layer as a Module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchops._checks import FLOAT_DTYPES, INTEGER_DTYPES, check_integer, check_tensor
from torchops._harness import modes, private
from torchops.caffe import _blobs, _placeholders, _registered, _registry
from torchops.caffe._blobs import InferredShapes
from torchops.caffe._errors import Shape
from torchops.caffe._fillers import Filler
from torchops.caffe._layers.base import BUILT_IN, Layer, wide
from torchops.caffe._layers.sources import Input
from torchops.caffe._spec import LayerSpec, read_layer
from torchops.caffe._text import unparse

_BOTTOM_DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES, torch.bool)
# Rebuilt from the text, so that a pickle names no private class.
_DERIVED = ("_spec", "_layer", "_factory", "_names", "_stopped", "_fixed_mode", "_checked")


def _count(spec: LayerSpec, name: str, given: int | None, in_text: int, default: int) -> int:
    if given is None:
        return in_text or default
    if check_integer(name, given) < 0:
        raise ValueError(f"{name} must not be negative, got {given}")
    if in_text not in (0, given):
        raise spec.error(f"{name} is {given}, but the text has {in_text}")
    return int(given)


def tensors_named(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """`getattr` for each, less the failed lookup that it makes before trying the parameters."""
    own = private.parameter_table(module)
    return [own[name] if name in own else getattr(module, name) for name in names]


class CaffeOp(nn.Module):
    """A Caffe layer, from its text. ``op(*bottoms)`` gives its top, or a tuple of several.

    The blobs depend on the bottoms' shapes, so they are made by :meth:`build`, by the first call,
    or by ``load_state_dict``. Until then they are uninitialized parameters, as in a lazy module,
    and an optimizer may already hold them. Only a registered layer must be built before that.
    ``.train()`` and ``.eval()`` are Caffe's phases.

    Args:
        prototxt: the layer's text, with or without ``layer { }`` around it.
        num_data, num_weight, num_out: the numbers of bottoms, blobs and tops. None takes them
            from the text; where that names no bottoms or tops, there is one.

    Raises:
        CaffeError: the text is malformed, has an unknown type or field, or contradicts a count.
            A call raises it for bottoms of the wrong number or shape.
        TypeError: in a call, a bottom is not a tensor, or not of the blobs' float type.
        IndexError: in a call, a label or an index is out of range.

    Example:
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
        self._constants: list[str] = []
        # The shapes of blobs that are shared with a layer which lays them out otherwise.
        self._views: dict[str, Shape] = {}
        # Until a registered layer is built: the state that it has been asked to load.
        self._pending: dict[str, Tensor] = {}
        # Follows `.to()`, for the blobs that are yet to be made.
        self._template = torch.empty(0)
        self._derive(spec)
        if self._layer is None:
            self.register_module("module", None)
        else:
            self._declare(self._layer)
        if isinstance(prototxt, str):  # A net passes specs, and builds their layers at once.
            self._hold_places()

    def _derive(self, spec: LayerSpec) -> None:
        self._spec = spec
        self._layer: Layer | None = None
        self._factory = _registry.factory_for(spec)
        self._names: tuple[str, ...] = ()
        if not self._is_registered:
            kind = BUILT_IN[_registry.built_in_name(spec) or ""]
            self._layer = kind(spec, self.num_data, self.num_out)
            self._names = (*self._layer.blob_names, *self._constants)
        flags = spec.common.propagate_down
        if len(flags) not in (0, self.num_data):
            raise spec.error(f"has {len(flags)} propagate_down for {self.num_data} bottom(s)")
        self._stopped = {index for index, flag in enumerate(flags) if not flag}
        self._fixed_mode = None if spec.common.phase is None else spec.common.phase == "TRAIN"
        self._checked: list[tuple[torch.Size, torch.dtype]] | None = None

    def _declare(self, layer: Layer) -> None:
        self._check_num_weight(len(layer.blob_names))
        register = self.register_buffer if layer.keeps_statistics else self.register_parameter
        for name in layer.blob_names:
            register(name, None)
        for name, constant in layer.constants().items():
            self.register_buffer(name, constant.to(self._template), persistent=constant.numel() > 0)
            self._constants.append(name)
            self._names += (name,)

    def _hold_places(self) -> None:
        if self._layer is None:
            if not (self._is_built() or self._num_weight == 0):
                self.unbuilt = _placeholders.stand_in(getattr(self, "unbuilt", None))
        elif not self._layer.keeps_statistics:
            for index, name in enumerate(self._layer.blob_names):
                if getattr(self, name) is None:
                    learns = self._spec.param(index).lr_mult != 0
                    setattr(self, name, _placeholders.uninitialized(learns))

    def _check_num_weight(self, count: int) -> None:
        if self._num_weight not in (None, count):
            raise self._spec.error(f"num_weight is {self._num_weight}, but it has {count} blob(s)")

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
        return f"layer {{ {unparse(self._spec.message)} }}"

    @property
    def blobs(self) -> list[Tensor]:
        """The live tensors, in Caffe's order and shapes; none until it is built."""
        if not self._is_built():
            return []
        if self._layer is None:
            return _registered.blobs_of(self.get_submodule("module"))
        return self._tensors()[: len(self._layer.blob_names)]

    def _tensors(self) -> list[Tensor]:
        tensors = tensors_named(self, self._names)
        if self._views:
            pairs = zip(self._names, tensors, strict=True)
            return [t.reshape(self._views[n]) if n in self._views else t for n, t in pairs]
        return tensors

    def _is_built(self) -> bool:
        names = ("module",) if self._layer is None else self._names
        held = tensors_named(self, names)
        return not any(blob is None or isinstance(blob, nn.UninitializedParameter) for blob in held)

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
        if self._is_built():
            return _registered.shapes_of(self.get_submodule("module"), *trial)
        return _registered.shapes_without_building(self._factory, *trial)

    def _checked_shapes(self, shapes: Sequence[Sequence[int]]) -> list[Shape]:
        checked = [_blobs.checked_shape("a bottom's shape", shape) for shape in shapes]
        self._check_num_data(len(shapes))
        return checked

    def _check_num_data(self, count: int) -> None:
        if count != self.num_data:
            raise self._spec.error(f"takes {self.num_data} bottom(s), got {count}")

    def build(self, *bottom_shapes: Sequence[int]) -> "CaffeOp":
        """Makes the blobs with Caffe's fillers, or checks those that it has. Returns ``self``.

        It raises as :meth:`infer_shapes` does, and ``CaffeError`` if its blobs do not fit the
        shapes, or new ones would be over a limit.

        Example:
            >>> op = torchops.caffe.CaffeOp('type: "PReLU"').build((1, 3, 8, 8))
            >>> op.blobs[0].tolist()
            [0.25, 0.25, 0.25]
        """
        self._build(self._checked_shapes(bottom_shapes), self._template)
        return self

    def _build(
        self, shapes: list[Shape], like: Tensor, fillers: Sequence[Filler] | None = None
    ) -> None:
        """`like` has the dtype and device of new blobs, and `fillers` replace the text's."""
        if self._layer is None:
            if not self._is_built():
                with torch.inference_mode(False), torch.no_grad():
                    self._build_module(shapes, like)
            return
        wanted, tops = _blobs.shapes_of(self._layer, shapes)
        _blobs.check_growth(self._spec, shapes, tops)
        if not self._is_built():
            _blobs.check_limits(self._spec, wanted)
            fillers = fillers or _blobs.fillers_in_text(self._spec, wanted)
            fillers = fillers or [blob.filler for blob in self._layer.blobs(shapes)]
            self._create(wanted, fillers, like)
        held = [tuple(blob.shape) for blob in self._tensors()[: len(wanted)]]
        if held != wanted:
            cause = f"bottoms of shape {shapes} need blobs of shape {wanted}"
            raise self._spec.error(f"{cause}, but it has {held}")

    def _create(self, shapes: Sequence[Shape], fillers: Sequence[Filler], like: Tensor) -> None:
        assert self._layer is not None
        is_statistic = self._layer.keeps_statistics
        dtype = wide(like.dtype) if is_statistic else like.dtype
        with torch.inference_mode(False), torch.no_grad():
            pairs = zip(shapes, fillers, strict=False)
            blobs = [_blobs.filled(shape, fill, dtype, like.device) for shape, fill in pairs]
            for index, (name, blob) in enumerate(zip(self._layer.blob_names, blobs, strict=True)):
                held = getattr(self, name)  # One that the user has assigned stays.
                if held is None:
                    learns = self._spec.param(index).lr_mult != 0
                    setattr(self, name, blob if is_statistic else nn.Parameter(blob, learns))
                elif isinstance(held, nn.UninitializedParameter):
                    _placeholders.materialize(held, blob)

    def _build_module(self, shapes: list[Shape], like: Tensor) -> None:
        module = _registered.made_by(self._factory, self._spec, shapes)
        blobs = _registered.blobs_of(module.to(like).train(self.training))
        self._check_num_weight(len(blobs))
        _registered.follow_text(self._spec, blobs)
        if self._pending:
            module.load_state_dict(self._pending)
        self.module, self._pending = module, {}
        if hasattr(self, "unbuilt"):
            if not self.unbuilt.requires_grad:
                module.requires_grad_(False)
            if any(parameter.requires_grad for parameter in module.parameters()):
                self.unbuilt.complaint = (
                    f"{self._spec} is registered, so it had no parameters to give before it was "
                    "built; call its build(), or call it once, before making the optimizer"
                )
            del self.unbuilt

    def forward(self, *bottoms: Tensor) -> Any:
        self._check_num_data(len(bottoms))
        for index, bottom in enumerate(bottoms):
            if not isinstance(bottom, Tensor):
                check_tensor(f"bottom {index} of {self._spec}", bottom)
        tops = self._compute(self._cast(bottoms) if modes.is_recorded() else self._ready(bottoms))
        return tops[0] if self.num_out == 1 else tuple(tops)

    def _ready(self, bottoms: Sequence[Tensor]) -> Sequence[Tensor]:
        """The bottoms, checked and cast. Those like the last call's need neither."""
        signature = [(bottom.shape, bottom.dtype) for bottom in bottoms]
        if signature == self._checked:
            return bottoms
        for index, bottom in enumerate(bottoms):
            check_tensor(f"bottom {index} of {self._spec}", bottom, _BOTTOM_DTYPES)
        shapes = [tuple(bottom.shape) for bottom in bottoms]
        if any(isinstance(size, torch.SymInt) for shape in shapes for size in shape):
            return self._cast(bottoms)
        self._build(shapes, self._like(bottoms[0]) if bottoms else self._template)
        cast = self._cast(bottoms)
        self._check_dtype(cast)
        if all(new is old for new, old in zip(cast, bottoms, strict=True)):
            self._checked = signature
        return cast

    def _like(self, tensor: Tensor) -> Tensor:
        """New blobs take the tensor's float type, unless the module itself has been given one."""
        follows = self._template.dtype == torch.get_default_dtype() and tensor.is_floating_point()
        dtype = tensor.dtype if follows and not modes.autocasts(tensor) else self._template.dtype
        return torch.empty(0, dtype=dtype, device=tensor.device)

    def _cast(self, bottoms: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._is_built():
            if modes.is_exported():
                raise RuntimeError(f"{self._spec} must be built before it is exported")
            return modes.uncompiled(self._ready)(bottoms)  # type: ignore[no-any-return]
        if self._layer is None:
            return bottoms
        floats = [b for b in (*self._tensors(), *bottoms) if b.is_floating_point()]
        dtype = floats[0].dtype if floats else self._template.dtype
        keeps = self._layer.integer_bottoms
        return [
            b if b.is_floating_point() or i in keeps else b.to(dtype) for i, b in enumerate(bottoms)
        ]

    def _check_dtype(self, bottoms: Sequence[Tensor]) -> None:
        layer = self._layer
        if layer is None or not layer.blob_names:
            return
        held = self.blobs[0].dtype
        for index, bottom in enumerate(bottoms):
            needed = wide(bottom.dtype) if layer.keeps_statistics else bottom.dtype
            if needed != held and not (index in layer.integer_bottoms or modes.autocasts(bottom)):
                cause = f"must have its blobs' {held}, got {bottom.dtype}"
                raise TypeError(f"bottom {index} of {self._spec} {cause}")

    def _compute(self, bottoms: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._stopped:
            bottoms = [b.detach() if i in self._stopped else b for i, b in enumerate(bottoms)]
        if self._layer is None:
            return _registered.tops_of(self.module(*bottoms), self._spec, self.num_out)
        return self._layer.forward(bottoms, self._tensors(), self._is_training())

    def _is_training(self) -> bool:
        return self.training if self._fixed_mode is None else self._fixed_mode

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def never_to_half(tensor: Tensor) -> Tensor:
            # BatchNorm's sums are a thousand times its statistics, which overflows float16.
            moved = fn(tensor)
            is_half = moved.dtype != wide(moved.dtype)
            return tensor.to(moved.device, torch.float32) if is_half else moved

        self._template, self._checked = fn(self._template), None
        is_statistic = self._layer is not None and self._layer.keeps_statistics
        with _placeholders.hidden(self):
            return super()._apply(never_to_half if is_statistic else fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        with _placeholders.hidden(self):
            super()._save_to_state_dict(state, prefix, keep_vars)
        state.update({f"{prefix}module.{key}": value for key, value in self._pending.items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, *reports: Any
    ) -> None:
        self._checked = None
        if not self._is_built():
            state = self._adopt(state, prefix, "version" in metadata, missing=reports[0])
        with _placeholders.hidden(self):
            super()._load_from_state_dict(state, prefix, metadata, strict, *reports)

    def _adopt(
        self, state: Mapping[str, Any], prefix: str, was_saved: bool, missing: list[str]
    ) -> dict[str, Any]:
        """Takes the blobs' shapes from a state_dict. Returns what is left to load as usual.

        `was_saved` tells whether the state's source had a module in this place.
        """
        if self._layer is None:
            inner = f"{prefix}module."
            own = {key: value for key, value in state.items() if key.startswith(inner)}
            self._pending = {k.removeprefix(inner): v.detach().clone() for k, v in own.items()}
            return {key: value for key, value in state.items() if key not in own}
        keys = [prefix + name for name in self._layer.blob_names]
        absent = [key for key in keys if not isinstance(state.get(key), Tensor)]
        if not absent:
            like = self._like(state[keys[0]]).to(self._template.device)
            self._create([state[key].shape for key in keys], [Tensor.zero_] * len(keys), like)
        elif not (was_saved and absent == keys):  # which is the state of another unbuilt layer
            missing += absent
        return dict(state)

    def extra_repr(self) -> str:
        shapes = [tuple(blob.shape) for blob in self.blobs]
        return f"{self._spec}" + (f", blobs={shapes}" if shapes else "")
