"""Draws docs/lattice.png: the six steps on a few points in two dimensions."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools.charts import OTHER, OURS, PEER

Vertex = tuple[int, int]
Place = tuple[float, float]

# In the lattice's own coordinates. Only the first has a value, so its spread can be followed.
POINTS = [(1.62, 1.3), (1.3, 0.62), (2.6, 1.35), (2.3, 1.7), (0.65, 0.3), (3.35, 1.68), (1.3, 1.7)]
STEPS = {(1, 0): OURS, (0, 1): OTHER, (1, 1): "#2f9e44"}


def _place(u: Place) -> Place:
    """On the page, where all three steps are equally long."""
    return u[0] - u[1] / 2, u[1] * math.sqrt(3) / 2


def _corners(u: Place) -> dict[Vertex, float]:
    x, y = math.floor(u[0]), math.floor(u[1])
    low, high = sorted([u[0] - x, u[1] - y])
    middle = (x + 1, y) if u[0] - x > u[1] - y else (x, y + 1)
    return {(x, y): 1 - high, middle: high - low, (x + 1, y + 1): low}


def _edges(vertices: list[Vertex]) -> Iterator[tuple[Any, str]]:
    for (x, y), ((right, up), colour) in itertools.product(vertices, STEPS.items()):
        if (x + right, y + up) in vertices:
            yield zip(_place((x, y)), _place((x + right, y + up)), strict=True), colour


def _blurred(table: dict[Vertex, float]) -> dict[Vertex, float]:
    for right, up in STEPS:
        table = {
            (x, y): (
                2 * value + table.get((x + right, y + up), 0) + table.get((x - right, y - up), 0)
            )
            / 4
            for (x, y), value in table.items()
        }
    return table


def _discs(axes: Any, values: dict[Any, float], colour: str) -> None:
    places = zip(*map(_place, values), strict=True)
    axes.scatter(*places, [1500 * value + 6 for value in values.values()], colour, zorder=3)


def _arrow(axes: Any, start: Place, end: Place) -> None:
    style = {"arrowstyle": "-|>", "color": "black", "shrinkA": 3, "shrinkB": 3, "linewidth": 0.8}
    axes.annotate("", _place(end), _place(start), arrowprops=style, zorder=4)


def draw_lattice(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 6.6), layout="constrained")
    steps = list(figure.subplots(3, 2).flat)
    locate, number, connect, splat, blur, slice = steps
    titles = [
        "1. Locate: a point's corners and weights",
        "2. Number the vertices that points touch",
        "3. Connect them along three axes",
        "4. Splat the values; here, one point's",
        "5. Blur along each axis",
        "6. Slice each point's result",
    ]
    for axes, title in zip(steps, titles, strict=True):
        for line, _ in _edges(list(itertools.product(range(-2, 7), range(-1, 4)))):
            axes.plot(*line, color="#e4e6e9", linewidth=0.8, zorder=0)
        axes.set(xlim=(-0.4, 3.4), ylim=(-0.25, 2.0), aspect="equal")
        axes.set_title(title, loc="left", fontsize=11)
        axes.axis("off")

    vertices = list(dict.fromkeys(vertex for point in POINTS for vertex in _corners(point)))
    first = _corners(POINTS[0])
    locate.fill(*zip(*map(_place, first), strict=True), color=OURS, alpha=0.2)
    for vertex, weight in first.items():
        locate.text(*_place(vertex), f"{weight:.2f}", ha="center", va="center", color=OURS)
        _arrow(splat, POINTS[0], vertex)
    for row, vertex in enumerate(vertices, 1):
        disc = {"boxstyle": "circle", "facecolor": "white", "edgecolor": PEER}
        number.text(*_place(vertex), str(row), ha="center", va="center", bbox=disc, fontsize=9)
    for line, colour in _edges(vertices):
        connect.plot(*line, color=colour)
    table = {vertex: first.get(vertex, 0) for vertex in vertices}
    blurred = _blurred(table)
    for axes in (locate, number, splat):
        _discs(axes, dict.fromkeys(POINTS, 0.01), "black")
    for axes, values in ((connect, dict.fromkeys(vertices, 0.01)), (splat, table), (blur, blurred)):
        _discs(axes, values, OTHER)
    _discs(slice, blurred, PEER)
    results = {p: sum(w * blurred[vertex] for vertex, w in _corners(p).items()) for p in POINTS}
    _discs(slice, results, OURS)
    for vertex in _corners(POINTS[2]):
        _arrow(slice, vertex, POINTS[2])
    figure.savefig(path, dpi=110)
