"""What a built-in layer type is: tables of fields, a rule for shapes, and a function."""

from collections.abc import Container, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from torchops.caffe._errors import Shape
from torchops.caffe._fields import Options, Table, block, ignored, read
from torchops.caffe._fillers import Filler
from torchops.caffe._layers.checks import MANY, Checks, Shapes
from torchops.caffe._spec import COMMON, LayerSpec

Tensors = Sequence[Tensor]
Blob = tuple[Shape, Filler]
ALL = range(MANY)

BUILT_IN: dict[str, "type[Layer]"] = {}
# Caffe lets any layer carry any type's block, so one table holds them all.
_BLOCKS = {
    **ignored("transform_param data_param image_data_param hdf5_data_param hdf5_output_param"),
    **ignored("window_data_param annotated_data_param python_param"),
}


class Window(NamedTuple):
    """Along one axis, pixel i of a top lies at `stride * i + centre` in the first bottom."""

    stride: float
    centre: float


class Layer(Checks):
    """A subclass serves the type of its own name, unless that starts with an underscore.

    Its attributes `*_param` are the tables of its blocks, and the first is read into `options`.
    It holds no weights: `CaffeOp` keeps those, and passes them to `forward`.
    """

    blocks: ClassVar[Table] = {}
    required_fields: ClassVar[Sequence[str]] = ()
    # The least and the most that it takes.
    bottom_counts: tuple[int, int] = (1, 1)
    top_counts: tuple[int, int] = (1, 1)
    least_axes = 0
    # They are the `state_dict`'s keys, so they never change.
    blob_names: tuple[str, ...] = ()
    # Those of them that are buffers, of at least float32.
    statistics: tuple[str, ...] = ()
    # Whether stored blobs must have their shapes, and not only as many values.
    strict_dim = True
    # The bottoms that may stay integers. Others are cast to float, as all are in Caffe.
    integer_bottoms: Container[int] = ()
    # Whether its tops lie on the first bottom's grid of pixels.
    keeps_grid = False
    # Whether `forward` raises for any bottom that does not fit, so that `top_shapes` is needed
    # only to say why. Otherwise that comes first in every call.
    refuses_misfits = False
    # Whether its top is new memory that its backward does not read, which may be overwritten.
    top_is_scratch = False
    is_loss = False
    # What one call leaves for the next, apart from the blobs.
    carried: Tensors = ()

    def __init_subclass__(cls, bottoms: Any = None, tops: Any = None, required: str = "") -> None:
        """`bottoms` and `tops` are a count or a pair of them; `required` names fields."""
        for name, counts in (("bottom_counts", bottoms), ("top_counts", tops)):
            if counts is not None:
                setattr(cls, name, (counts, counts) if isinstance(counts, int) else counts)
        cls.required_fields = required.split() or cls.required_fields
        own = {name: block(table) for name, table in vars(cls).items() if name.endswith("_param")}
        cls.blocks = {**own, **cls.blocks, **own}  # its own come first, and win
        _BLOCKS.update(own | _BLOCKS)
        if not cls.__name__.startswith("_"):
            BUILT_IN[cls.__name__] = cls

    def __init__(self, spec: LayerSpec, num_bottoms: int, num_tops: int) -> None:
        self.spec, self.num_bottoms, self.num_tops = spec, num_bottoms, num_tops
        # The common fields are in the table only to be suggested for a misspelt one.
        self.given = read(spec.blocks, {**COMMON, **_BLOCKS, **self.blocks}, str(spec), self.blocks)
        self.block_name = next(iter(self.blocks), "")
        self.options = getattr(self.given, self.block_name, Options())
        self.required(*self.required_fields)
        self.setup()
        self.require_between("bottom", num_bottoms, *self.bottom_counts)
        self.require_between("top", num_tops, *self.top_counts)

    def setup(self) -> None:
        """Checks the options, and sets the attributes above that depend on them."""

    def constants(self) -> dict[str, Tensor]:
        """Tensors from other files, which `forward` gets after the blobs."""
        return {}

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        """It checks the bottoms, which have `least_axes`, before `blobs` sees them."""
        return [shapes[0]]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        """At least one for each of `blob_names`; those beyond are dropped."""
        return []

    def learns(self, index: int) -> bool:
        return self.spec.param(index).lr_mult != 0

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        raise NotImplementedError

    def absorbs(self, reader: "Layer | None") -> bool:
        """Whether `forward` also does the next layer's work, if it is given that one's blobs."""
        return False

    def stored_order(self, shapes: Shapes) -> Sequence[int]:
        """Where each of its blobs is among a caffemodel's, which have these shapes."""
        return range(len(shapes))

    def saved_blobs(self, blobs: Tensors) -> Tensors:
        """What a caffemodel must hold for Caffe to compute what `forward` does."""
        return blobs

    def windows(self) -> Sequence[Window] | None:
        """For height and width; None where a top's pixels have no place in the bottom."""
        return [Window(1, 0)] * 2 if self.keeps_grid else None
