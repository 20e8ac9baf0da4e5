"""Well-known nets written by hand in torch, and the same nets with the same weights for Caffe."""

from pathlib import Path

import torch
from torch import Tensor, nn

import torchops.caffe


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(True), nn.Linear(500, 10), nn.Softmax(1)),
    )


def alexnet() -> nn.Module:
    def stage(convolution: nn.Module) -> list[nn.Module]:
        return [convolution, nn.ReLU(True), nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)]

    return nn.Sequential(
        *stage(nn.Conv2d(3, 96, 11, 4)),
        *stage(nn.Conv2d(96, 256, 5, padding=2, groups=2)),
        *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU(True)),
        *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU(True)),
        *(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(True), nn.MaxPool2d(3, 2)),
        *(nn.Flatten(), nn.Linear(9216, 4096), nn.ReLU(True), nn.Dropout()),
        *(nn.Linear(4096, 4096), nn.ReLU(True), nn.Dropout(), nn.Linear(4096, 1000), nn.Softmax(1)),
    )


def _normalized(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(True)]


def _head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000), nn.Softmax(1)]


def mobilenet() -> nn.Module:
    layers, channels = _normalized(3, 32, 3, 2), 32
    for width in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if width > channels > 32 else 1
        layers += _normalized(channels, channels, 3, stride, channels) + _normalized(
            channels, width, 1
        )
        channels = width
    return nn.Sequential(*layers, *_head(channels))


def resnet50() -> nn.Module:
    layers, channels = [*_normalized(3, 64, 7, 2), nn.MaxPool2d(3, 2, ceil_mode=True)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            branch = _normalized(channels, width, 1, stride) + _normalized(width, width, 3)
            branch += _normalized(width, 4 * width, 1)[:2]
            shortcut = _normalized(channels, 4 * width, 1, stride)[:2] if block == 0 else []
            layers.append(Residual(nn.Sequential(*branch), nn.Sequential(*shortcut)))
            channels = 4 * width
    return nn.Sequential(*layers, *_head(channels))


class _Translation:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.blobs: dict[str, list[Tensor]] = {}

    def add(self, kind: str, bottoms: list[str], fields: str = "", *blobs: Tensor | None) -> str:
        name = f"{kind}{len(self.lines)}"
        top = bottoms[0] if kind in ("ReLU", "BatchNorm", "Scale", "Dropout") else name
        wires = "".join(f'bottom: "{bottom}" ' for bottom in bottoms)
        self.lines.append(f'layer {{ name: "{name}" type: "{kind}" {wires}top: "{top}" {fields} }}')
        self.blobs[name] = [blob for blob in blobs if blob is not None]
        return top

    def translate(self, m: nn.Module, x: str) -> str:
        match m:
            case nn.Sequential():
                for child in m:
                    x = self.translate(child, x)
                return x
            case Residual():
                both = [self.translate(m.branch, x), self.translate(m.shortcut, x)]
                return self.add("ReLU", [self.add("Eltwise", both)])
            case nn.Conv2d():
                fields = f"""convolution_param {{ num_output: {m.out_channels} group: {m.groups}
                    kernel_size: {m.kernel_size[0]} stride: {m.stride[0]} pad: {m.padding[0]}
                    bias_term: {str(m.bias is not None).lower()} }}"""
                return self.add("Convolution", [x], fields, m.weight, m.bias)
            case nn.BatchNorm2d():
                count = torch.tensor([999.98])  # as after long training
                self.add("BatchNorm", [x], "", m.running_mean * count, m.running_var * count, count)
                return self.add("Scale", [x], "scale_param { bias_term: true }", m.weight, m.bias)
            case nn.Linear():
                fields = f"inner_product_param {{ num_output: {m.out_features} }}"
                return self.add("InnerProduct", [x], fields, m.weight, m.bias)
            case nn.MaxPool2d():
                fields = f"pooling_param {{ kernel_size: {m.kernel_size} stride: {m.stride} }}"
                return self.add("Pooling", [x], fields)
            case nn.AdaptiveAvgPool2d():
                return self.add("Pooling", [x], "pooling_param { pool: AVE global_pooling: true }")
            case nn.LocalResponseNorm():
                return self.add("LRN", [x], f"lrn_param {{ alpha: {m.alpha} }}")
            case nn.Flatten():
                return x
        return self.add(type(m).__name__, [x])


def write_for_caffe(model: nn.Module, shape: tuple[int, ...], folder: Path) -> tuple[Path, Path]:
    """Returns the paths of the prototxt and the caffemodel."""
    translation = _Translation()
    translation.translate(model, "data")
    dims = " ".join(f"dim: {size}" for size in shape)
    paths = folder / "net.prototxt", folder / "net.caffemodel"
    paths[0].write_text("\n".join([f'input: "data" input_shape {{ {dims} }}', *translation.lines]))
    net = torchops.caffe.load(paths[0])
    with torch.no_grad():
        for name, blobs in net.params.items():
            for blob, value in zip(blobs, translation.blobs[name], strict=True):
                blob.copy_(value)
    net.save_caffemodel(paths[1])
    return paths
