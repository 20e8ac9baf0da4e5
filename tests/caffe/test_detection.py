"""SSD's layers, against a box-by-box reading of their definition, and against OpenCV."""

import itertools
import math

import pytest
import torch

from tests.caffe.golden import assert_close, conv, inputs, layer
from tests.caffe.opencv import opencv_outputs
from torchops.caffe import CaffeNet, CaffeOp

PRIORS = "min_size: 8 max_size: 14 aspect_ratio: 2 " + "variance: 0.1 variance: 0.2 " * 2
SSD = inputs(data=(2, 3, 32, 32)) + layer("Convolution", "data", "f", conv(4, 8, "stride: 8"))
for head, channels in (("loc", 16), ("conf", 12)):
    SSD += layer("Convolution", "f", f"{head}0", conv(channels, 1))
    SSD += layer(
        "Permute", f"{head}0", f"{head}1", "permute_param { order: 0 order: 2 order: 3 order: 1 }"
    )
    SSD += layer("Flatten", f"{head}1", head)
SSD += (
    layer("Reshape", "conf", "logits", "reshape_param { shape { dim: 0 dim: -1 dim: 3 } }")
    + layer("Softmax", "logits", "prob", "softmax_param { axis: 2 }")
    + layer("Flatten", "prob", "scores")
    + layer("PriorBox", "f data", "priors", f"prior_box_param {{ {PRIORS} clip: false }}")
    + layer(
        "DetectionOutput",
        "loc scores priors",
        "detections",
        """detection_output_param { num_classes: 3 share_location: true background_label_id: 0
        code_type: CENTER_SIZE keep_top_k: 20 confidence_threshold: 0.3
        nms_param { nms_threshold: 0.3 top_k: 30 } }""",
    )
)


def decode(offset, prior, variance, code):
    offset = [o * v for o, v in zip(offset, variance, strict=True)]
    size = [prior[2] - prior[0], prior[3] - prior[1]]
    if code != "CENTER_SIZE":
        return [
            prior[i] + offset[i] * (size[i % 2] if code == "CORNER_SIZE" else 1) for i in range(4)
        ]
    centre = [(prior[i] + prior[i + 2]) / 2 + offset[i] * size[i] for i in range(2)]
    return [centre[i] + s * math.exp(offset[i + 2]) * size[i] / 2 for s in (-1, 1) for i in (0, 1)]


def overlap(a, b):
    width, height = (min(a[i + 2], b[i + 2]) - max(a[i], b[i]) for i in range(2))
    if width <= 0 or height <= 0:
        return 0
    return width * height / (sum((c[2] - c[0]) * (c[3] - c[1]) for c in (a, b)) - width * height)


def suppress(candidates, threshold, eta):
    kept = []
    for score, box in candidates:
        if all(overlap(box, other) <= threshold for _, other in kept):
            kept.append((score, box))
            threshold *= eta if threshold > 0.5 else 1
    return kept


@pytest.mark.parametrize("code", ["CORNER", "CENTER_SIZE", "CORNER_SIZE"])
@pytest.mark.parametrize(
    ("shared", "encoded", "background", "top_k", "keep", "threshold", "eta"),
    [
        (True, False, 0, -1, -1, 0.3, 1),
        (False, True, -1, 12, 9, 0.2, 1),
        (True, False, 2, 30, 25, 0.8, 0.8),
    ],
)
def test_detections(code, shared, encoded, background, top_k, keep, threshold, eta, device):
    corners = torch.rand(40, 2, dtype=torch.float64) / 2
    priors = torch.cat([corners, corners + 0.4], 1)
    variances = torch.rand_like(priors) / 4
    offsets = torch.randn(2, 40, 1 if shared else 3, 4, dtype=torch.float64) / 3
    scores = torch.rand(2, 40, 3, dtype=torch.float64)
    expected = []
    for image in range(2):
        rows = []
        for label in sorted({0, 1, 2} - {background}):
            scale = torch.ones_like(variances) if encoded else variances
            parts = offsets[image, :, 0 if shared else label], priors, scale
            boxes = [decode(*box, code) for box in zip(*(p.tolist() for p in parts), strict=True)]
            ranked = sorted(zip(scores[image, :, label].tolist(), boxes, strict=True), reverse=True)
            ranked = [entry for entry in ranked if entry[0] > 0.2][: None if top_k < 0 else top_k]
            rows += [[image, label, s, *box] for s, box in suppress(ranked, threshold, eta)]
        best = sorted(rows, key=lambda row: -row[2])[: None if keep < 0 else keep]
        expected += [row for row in rows if row in best]

    text = f"""type: "DetectionOutput" detection_output_param {{
        num_classes: 3 code_type: {code} share_location: {shared} background_label_id: {background}
        variance_encoded_in_target: {encoded} keep_top_k: {keep} confidence_threshold: 0.2
        nms_param {{ nms_threshold: {threshold} top_k: {top_k} eta: {eta} }} }}"""
    bottoms = offsets.flatten(1), scores.flatten(1), torch.stack([priors, variances]).view(1, 2, -1)
    actual = CaffeOp(text, 3)(*(bottom.to(device) for bottom in bottoms))
    assert_close(actual.cpu(), torch.tensor([[expected]], dtype=torch.float64))


def test_without_detections_each_image_has_a_row_of_minus_one():
    net = CaffeNet(SSD.replace("confidence_threshold: 0.3", "confidence_threshold: 1"))
    rows = net(torch.randn(2, 3, 32, 32))["detections"]
    assert rows.tolist() == [[[[0] + [-1] * 6, [1] + [-1] * 6]]]


def test_priors_with_stated_steps_and_image_size():
    text = """type: "PriorBox" prior_box_param { min_size: [4.9, 6] aspect_ratio: [4, 1, 4]
        flip: false step_h: 5 step_w: 8 img_h: 10 img_w: 40 offset: 0.25 variance: 0.3 }"""
    top = CaffeOp(text, 2)(torch.zeros(1, 1, 2, 3), torch.zeros(1, 1, 99, 99))
    expected = []
    for row, column, (w, h) in itertools.product(
        range(2), range(3), [(4, 4), (8, 2), (6, 6), (12, 3)]
    ):
        x, y = (column + 0.25) * 8, (row + 0.25) * 5
        expected += [(x - w / 2) / 40, (y - h / 2) / 10, (x + w / 2) / 40, (y + h / 2) / 10]
    assert_close(top, torch.tensor([[expected, [0.3] * len(expected)]]))


@pytest.mark.slow
def test_opencv_reads_our_caffemodel_and_finds_the_same(tmp_path):
    net, x = CaffeNet(SSD), torch.randn(2, 3, 32, 32)
    found = opencv_outputs(SSD, net, {"data": x}, tmp_path)["detections"]
    rows = [row for row in found[0, 0].tolist() if row[2] > 0]
    expected = torch.tensor(sorted(rows, key=lambda row: (row[0], row[1], -row[2])))
    assert len(expected) > 20
    assert_close(net(x)["detections"][0, 0], expected)


def test_a_label_that_bfloat16_would_round_comes_as_float32():
    fields = "detection_output_param { num_classes: 300 confidence_threshold: 0.5 }"
    op = CaffeOp(f'type: "DetectionOutput" {fields}', 3)
    bottoms = torch.zeros(1, 4), torch.eye(300)[299:], torch.ones(1, 2, 4)
    assert op(*(bottom.bfloat16() for bottom in bottoms))[0, 0, 0, 1].item() == 299
