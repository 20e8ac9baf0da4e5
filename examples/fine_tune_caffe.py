"""Loads a model that Caffe trained, fine-tunes it, exports it to ONNX, and checks the export.

The model knows clean digits, and is adapted to digits on a striped background.
It needs onnx, onnxscript and onnxruntime. The result is `out/digits.onnx`, or the path given.
"""

import sys
from pathlib import Path

import onnxruntime
import torch
from sklearn.datasets import load_digits

import torchops
import torchops.caffe

MODEL = Path(__file__).parent / "caffe_digits"
STEPS = 100
BATCH = 64
SEEN = 900  # the digits that Caffe trained on; the rest are for testing


def main(destination: Path) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    clean, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    striped = clean + torch.arange(8) % 2 * (1 + torch.rand(len(clean), 1, 1, 1))
    net = torchops.caffe.load(MODEL / "deploy.prototxt", MODEL / "digits.caffemodel")

    def report(name: str, images: torch.Tensor) -> None:
        right = net(images[SEEN:])["prob"].argmax(1) == labels[SEEN:]
        print(f"{name:36}{right.float().mean():7.1%}")

    report("clean digits, as loaded", clean)
    report("striped digits, as loaded", striped)

    net.train()
    optimizer = torch.optim.SGD(net.param_groups(lr=0.003, weight_decay=5e-4), momentum=0.9)
    for _ in range(STEPS):
        batch = torch.randint(SEEN, (BATCH,))
        # The loss wants the scores before the Softmax, which are an inner blob.
        scores = net.run({"data": striped[batch]}, ["score"])["score"]
        optimizer.zero_grad()
        torchops.cross_entropy(scores, labels[batch]).backward()
        optimizer.step()
    net.eval()
    report(f"striped digits, after {STEPS} steps", striped)

    destination.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        net,
        (striped[:2],),
        destination,
        input_names=list(net.input_shapes),
        output_names=net.output_names,
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )
    session = onnxruntime.InferenceSession(destination)
    (exported,) = session.run(["prob"], {"data": striped.numpy()})
    difference = (torch.tensor(exported) - net(striped)["prob"]).abs().max()
    print(f"{'onnxruntime differs by at most':36}{difference:7.0e}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/digits.onnx"))
