"""Runs the benchmarks, and rewrites every table of figures in the docs and the README's chart.

Use a quiet machine. Naming scripts runs only those.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Mapping

from tools import doc_tables
from tools.doc_tables import ROOT, Row

SELF = "tools/figures.py"
FILTER = "benchmarks/lattice_cpu.py", "Building and filtering"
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

    filters, loss = row(FILTER, "Geometric mean"), row(LOSS, "Geometric mean")
    crfs = [row(CRF, name)["Speed-up"] for name in ("The defaults", "pydensecrf's example values")]
    linear = row(LINEAR, 'float32 "mean"')
    linear_gain = float(linear["Unfused, ms"]) / float(linear["torchops, ms"])
    return (
        "| | Beside | Speed-up |\n|---|---|--:|\n"
        "| Building a lattice and filtering, over seven cases | pydensecrf "
        f"| {times(filters['Speed-up'])} |\n"
        "| A dense CRF, 512 x 512, 21 classes: the default sigmas; wider ones | pydensecrf "
        f"| {'; '.join(map(times, crfs))} |\n"
        "| Cross-entropy, forward and backward | `F.cross_entropy`; `torch.compile` "
        f"| {times(loss['x eager'])}; {times(loss['x compiled'])} |\n"
        "| GPT-2's output layer and loss | `F.linear`, then `F.cross_entropy` "
        f"| {times(linear_gain)}, in {float(linear['Our memory / unfused']):.0%} of the memory |\n"
    )


def draw_chart(tables: Tables) -> None:
    from matplotlib.figure import Figure

    cases = [row for row in doc_tables.rows(tables[FILTER]) if row["C"]]
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, shift, colour in (("pydensecrf", -0.2, "#b4b9c0"), ("torchops", 0.2, "#d9480f")):
        milliseconds = [float(case[f"{name}, ms"]) for case in cases]
        places = [index + shift for index in range(len(cases))]
        bars = axes.barh(places, milliseconds, 0.4, color=colour, label=name)
        axes.bar_label(bars, [case[f"{name}, ms"] for case in cases], padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), [f"{case['name']}; {case['C']} channels" for case in cases])
    axes.set_title("Building a lattice and filtering, in milliseconds", loc="left", fontsize=11)
    axes.invert_yaxis()
    axes.xaxis.set_visible(False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(ROOT / "docs" / "speed.png", dpi=110)


def main() -> None:
    scripts = sorted({script for script, _ in doc_tables.marked()} - {SELF})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", help=f"of {', '.join(scripts)}")
    chosen = parser.parse_args().scripts or scripts
    if unknown := set(chosen) - set(scripts):
        parser.error(f"no table comes from {', '.join(sorted(unknown))}")
    for script in chosen:
        measure(script)
        tables = doc_tables.marked()
        doc_tables.replace(SELF, {"Headline": headline(tables)})
        if script == FILTER[0]:
            draw_chart(tables)


if __name__ == "__main__":
    main()
