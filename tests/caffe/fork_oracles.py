"""The forks' layers a value at a time, from their definitions. They share no code with ours."""

import itertools
import math

import numpy as np
import torch
from torch.nn import functional as F


def each_index(*sizes):
    return itertools.product(*map(range, sizes))


def shuffled(x, group):
    top, per_group = torch.empty_like(x), x.shape[1] // group
    for which, member in each_index(group, per_group):
        top[:, member * group + which] = x[:, which * per_group + member]
    return top


def reorganized(x, stride, reverse):
    items, channels, height, width = x.shape
    planes, pairs = channels // stride**2, []
    for channel, row, column in each_index(channels, height, width):
        down, across = divmod(channel // planes, stride)
        wide_row = channel % planes * height * stride + row * stride + down
        wide = wide_row * width * stride + column * stride + across
        pairs.append(((channel * height + row) * width + column, wide))
    top = torch.empty_like(x).view(items, -1)
    for narrow, wide in pairs:
        top[:, wide if reverse else narrow] = x.flatten(1)[:, narrow if reverse else wide]
    if reverse:
        return top.view(items, planes, height * stride, width * stride)
    return top.view(items, -1, height // stride, width // stride)


def pooled(x, reduce, kernel, stride, pad):
    axes = list(zip(x.shape[2:], kernel, stride, pad, strict=True))
    sizes = [math.ceil((n + 2 * p - k) / s) + 1 for n, k, s, p in axes]
    top = x.new_empty(*x.shape[:2], *sizes)
    for place in each_index(*sizes):
        spans = [(i * s - p, k) for i, (_, k, s, p) in zip(place, axes, strict=True)]
        window = x[(..., *[slice(max(start, 0), start + k) for start, k in spans])].flatten(2)
        top[(..., *place)] = window.amax(2) if reduce == "MAX" else window.sum(2) / np.prod(kernel)
    return top


def normalized(x, eps, weight, bias, mean=None, variance=None):
    if mean is None:
        mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)
    weight, bias, mean, variance = (v.view(-1, 1, 1) for v in (weight, bias, mean, variance))
    return (x - mean) / (variance + eps).sqrt() * weight + bias


def c_round(value):
    return np.float32(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def span(start, end):
    return slice(max(int(start), 0), max(int(end), 0))


def roi_pooled(x, regions, counts, scale):
    top = x.new_zeros(len(regions), x.shape[1], *counts)
    for index, (item, *box) in enumerate(regions.float().numpy()):
        x1, y1, x2, y2 = (c_round(end * np.float32(scale)) for end in box)
        for place in each_index(*counts):
            spans = []
            for i, count, first, last in zip(place, counts, (y1, x1), (y2, x2), strict=True):
                step = np.float32(max(last - first + 1, 1)) / np.float32(count)
                cuts = np.float32(i) * step, np.float32(i + 1) * step
                spans.append(span(math.floor(cuts[0]) + first, math.ceil(cuts[1]) + first))
            window = x[int(item), :, spans[0], spans[1]].flatten(1)
            if window.numel():
                top[index, :, place[0], place[1]] = window.max(1).values
    return top


def psroi_pooled(x, regions, outputs, bins, scale):
    top, scale = x.new_zeros(len(regions), outputs, bins, bins), np.float32(scale)
    for index, (item, x1, y1, x2, y2) in enumerate(regions.float().numpy()):
        for output, *place in each_index(outputs, bins, bins):
            spans = []
            for i, low, high in zip(place, (y1, x1), (y2, x2), strict=True):
                first, end = c_round(low) * scale, (c_round(high) + np.float32(1)) * scale
                step = max(end - first, np.float32(0.1)) / np.float32(bins)
                cuts = np.float32(i) * step + first, np.float32(i + 1) * step + first
                spans.append(span(math.floor(cuts[0]), math.ceil(cuts[1])))
            window = x[int(item), (output * bins + place[0]) * bins + place[1]][tuple(spans)]
            if window.numel():
                top[index, output, place[0], place[1]] = window.mean()
    return top


# The nine that the paper's code prints for ratios 0.5, 1, 2 and scales 8, 16, 32, counted from 0.
ANCHORS = [
    (-84, -40, 99, 55),
    (-176, -88, 191, 103),
    (-360, -184, 375, 199),
    (-56, -56, 71, 71),
    (-120, -120, 135, 135),
    (-248, -248, 263, 263),
    (-36, -80, 51, 95),
    (-80, -168, 95, 183),
    (-168, -344, 183, 359),
]


def overlap(a, b):
    width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + 1, 0) for i in (0, 1))
    areas = sum((c[2] - c[0] + 1) * (c[3] - c[1] + 1) for c in (a, b))
    return width * height / (areas - width * height)


def proposed(scores, offsets, info, before=6000, after=300, threshold=0.7, min_size=16):
    """Rows of (item, x1, y1, x2, y2, score)."""
    rows = []
    for item, (height, width, scale) in enumerate(info.tolist()):
        found = []
        for row, column, index in each_index(*scores.shape[2:], 9):
            shifts = offsets[item, 4 * index : 4 * index + 4, row, column].tolist()
            ends = []
            for axis, (cell, limit) in enumerate([(column, width), (row, height)]):
                size = ANCHORS[index][axis + 2] - ANCHORS[index][axis] + 1
                centre = 16 * cell + ANCHORS[index][axis] + size / 2 + shifts[axis] * size
                half = math.exp(shifts[axis + 2]) * size / 2
                ends.append([max(min(centre + s * half, limit - 1), 0) for s in (-1, 1)])
            if all(high - low + 1 >= min_size * scale for low, high in ends):
                box = [ends[0][0], ends[1][0], ends[0][1], ends[1][1]]
                found.append((scores[item, 9 + index, row, column].item(), box))
        kept = []
        for score, box in sorted(found, key=lambda pair: -pair[0])[:before]:
            if all(overlap(box, other[1:5]) <= threshold for other in kept):
                kept.append([item, *box, score])
        rows += kept[:after]
    return torch.tensor(rows, dtype=scores.dtype)


def smooth_l1(x, target, inside=1, outside=1, sigma=1):
    errors = (x - target) * inside
    losses = F.smooth_l1_loss(errors, 0 * errors, reduction="none", beta=1 / sigma**2)
    return (losses * outside).sum() / len(x)
