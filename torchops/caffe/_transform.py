"""A data layer's `transform_param`: subtracting a mean, cropping, mirroring and scaling."""

import torch
from torch import Tensor

from torchops.caffe import _fields
from torchops.caffe._binary import load_blob
from torchops.caffe._fields import Options, fields_of, ignored, table
from torchops.caffe._spec import LayerSpec

# V1 also had these in the layer's own block.
_OLDER = table(scale=1.0, mirror=False, crop_size=_fields.count(0), mean_file="")
_FIELDS = table(
    _OLDER,
    ignored("force_color force_gray"),  # for decoding files
    ignored("distort_param expand_param emit_constraint"),  # SSD's augmentation
    mean_value=_fields.repeated(_fields.real()),
    resize_param=_fields.Rule(lambda field: _fields.as_mapping(fields_of(field))),
)


def _options(spec: LayerSpec) -> Options:
    fields = []
    for block in spec.blocks:
        if block.name == "transform_param":
            fields += fields_of(block)
        elif spec.type_is_enum and block.name.endswith("data_param"):
            fields += [field for field in fields_of(block) if field.name in _OLDER]
    return _fields.read(fields, _FIELDS, "transform_param")


def transform(spec: LayerSpec, images: Tensor, training: bool) -> Tensor:
    options, (items, *shape) = _options(spec), images.shape

    def require(condition: bool, needed: str) -> None:
        if not condition:
            raise spec.error(f"needs images {needed}, got shape {tuple(images.shape)}")

    if options.mean_file and options.mean_value:
        raise spec.error("has both mean_file and mean_value")
    if options.resize_param:
        resized = [options.resize_param.get(name) for name in ("height", "width")]
        require(shape[1:] == resized, f"resized to {resized}, as its resize_param says")
    mean = images.new_tensor(options.mean_value or [0.0])[:, None, None]
    require(len(mean) in (1, shape[0]), f"of {len(mean)} channels, one for each mean_value")
    if options.mean_file:
        mean = load_blob(spec.file("mean_file", options.mean_file)).to(images)
        require([1, *mean.shape][-4:] == [1, *shape], f"like its mean_file, {tuple(mean.shape)}")
    require(options.crop_size <= min(shape[1:]), f"no smaller than crop_size, {options.crop_size}")
    images, device = (images - mean).mul(options.scale), images.device
    for axis, size in enumerate(shape[1:], 2):
        room = size - (options.crop_size or size)
        start = torch.randint(room + 1, (items, 1), device=device) if training else room // 2
        places = start + torch.arange(size - room, device=device)
        if axis == 3 and training and options.mirror:
            places = torch.where(torch.rand(items, 1, device=device) < 0.5, places.flip(1), places)
        images = images.take_along_dim(places.view(-1, 1, 1, size - room).transpose(3, axis), axis)
    return images
