"""Which code serves a layer: a user's factory, or one of the built-in types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from torchops.caffe._errors import CaffeError, Shape
from torchops.caffe._fields import suggestion
from torchops.caffe._layers.base import BUILT_IN, Layer
from torchops.caffe._layers.regions import PYTHON_LAYERS
from torchops.caffe._spec import LayerSpec

Factory = Callable[[Mapping[str, Any], list[Shape]], nn.Module]
AnyFactory = TypeVar("AnyFactory", bound=Callable[..., nn.Module])

_FACTORIES: dict[str, Factory] = {}


def register_layer(type_name: str) -> Callable[[AnyFactory], AnyFactory]:
    """Decorates ``factory(spec, bottom_shapes) -> nn.Module``, which then serves a layer type.

    ``spec`` is the layer's text as a mapping: a block is a mapping, a field that occurs more than
    once is a list, and ``"bottom"`` and ``"top"`` are always lists. The module takes a tensor for
    each bottom, and returns a tensor or a tuple. Its blobs are its parameters and then its float
    buffers, in the order of their registration, unless it lists them itself as ``.blobs``.

    Args:
        type_name: the layer's ``type``. V1's ``MAT_WRITE`` also answers to ``"MatWrite"``, and a
            Python layer to ``"module.layer"`` or ``"layer"`` of its ``python_param``. A later
            factory replaces an earlier one or a built-in type, for layers made from then on.

    Raises:
        TypeError: ``type_name`` is not a string, or the factory cannot be called.

    Examples:
        >>> @torchops.caffe.register_layer("Magnify")
        ... def magnify(spec, bottom_shapes):
        ...     return torch.nn.Upsample(scale_factor=spec["magnify_param"].get("times", 1))
        >>> op = torchops.caffe.CaffeOp('type: "Magnify" magnify_param { times: 2 }')
        >>> op(torch.zeros(1, 3, 4, 4)).shape
        torch.Size([1, 3, 8, 8])
    """
    if not isinstance(type_name, str):
        raise TypeError(f"type_name must be a string, got {type(type_name).__name__}")

    def register(factory: AnyFactory) -> AnyFactory:
        if not callable(factory):
            raise TypeError(f"factory must be callable, got {type(factory).__name__}")
        _FACTORIES[type_name] = factory
        return factory

    return register


def _folded(name: str) -> str:
    """The same for a V1 enum and the string that replaced it."""
    return "softmaxwithloss" if name == "SOFTMAX_LOSS" else name.replace("_", "").lower()


def _look_up(spec: LayerSpec, known: Mapping[str, Any]) -> str | None:
    alike = (name for name in known if spec.type_is_enum and _folded(name) == _folded(spec.type))
    return spec.type if spec.type in known else next(alike, None)


def _python_names(spec: LayerSpec) -> list[str]:
    fields = spec.as_mapping().get("python_param") if spec.type == "Python" else None
    if not isinstance(fields, dict):
        return []
    return [f"{fields.get('module')}.{fields.get('layer')}", str(fields.get("layer"))]


def factory_for(spec: LayerSpec) -> Factory | None:
    names = [*_python_names(spec), _look_up(spec, _FACTORIES)]
    return next((_FACTORIES[name] for name in names if name in _FACTORIES), None)


def type_name(spec: LayerSpec) -> str:
    """In today's spelling, if it is built in."""
    return _look_up(spec, BUILT_IN) or spec.type


def built_in(spec: LayerSpec) -> type[Layer] | None:
    python = _python_names(spec)
    return PYTHON_LAYERS.get(python[0]) if python else BUILT_IN.get(type_name(spec))


def built_in_for(spec: LayerSpec) -> type[Layer] | None:
    """None also where a factory has replaced it."""
    return None if factory_for(spec) else built_in(spec)


def reads_data(spec: LayerSpec) -> bool:
    """Whether it is a data layer, of Caffe or a fork, that no code serves."""
    is_source = _folded(spec.type).endswith("data") and not spec.bottoms
    return is_source and not factory_for(spec) and not built_in(spec)


def unknown_types(specs: Sequence[LayerSpec], advice: str = "") -> CaffeError:
    by_type: dict[str, list[LayerSpec]] = {}
    for spec in specs:
        by_type.setdefault(" ".join([spec.type, *_python_names(spec)[:1]]), []).append(spec)
    listed = []
    for name, (first, *others) in by_type.items():
        more = f", and {len(others)} more" if others else ""
        listed.append(f"{name} (layer {first.name!r}, line {first.place.line}{more})")
    hint = suggestion(specs[0].type, BUILT_IN, 0.9) if len(by_type) == 1 else ""
    return specs[0].place.error(
        f"unknown layer type{'s' * (len(listed) > 1)}: {', '.join(listed)}. "
        f"Supply {'each' if len(listed) > 1 else 'it'} with torchops.caffe.register_layer"
        f"{advice}{hint}"
    )
