"""`CaffeNet` and `load`: a whole Caffe model as a Module."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchops._checks import check_choice, check_integer, check_number, check_path, check_tensor
from torchops.caffe import _binary, _blobs, _execute, _param_groups, _saving, _text, _weights
from torchops.caffe._assembly import assemble
from torchops.caffe._description import describe
from torchops.caffe._errors import brief
from torchops.caffe._graph import Graph
from torchops.caffe._layers.dtypes import wide
from torchops.caffe._layers.sources import DummyData
from torchops.caffe._names import respellings
from torchops.caffe._op import BOTTOM_DTYPES, CaffeOp
from torchops.caffe._registry import type_name
from torchops.caffe._spec import read_layer
from torchops.caffe._transform import transform

Path = str | os.PathLike[str]
Input = Tensor | None


def load(
    prototxt: Path,
    caffemodel: Path | None = None,
    *,
    phase: str = "test",
    crop: str | None = None,
    variables: Mapping[str, object] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    stages: Sequence[str] = (),
    level: int | None = None,
    outputs: Sequence[str] | None = None,
) -> "CaffeNet":
    """Reads a Caffe model, current or V1. Nothing in its files is ever executed.

    Args:
        prototxt: the path of the net's text.
        caffemodel: the path of its weights. Layers that it lacks are named in a warning and start
            from their fillers, as all do without it. One that lacks them all is refused.
        phase: ``"test"`` or ``"train"``. It chooses the layers, and the mode to start in.
        crop: what a Crop without ``crop_param`` means: ``"mainline"`` cuts at offset 0, and
            ``"derived"`` lines the pixels up, as the CRF-as-RNN and HED forks do. None is derived
            in a net with MultiStageMeanfield, and is refused in any other where the two differ.
        variables: values for the text's ``${NAME}`` and ``$NAME`` placeholders.
        input_shapes: shapes by blob name, for data layers, or in place of the declared ones.
        stages: the stages that ``include`` and ``exclude`` rules test, beside the text's own.
        level: the level that they test. None is the text's own.
        outputs: the blobs that a call returns. Only the layers and inputs that they need are
            built, so the others may be of unknown types. None is the whole net.

    Returns:
        A `CaffeNet` with all its blobs built.

    Raises:
        CaffeError: a file is malformed or over a limit, a layer type or field is unknown, the
            layers do not connect, a blob has the wrong shape, or ``crop`` must be given.
        TypeError, ValueError: another argument is wrong.
        OSError: a file cannot be opened.

    Examples:
        >>> import pathlib, tempfile
        >>> text = 'input: "data" input_shape { dim: [1, 2] } '
        >>> text += 'layer { type: "Softmax" bottom: "data" top: "prob" }'
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "deploy.prototxt")
        ...     _ = path.write_text(text)
        ...     net = torchops.caffe.load(path)
        >>> net(torch.zeros(1, 2))
        {'prob': tensor([[0.5000, 0.5000]])}
    """
    source = check_path("prototxt", prototxt)
    if "{" in source and not os.path.exists(source) and ("\n" in source or '"' in source):
        raise ValueError("prototxt must be a path, got a net's text; CaffeNet(text) takes that")
    options: dict[str, Any] = {"phase": phase, "crop": crop, "stages": stages, "level": level}
    options |= {"variables": variables, "input_shapes": input_shapes, "outputs": outputs}
    return CaffeNet(_text.read_text(source), caffemodel, **options)


def _checked_mapping(name: str, value: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping by name, got {type(value).__name__}")
    return value or {}


def _checked_names(name: str, value: Sequence[str]) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for item in names:
        if not isinstance(item, str):
            raise TypeError(f"{name} must be a sequence of strings, got {type(item).__name__}")
    return names


class CaffeNet(nn.Module):
    """A Caffe net as an ordinary Module. The constructor is `load` for text in a string.

    ``net(x)``, ``net(x, label)`` or ``net(data=x, label=y)`` returns ``{output name: tensor}``.
    The inputs may have any shapes that the weights fit, not only the declared ones. A call
    raises as `CaffeOp` does, and ``ValueError`` for a missing or unknown input.

    Attributes:
        layers: a ``ModuleDict`` of `CaffeOp` by layer name. In a key, characters other than
            letters, digits, ``/`` and ``-`` become ``_``, and a name that is taken, or is a
            keyword of Python, gets ``_2``.
        input_shapes: ``{name: shape}`` as declared or given, in the order of positional inputs.
        blob_shapes: the shape of every blob for those inputs.

    Examples:
        >>> net = torchops.caffe.CaffeNet(
        ...     'layer { type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }'
        ...     'layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"'
        ...     "        convolution_param { num_output: 4 kernel_size: 3 } }"
        ...     'layer { name: "prob" type: "Softmax" bottom: "conv" top: "prob" }'
        ... )
        >>> net(torch.randn(2, 3, 16, 12))["prob"].shape, list(net.state_dict())
        (torch.Size([2, 4, 14, 10]), ['layers.conv.weight', 'layers.conv.bias'])
    """

    def __init__(
        self,
        prototxt: str,
        caffemodel: Path | None = None,
        *,
        phase: str = "test",
        crop: str | None = None,
        variables: Mapping[str, object] | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        stages: Sequence[str] = (),
        level: int | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(prototxt, str):
            got = type(prototxt).__name__
            raise TypeError(f"prototxt must be a net's text, got {got}; load() takes a path")
        is_read = isinstance(prototxt, _text.FileText)
        source = getattr(prototxt, "path", "<text>")
        if not is_read and "{" not in prototxt and os.path.isfile(prototxt):
            raise ValueError(f"prototxt must be text, got the path {prototxt!r}; use load()")
        super().__init__()
        phase = phase.lower() if isinstance(phase, str) else phase
        check_choice("phase", phase, ("test", "train"))
        check_choice("crop", "mainline" if crop is None else crop, ("mainline", "derived"))
        shapes = _checked_mapping("input_shapes", input_shapes).items()
        given = {key: _blobs.checked_shape(f"input_shapes[{key!r}]", dims) for key, dims in shapes}
        level = None if level is None else check_integer("level", level)
        message = _text.parse(prototxt, source, _checked_mapping("variables", variables))
        stages = _checked_names("stages", stages)
        wanted = () if outputs is None else _checked_names("outputs", outputs)
        self._outputs = list(dict.fromkeys(wanted))
        if outputs is not None and not self._outputs:
            raise ValueError("outputs must name a blob, or be None for the whole net")
        description = describe(message, source, phase, stages, level, given, self._outputs)
        with contextlib.ExitStack() as stack:
            reader, stored = None, {}
            if caffemodel is not None:
                path = check_path("caffemodel", caffemodel)
                reader = _binary.Reader(stack.enter_context(open(path, "rb")), path)
                stored = _weights.stored_in(reader)
            assembly = assemble(description, crop, stored)
            self._shared = _weights.shared_blobs(assembly.ops, assembly.needs)
            lacking = _weights.fill(assembly.ops, assembly.needs, self._shared, reader, stored)

        self.name = description.name
        self.layers = nn.ModuleDict(assembly.ops)
        # A layer that is put in another's place, and has no name, answers to that one's.
        self._names_in_text = {key: op._spec.name for key, op in assembly.ops.items()}
        self.blob_shapes = assembly.blob_shapes
        # DummyData fills its own tops, unless they are given.
        generators = [op for op in assembly.ops.values() if isinstance(op._layer, DummyData)]
        optional = {top: self.blob_shapes[top] for op in generators for top in op._spec.tops}
        self.input_shapes = description.input_shapes | optional
        self._inputs, self._wiring = list(description.input_shapes), assembly.wiring
        whole_path = os.path.abspath(source) if is_read else source
        # Each data layer's file, and its text on its own line, since a pickle holds no spec.
        self._data_layers = {
            top: (whole_path, "\n" * (spec.place.line - 1) + spec.text())
            for top, spec in description.data_layers.items()
        }
        # A state_dict may have these keys as they were before.
        self._respelled: dict[str, str] = {}
        self._derive()
        self.train(phase == "train")
        if lacking:
            remark = f"{path} has no weights for {lacking}, so fillers gave them theirs"
            warnings.warn(brief(remark), stacklevel=3 if is_read else 2)

    def _derive(self) -> None:
        if new := respellings(list(self.layers)):
            self._respelled = self._respelled | new
            layers = {new.get(key, key): layer for key, layer in self.layers.items()}
            self.layers.clear()
            self.layers.update(layers)
            self._names_in_text = {new.get(k, k): name for k, name in self._names_in_text.items()}
            self._wiring = [(new.get(wire[0], wire[0]), *wire[1:]) for wire in self._wiring]
            self._shared = [[(new.get(k, k), i) for k, i in uses] for uses in self._shared]
        self._graph = Graph(self._inputs, self._wiring, self._outputs)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k != "_graph"}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_respelled": {}, "_outputs": [], "_data_layers": None} | state)  # type: ignore[no-untyped-call]
        self._derive()

    @property
    def output_names(self) -> list[str]:
        """``outputs``; or, sorted as in Caffe, the blobs that no layer reads and the losses."""
        return list(self._graph.outputs)

    @property
    def loss_weights(self) -> dict[str, float]:
        """Each output's weight in Caffe's objective, where that is not 0."""
        return dict(self._graph.loss_weights)

    @property
    def params(self) -> dict[str, list[Tensor]]:
        """The live blobs of each layer that has any, by its name in the text, as in pycaffe."""
        return {name: blobs for name, op in self._named_ops() if (blobs := op.blobs)}

    def _named_ops(self) -> Iterator[tuple[str, CaffeOp]]:
        for key, layer in self.layers.items():
            if isinstance(layer, CaffeOp):
                yield layer._spec.name or self._names_in_text.get(key, ""), layer

    def forward(
        self, input: Input = None, label: Input = None, /, *more: Tensor, **named: Tensor
    ) -> dict[str, Tensor]:
        # The first two have names so that torch.export's dynamic_shapes can be a flat tuple.
        names = list(self.input_shapes)
        for index, tensor in enumerate((input, label, *more)):
            if tensor is None:
                continue
            if index >= len(names):
                cause = f"the net takes the input(s) {names}, got {index + 1} or more"
                raise TypeError(brief(cause))
            if names[index] in named:
                raise TypeError(f"the input {names[index]!r} is given twice")
            named[names[index]] = tensor
        return self.run(named)

    def run(
        self, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        """Computes the blobs named in ``outputs``, running only the layers that they depend on.

        Both may name inner blobs. Where layers work in place, a name means the last of its
        values, except that a net's input is given as the first.

        Returns:
            ``{name: tensor}`` for ``outputs``, which are `output_names` by default.

        Raises:
            ValueError: a name is not a blob's, an input that is needed is missing, or the net
                ends in Silence and ``outputs`` is not given.
            CaffeError, TypeError, IndexError: as a call of `CaffeOp` does.

        Examples:
            >>> net = torchops.caffe.CaffeNet(
            ...     'input: "data" input_shape { dim: [1, 2] }'
            ...     'layer { type: "ReLU" bottom: "data" top: "score" }'
            ...     'layer { type: "Softmax" bottom: "score" top: "prob" }'
            ... )
            >>> net.run({"data": torch.tensor([[-1.0, 2.0]])}, ["score"])
            {'score': tensor([[0., 2.]])}
        """
        names = tuple(inputs if type(inputs) is dict else _checked_mapping("inputs", inputs))
        wanted = None if outputs is None else _checked_names("outputs", outputs)
        plan = self._graph.whole
        if plan is None or wanted is not None or names != self._graph.inputs:
            plan = self._graph.plan(names, wanted)
        values: list[Any] = [None] * self._graph.num_slots
        for name, slot in zip(names, plan.given, strict=True):
            values[slot] = inputs[name]
            if not isinstance(values[slot], Tensor):
                check_tensor(f"the input {name!r}", values[slot])
        _execute.run(plan, self.layers, values)
        return {name: values[slot] for name, slot in plan.wanted.items()}

    def preprocess(self, images: Tensor, name: str | None = None) -> Tensor:
        """A data layer's top for ``images``: its ``transform_param``'s mean, crop and scale.

        In training each image gets a random crop and mirror, and otherwise the central crop.

        Args:
            images: ``(N, C, H, W)``, as Caffe decodes them: usually BGR, from 0 to 255. Integers
                become the net's float type.
            name: the layer's first top. None is the only data layer's.

        Raises:
            CaffeError: the images do not fit the layer, or its mean file or a field is unusable.
            TypeError, ValueError: an argument is wrong, or the net has no such data layer.

        Examples:
            >>> text = 'layer { type: "Data" top: "x" transform_param { mean_value: 9 scale: 2 } }'
            >>> net = torchops.caffe.CaffeNet(text, input_shapes={"x": (1, 1, 1, 2)})
            >>> net.preprocess(torch.tensor([[[[8, 12]]]], dtype=torch.uint8))
            tensor([[[[-2.,  6.]]]])
        """
        check_tensor("images", images, BOTTOM_DTYPES)
        if images.dim() != 4 or 0 in images.shape[1:]:
            raise ValueError(f"images must have shape (N, C, H, W), got {tuple(images.shape)}")
        if self._data_layers is None:
            raise ValueError("0.2.0 pickled this net without its transform_param; load it anew")
        tops = list(self._data_layers)
        if not tops:
            raise ValueError("the net has no data layer, whose transform_param preprocess applies")
        check_choice("name", tops[0] if name is None and len(tops) == 1 else name, tops)
        source, text = self._data_layers[name or tops[0]]
        like = images if images.is_floating_point() else next(self.parameters(), torch.empty(0))
        wide_images = images.to(wide(like.dtype))
        return transform(read_layer(text, source), wide_images, self.training).to(like.dtype)

    def total_loss(self, outputs: Mapping[str, Tensor]) -> Tensor:
        """Caffe's objective, a scalar: a call's ``outputs``, summed with `loss_weights`.

        Raises:
            ValueError: the net has no loss, or ``outputs`` lacks one.

        Examples:
            >>> net = torchops.caffe.CaffeNet(
            ...     'input: "data" input_shape { dim: [1, 2] }'
            ...     'layer { type: "AbsVal" bottom: "data" top: "size" loss_weight: 0.5 }'
            ... )
            >>> net.total_loss(net(torch.tensor([[-1.0, 2.0]])))
            tensor(1.5000)
        """
        weights, outputs = self._graph.loss_weights, _checked_mapping("outputs", outputs)
        if not weights or any(name not in outputs for name in weights):
            raise ValueError(brief(f"the net's losses are {list(weights)}, got {list(outputs)}"))
        terms = [outputs[name].sum() * weight for name, weight in weights.items()]
        return sum(terms[1:], terms[0])

    def param_groups(self, lr: float, weight_decay: float = 0.0) -> list[dict[str, Any]]:
        """An optimizer's groups, with the text's ``lr_mult`` and ``decay_mult`` applied.

        Raises:
            TypeError: ``lr`` or ``weight_decay`` is not a number.

        Examples:
            >>> net = torchops.caffe.CaffeNet(
            ...     'input: "data" input_shape { dim: [1, 2] }'
            ...     'layer { type: "Bias" bottom: "data" top: "sum" param { lr_mult: 2 } }'
            ... )
            >>> torch.optim.SGD(net.param_groups(lr=0.1)).param_groups[0].get("lr")
            0.2
        """
        rates = check_number("lr", lr), check_number("weight_decay", weight_decay)
        ops = [op for _, op in self._named_ops()]
        return _param_groups.param_groups(ops, self.parameters(), *rates)

    def save_caffemodel(self, path: Path) -> None:
        """Writes the blobs as float32, for Caffe, OpenCV or `load` to read with the text.

        Raises:
            ValueError: a layer has been replaced by an unbuilt one, or by another kind of Module
                that has weights; or a hook other than pruning's computes a blob.
            OSError: the file cannot be written, is read-only, or is not a regular file. An older
                one then stays as it was; otherwise it passes on its permissions.
        """
        for key, layer in self.layers.items():
            if not isinstance(layer, CaffeOp) and layer.state_dict():
                raise ValueError(f"layers[{key!r}] has weights, but is not a CaffeOp")
        layers = [(key, type_name(op._spec), _weights.to_save(op)) for key, op in self._named_ops()]
        _saving.save(check_path("path", path), layers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Torch moves a buffer once for each module that holds it, which would end the sharing.
        layers, tied = dict(self.layers.items()), []
        for uses in self._shared:
            places = _weights.holders(layers, uses)
            tied += [(places[0], p) for p in places[1:] if getattr(*p) is getattr(*places[0])]
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for owner, place in tied:
            setattr(*place, getattr(*owner))
        return self

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
    ) -> None:
        layers = f"{prefix}layers."
        for path in [path for path in state if self._respelled and path.startswith(layers)]:
            key, _, blob = path.removeprefix(layers).partition(".")
            if key in self._respelled:
                state[f"{layers}{self._respelled[key]}.{blob}"] = state.pop(path)
        if self._shared and metadata.get("assign_to_params_buffers"):
            _weights.tie_entries(state, self.state_dict(prefix=prefix, keep_vars=True))
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        return f"inputs={self.input_shapes}, outputs={self.output_names}"
