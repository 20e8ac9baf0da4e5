"""A Caffe net's forward beside hand-written torch and OpenCV 4's DNN, and the cost of loading.

Run `python benchmarks/caffe_cpu.py [forward] [load]`. OpenCV is left out where it is missing.
"""

import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import caffe_nets
import torch
from resident import in_fresh_process, peak_resident_mib
from timing import describe, print_table, time_cpu
from torch import nn

import torchops.caffe

# The name, the net, its input, and the calls in one timing.
CASES = [
    ("LeNet", caffe_nets.lenet, (1, 1, 28, 28), 100),
    ("LeNet", caffe_nets.lenet, (64, 1, 28, 28), 5),
    ("AlexNet", caffe_nets.alexnet, (1, 3, 227, 227), 1),
    ("MobileNet", caffe_nets.mobilenet, (1, 3, 224, 224), 2),
    ("ResNet-50", caffe_nets.resnet50, (1, 3, 224, 224), 1),
    ("ResNet-50", caffe_nets.resnet50, (4, 3, 224, 224), 1),
]


def opencv_reader() -> Callable[[Path, Path], Any] | None:
    if importlib.util.find_spec("cv2") is None:
        return None
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    read = getattr(cv2.dnn, "readNetFromCaffe", None)  # OpenCV 5 has none
    return read and (lambda prototxt, caffemodel: read(str(prototxt), str(caffemodel)))


def calibrated(model: nn.Module, x: torch.Tensor) -> nn.Module:
    """Gives BatchNorm real statistics, so that the outputs depend on every layer."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(x)
    return model.eval()


@torch.no_grad()
def forward_row(
    name: str, make: Callable[[], nn.Module], shape: tuple[int, ...], calls: int, folder: Path
) -> list[object]:
    x = torch.randn(shape)
    by_hand = calibrated(make(), x)
    paths = caffe_nets.write_for_caffe(by_hand, shape, folder)
    net = torchops.caffe.load(*paths)
    (output,) = net.output_names
    contenders = {"ours": lambda: net(x)[output], "hand": lambda: by_hand(x)}
    torch.testing.assert_close(contenders["ours"](), by_hand(x), rtol=1e-3, atol=1e-7)
    times: dict[str, Any] = time_cpu(contenders, 21, calls)
    if read := opencv_reader():
        peer = read(*paths)

        def run_peer() -> Any:
            peer.setInput(x.numpy())
            return peer.forward()

        torch.testing.assert_close(torch.tensor(run_peer()), by_hand(x), rtol=1e-2, atol=1e-6)
        # Apart, since the two libraries' idle threads would spin against each other.
        times |= time_cpu({"opencv": run_peer}, 21, calls)
    ratio = times["ours"] / times["hand"]
    return [
        f"{name}, batch {shape[0]}",
        times["ours"],
        times["hand"],
        ratio,
        times.get("opencv", ""),
    ]


def loaders(prototxt: Path, caffemodel: Path) -> dict[str, Callable[[], Any]]:
    found = {
        "reading the file": caffemodel.read_bytes,
        "torchops.caffe.load": lambda: torchops.caffe.load(prototxt, caffemodel),
    }
    if read := opencv_reader():
        found["OpenCV"] = lambda: read(prototxt, caffemodel)
    return found


def peak_mib(name: str, prototxt: Path, caffemodel: Path) -> float:
    return peak_resident_mib(loaders(prototxt, caffemodel)[name])


def load_rows(folder: Path) -> Iterator[list[object]]:
    # VGG-16's dense layers, which hold nine tenths of its weights: 500 MB.
    dense = nn.Sequential(nn.Linear(25088, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 1330))
    paths = caffe_nets.write_for_caffe(dense, (1, 25088), folder)
    for blob, expected in zip(
        torchops.caffe.load(*paths).parameters(), dense.parameters(), strict=True
    ):
        assert torch.equal(blob, expected)
    times = time_cpu(loaders(*paths), 5)
    peaks = {name: in_fresh_process(peak_mib, name, *paths) for name in times}
    for name in times:
        ratios = [figures[name] / figures["reading the file"] for figures in (times, peaks)]
        yield [name, times[name], ratios[0], peaks[name], ratios[1]]


def main() -> None:
    parts = sys.argv[1:] or ["forward", "load"]
    torch.manual_seed(0)
    print(describe("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        if "forward" in parts:
            header = ["Net", "torchops", "By hand", "Ratio", "OpenCV"]
            print_table("Forward, ms", header, (forward_row(*case, Path(folder)) for case in CASES))
        if "load" in parts:
            header = ["", "ms", "Ratio", "Peak MiB", "Ratio"]
            print_table("Loading a 500 MB caffemodel", header, load_rows(Path(folder)))


if __name__ == "__main__":
    main()
