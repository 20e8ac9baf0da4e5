"""Layers and nets with real Caffe's results, and short ways to write new ones."""

import itertools
from pathlib import Path

import numpy as np
import torch

from torchops.caffe import CaffeOp

FIXTURES = Path(__file__).parent / "fixtures"
LAYER_NAMES = sorted(path.stem for path in (FIXTURES / "layers").glob("*.npz"))
NET_NAMES = sorted(path.stem for path in (FIXTURES / "nets").glob("*.npz"))


class Golden:
    def __init__(self, path, device="cpu"):
        with np.load(path) as archive:
            arrays = dict(archive)
        self.text = str(arrays.pop("prototxt", ""))
        self.phase = str(arrays.pop("phase", "TEST")).lower()
        self.caffemodel = arrays.pop("caffemodel", np.zeros(0)).tobytes()
        self.tensors = {key: torch.tensor(value, device=device) for key, value in arrays.items()}

    def numbered(self, stem):
        keys = (f"{stem}_{index}" for index in itertools.count())
        return [
            self.tensors[key].clone()
            for key in itertools.takewhile(self.tensors.__contains__, keys)
        ]

    def named(self, stem):
        keys = [key for key in self.tensors if key.startswith(f"{stem}_")]
        return {key.removeprefix(f"{stem}_"): self.tensors[key].clone() for key in keys}


def layer_case(name, device="cpu", dtype=torch.float32):
    """The case, its layer with Caffe's blobs, and its bottoms."""
    case = Golden(FIXTURES / "layers" / f"{name}.npz", device)
    if name == "bn_test_factor_zero":  # Caffe took these statistics for 0, and we would use them
        case.tensors["blob_0"].zero_()
        case.tensors["blob_1"].zero_()
    bottoms = [bottom.to(dtype) for bottom in case.numbered("bottom")]
    op = CaffeOp(case.text).to(device, dtype).train(case.phase == "train")
    op.build(*(bottom.shape for bottom in bottoms))
    with torch.no_grad():
        for blob, value in zip(op.blobs, case.numbered("blob"), strict=True):
            blob.copy_(value)
    for index, bottom in enumerate(bottoms):
        bottom.requires_grad_(f"bottom_grad_{index}" in case.tensors)
    return case, op, bottoms


def net_files(name, folder, device="cpu"):
    """The case, and the paths of its prototxt and caffemodel."""
    case = Golden(FIXTURES / "nets" / f"{name}.npz", device)
    (folder / "net.prototxt").write_text(case.text)
    (folder / "net.caffemodel").write_bytes(case.caffemodel)
    return case, folder / "net.prototxt", folder / "net.caffemodel"


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else result


def assert_close(actual, expected, tolerance=2e-5):
    """Relative to the largest value, as float32 sums are."""
    finite = expected[expected.abs() < 1e30]
    scale = max(finite.abs().max().item(), 1e-3) if finite.numel() else 1
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale)


def layer(kind, bottoms, tops, extra="", name=None):
    wires = [f'bottom: "{b}"' for b in bottoms.split()] + [f'top: "{t}"' for t in tops.split()]
    name = name or (tops.split() or [kind])[0]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {extra} }}\n'


def inputs(**shapes):
    return "".join(f'input: "{k}" input_shape {{ dim: {list(v)} }}\n' for k, v in shapes.items())


def conv(outputs, kernel, extra=""):
    fillers = 'weight_filler { type: "msra" } bias_filler { type: "gaussian" std: 0.1 }'
    return f"convolution_param {{ num_output: {outputs} kernel_size: {kernel} {extra} {fillers} }}"


def dense(outputs):
    fillers = 'weight_filler { type: "xavier" } bias_filler { type: "uniform" }'
    return f"inner_product_param {{ num_output: {outputs} {fillers} }}"
