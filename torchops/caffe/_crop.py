"""The two meanings of a Crop without `crop_param`.

Mainline Caffe crops at offset 0. The forks of FCN, CRF-as-RNN and HED follow both bottoms back
through the strides and pads, and crop so that their pixels line up.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torchops.caffe._layers.base import Layer, Window
from torchops.caffe._layers.shaping import Crop
from torchops.caffe._spec import LayerSpec
from torchops.caffe._text import Field, Scalar


class _Grid(NamedTuple):
    """Where a blob's pixels lie in the earliest blob that they can be traced to."""

    origin: object
    windows: Sequence[Window] = (Window(1, 0), Window(1, 0))

    def then(self, windows: Sequence[Window]) -> "_Grid":
        pairs = zip(self.windows, windows, strict=True)
        joined = [Window(a.stride * b.stride, a.stride * b.centre + a.centre) for a, b in pairs]
        return _Grid(self.origin, joined)


def _aligning(cropped: _Grid, reference: _Grid) -> list[int] | None:
    offsets = []
    for mine, theirs in zip(cropped.windows, reference.windows, strict=True):
        comparable = 0 < mine.stride < math.inf and math.isclose(mine.stride, theirs.stride)
        if cropped.origin != reference.origin or not comparable:
            return None
        offset = (theirs.centre - mine.centre) / mine.stride
        if not -1e-9 <= offset < 1 << 30:
            return None
        offsets.append(math.floor(offset + 0.5 + 1e-9))
    return offsets


def _derived_offsets(
    specs: Sequence[LayerSpec], layers: Sequence[Layer | None], registered: Sequence[Window] | None
) -> dict[int, list[int] | None]:
    """`registered` is what to assume of a registered layer's pixels."""
    grids: dict[str, _Grid] = {}
    found = {}
    for index, (spec, layer) in enumerate(zip(specs, layers, strict=True)):
        bottoms = [grids.get(name, _Grid(name)) for name in spec.bottoms]
        windows = layer.windows() if layer is not None else registered
        if isinstance(layer, Crop) and not spec.has("crop_param"):
            found[index] = offsets = _aligning(*bottoms)
            windows = [Window(1, offset) for offset in offsets or (0, 0)]
        for position, name in enumerate(spec.tops):
            if windows is None or not bottoms:
                grids[name] = _Grid((index, position))
            else:  # a convolution with several tops has a bottom for each
                grids[name] = bottoms[min(position, len(bottoms) - 1)].then(windows)
    return found


def resolve(
    specs: Sequence[LayerSpec], layers: Sequence[Layer | None], crop: str | None
) -> dict[int, LayerSpec]:
    """The layers that get an explicit `crop_param`, by index."""
    if crop == "mainline" or not any(isinstance(layer, Crop) for layer in layers):
        return {}
    if crop is None:
        # Most registered layers leave pixels in place, so one on the way settles nothing.
        derived = _derived_offsets(specs, layers, _Grid(None).windows)
        if shifted := [(specs[index], xy) for index, xy in derived.items() if xy and any(xy)]:
            cuts = ", ".join(f"{spec.name!r} at {xy}" for spec, xy in shifted)
            raise shifted[0][0].error(
                "without crop_param, mainline Caffe cuts at offset 0, but the forks of FCN, "
                f'CRF-as-RNN and HED would cut {cuts}. Choose crop="mainline" or crop="derived"'
            )
        return {}
    edited = {}
    for index, offsets in _derived_offsets(specs, layers, None).items():
        spec = specs[index]
        if offsets is None:
            cause = "its offsets cannot be derived, as its bottoms' pixels are not known to line up"
            raise spec.error(f'{cause}; give it a crop_param, or pass crop="mainline"')
        fields = [Field("offset", Scalar(str(offset), False), spec.place) for offset in offsets]
        edited[index] = spec.edited(adding=[Field("crop_param", fields, spec.place)])
    return edited
