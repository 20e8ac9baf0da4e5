"""Runs the benchmarks, and rewrites every table of figures in the docs, and their pictures.

Use a quiet machine. Naming scripts runs only those.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Mapping

from tools import charts, doc_tables, guides
from tools.doc_tables import ROOT, Row
from tools.lattice_drawing import draw_lattice

SELF = "tools/figures.py"
FILTER = "benchmarks/lattice_cpu.py", "Building and filtering"
OPENCV = "benchmarks/bilateral_cpu.py", "Beside OpenCV"
METHODS = "benchmarks/bilateral_cpu.py", "The two methods"
CRF = "benchmarks/crf_cpu.py", "Dense CRF"
LOSS = "benchmarks/logits_cpu.py", "Cross-entropy without page faults"
LINEAR = "benchmarks/linear_cpu.py", "Linear cross-entropy"

Tables = Mapping[tuple[str, str], str]


def measure(script: str) -> None:
    print(f"Running {script}", flush=True)
    environment = os.environ | {"PYTHONUTF8": "1"}
    result = subprocess.run(
        [sys.executable, script],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        encoding="utf-8",
    )
    print(result.stdout, flush=True)
    if result.returncode != 0:
        raise SystemExit(f"{script} failed, so its tables are unchanged")
    doc_tables.replace(script, doc_tables.printed(result.stdout))


def headline(tables: Tables) -> str:
    """The README's table, which only repeats figures of the docs."""

    def row(source: tuple[str, str], name: str) -> Row:
        return next(row for row in doc_tables.rows(tables[source]) if row["name"] == name)

    def times(figure: str | float) -> str:
        return f"{float(figure):.1f}x"

    loss, linear = row(LOSS, "Geometric mean"), row(LINEAR, 'float32 "mean"')
    opencv = row(OPENCV, "Geometric mean")
    output_layer = "GPT-2's output layer and loss"
    lines: list[tuple[str, str, str | float]] = [
        ("`bilateral_filter`, grey and colour, sigma 1 to 16", "OpenCV", opencv["Speed-up"]),
        ("The same for uint8 images", "OpenCV", opencv["For uint8"]),
        (
            "Building a lattice and filtering",
            "pydensecrf",
            row(FILTER, "Geometric mean")["Speed-up"],
        ),
        ("`dense_crf`, 512 x 512, 21 classes", "pydensecrf", row(CRF, "The defaults")["Speed-up"]),
        ("`cross_entropy`, forward and backward", "`F.cross_entropy`", loss["x eager"]),
        ("The same", "`torch.compile`", loss["x compiled"]),
        (
            output_layer,
            "Unfused torch",
            float(linear["Unfused, ms"]) / float(linear["torchops, ms"]),
        ),
    ]
    cells = [(job, peer, f"{times(figure)} as fast") for job, peer, figure in lines]
    cells.append(
        ("The same", "Unfused torch", f"{float(linear['Our memory / unfused']):.0%} of the memory")
    )
    return "| Job | Beside | torchops |\n|---|---|--:|\n" + "".join(
        f"| {' | '.join(c)} |\n" for c in cells
    )


def draw_charts(script: str, tables: Tables) -> None:
    if script == FILTER[0]:
        cases = [row for row in doc_tables.rows(tables[FILTER]) if row["C"]]
        charts.draw_filter_times(cases, ROOT / "docs" / "speed.png")
    if script == METHODS[0]:
        methods, opencv = (
            [row for row in doc_tables.rows(tables[source]) if row["name"] == "Colour"]
            for source in (METHODS, OPENCV)
        )
        charts.draw_methods(methods, opencv, ROOT / "docs" / "methods.png")


def draw_pictures() -> None:
    """The lattice's, and the one that each guide's own code draws."""
    draw_lattice(ROOT / "docs" / "lattice.png")
    for page in guides.PAGES:
        guides.picture_of(page).write_bytes(guides.run(page, [sys.executable]))


def main() -> None:
    scripts = sorted({script for script, _ in doc_tables.marked()} - {SELF})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", help=f"of {', '.join(scripts)}")
    named = parser.parse_args().scripts
    chosen = named or scripts
    if unknown := set(chosen) - set(scripts):
        parser.error(f"no table comes from {', '.join(sorted(unknown))}")
    for script in chosen:
        measure(script)
        tables = doc_tables.marked()
        doc_tables.replace(SELF, {"Headline": headline(tables)})
        draw_charts(script, tables)
    if not named:
        draw_pictures()


if __name__ == "__main__":
    main()
