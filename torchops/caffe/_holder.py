"""A Module that holds a layer's blobs, which cannot be made until the bottoms are known."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchops._harness import modes, private
from torchops.caffe import _blobs, _registered
from torchops.caffe._errors import Shape
from torchops.caffe._fillers import Filler
from torchops.caffe._layers.base import Layer
from torchops.caffe._layers.dtypes import wide
from torchops.caffe._registry import Factory
from torchops.caffe._spec import LayerSpec


class StandIn(nn.Parameter):
    """Empty, in place of a registered layer's parameters, whose number only its factory knows.

    It cannot become them, so an optimizer that still holds it afterwards is told at its next step.
    """

    complaint = ""

    @property
    def grad(self) -> None:  # type: ignore[override]
        if self.complaint:
            raise RuntimeError(self.complaint)


class BlobHolder(nn.Module):
    """A built-in layer's blobs are its own tensors, and a registered one's are its `module`'s."""

    _spec: LayerSpec
    _layer: Layer | None
    _factory: Factory | None
    _num_weight: int | None
    module: Any
    # Of a built-in layer's blobs, and then of its constants.
    _names: tuple[str, ...]

    def __init__(self) -> None:
        super().__init__()
        self._constants: list[str] = []
        # The shapes of blobs that are shared with a layer which lays them out otherwise.
        self._views: dict[str, Shape] = {}
        # Until a registered layer is built: the state that it has been asked to load.
        self._pending: dict[str, Tensor] = {}
        # Follows `.to()`, for the blobs that are yet to be made.
        self._template = torch.empty(0)

    def _declare(self) -> None:
        if self._layer is None:
            return self.register_module("module", None)
        self._check_num_weight(len(self._layer.blob_names))
        for name in self._layer.blob_names:
            is_buffer = name in self._layer.statistics
            (self.register_buffer if is_buffer else self.register_parameter)(name, None)
        for name, constant in self._layer.constants().items():
            self.register_buffer(name, constant.to(self._template), persistent=constant.numel() > 0)
            self._constants.append(name)
            self._names += (name,)

    def _check_num_weight(self, count: int) -> None:
        if self._num_weight not in (None, count):
            raise self._spec.error(f"num_weight is {self._num_weight}, but it has {count} blob(s)")

    @torch.inference_mode(False)
    def _hold_places(self) -> None:
        """For an optimizer made first. On the CPU, as nothing leaves the meta device in place."""
        if self._layer is not None:
            for index, name in enumerate(self._layer.blob_names):
                if getattr(self, name) is None and name not in self._layer.statistics:
                    learns = self._layer.learns(index)
                    setattr(self, name, nn.UninitializedParameter(learns, "cpu"))  # type: ignore[arg-type]
        elif hasattr(self, "unbuilt"):  # a pickle's plain Parameter, which its optimizer may hold
            self.unbuilt.__class__ = StandIn
        elif not (self._is_built() or self._num_weight == 0):
            self.unbuilt: StandIn = StandIn(torch.empty(0, device="cpu"))

    @contextlib.contextmanager
    def _without_placeholders(self) -> Iterator[None]:
        """They have nothing to move, save or load."""
        own = self.named_parameters(recurse=False, remove_duplicate=False)
        held = {name: p for name, p in own if isinstance(p, (nn.UninitializedParameter, StandIn))}
        for name in held:
            setattr(self, name, None)
        try:
            yield
        finally:
            for name, placeholder in held.items():
                setattr(self, name, placeholder)

    def _tensors(self) -> list[Tensor]:
        own = private.parameter_table(self)  # `getattr` would look everywhere else first
        tensors = [own[name] if name in own else getattr(self, name) for name in self._names]
        if self._views:
            pairs = zip(self._names, tensors, strict=True)
            return [t.reshape(self._views[n]) if n in self._views else t for n, t in pairs]
        return tensors

    def _is_built(self) -> bool:
        held: Sequence[object] = [self.module] if self._layer is None else self._tensors()
        return not any(blob is None or isinstance(blob, nn.UninitializedParameter) for blob in held)

    def _like(self, tensor: Tensor) -> Tensor:
        """New blobs take the tensor's float type, unless the module itself has been given one."""
        follows = self._template.dtype == torch.get_default_dtype() and tensor.is_floating_point()
        dtype = tensor.dtype if follows and not modes.autocasts(tensor) else self._template.dtype
        return torch.empty(0, dtype=dtype, device=tensor.device)

    def _build(
        self, shapes: list[Shape], bottom: Tensor | None = None, fillers: Sequence[Filler] = ()
    ) -> None:
        """Makes the blobs, or checks them. New ones follow `bottom`, and may have other fillers."""
        like = self._template if bottom is None or self._is_built() else self._like(bottom)
        if self._layer is None:
            return None if self._is_built() else self._build_module(shapes, like)
        wanted, tops = _blobs.shapes_of(self._layer, shapes)
        _blobs.check_growth(self._spec, shapes, tops)
        if not self._is_built():
            _blobs.check_limits(self._spec, wanted)
            fillers = fillers or _blobs.fillers_in_text(self._spec, wanted)
            self._create(wanted, fillers or [fill for _, fill in self._layer.blobs(shapes)], like)
        held = [tuple(blob.shape) for blob in self._tensors()[: len(wanted)]]
        if held != wanted:
            cause = f"bottoms of shape {shapes} need blobs of shape {wanted}"
            raise self._spec.error(f"{cause}, but it has {held}")

    @torch.inference_mode(False)
    @torch.no_grad()
    def _create(self, shapes: Sequence[Shape], fillers: Sequence[Filler], like: Tensor) -> None:
        assert self._layer is not None
        blobs = [like.new_empty(shape, dtype=wide(like.dtype)) for shape in shapes]
        for blob, fill in zip(blobs, fillers, strict=False):
            fill(blob)
        for index, (name, blob) in enumerate(zip(self._layer.blob_names, blobs, strict=True)):
            held, is_buffer = getattr(self, name), name in self._layer.statistics
            blob = blob if is_buffer else nn.Parameter(blob.to(like), self._layer.learns(index))
            if held is None:
                setattr(self, name, blob)
            elif not isinstance(held, nn.UninitializedParameter):
                continue  # The user has assigned it.
            elif blob.is_cpu or blob.is_cuda:
                held.materialize((0,))
                held.data = blob
            else:  # `data` cannot be assigned a tensor of every device
                torch.utils.swap_tensors(held, blob.requires_grad_(held.requires_grad))

    @torch.inference_mode(False)
    @torch.no_grad()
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        statistics = [getattr(self, name) for name in self._layer.statistics] if self._layer else []

        def moved(tensor: Tensor) -> Tensor:
            # BatchNorm's sums are a thousand times its statistics, which overflows float16.
            new = fn(tensor)
            stays_wide = new.dtype != wide(new.dtype) and any(tensor is s for s in statistics)
            return tensor.to(new.device, torch.float32) if stays_wide else new

        self._template = fn(self._template)
        with self._without_placeholders():
            return super()._apply(moved, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        with self._without_placeholders():
            super()._save_to_state_dict(state, prefix, keep_vars)
        state.update({f"{prefix}module.{key}": value for key, value in self._pending.items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, *reports: Any
    ) -> None:
        if not self._is_built():
            state = self._adopt(state, prefix, "version" in metadata, missing=reports[0])
        with self._without_placeholders():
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
