"""Draws the docs' charts from the rows of their tables."""

from pathlib import Path

from tools.doc_tables import Row

OURS, OTHER, PEER = "#d9480f", "#1971c2", "#b4b9c0"


def draw_filter_times(cases: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, shift, colour in (("pydensecrf", -0.2, PEER), ("torchops", 0.2, OURS)):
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
    figure.savefig(path, dpi=110)


def draw_methods(methods: list[Row], opencv: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    sigmas = [float(row["Sigma"]) for row in methods]
    panels = [("'s error, %", "Error, in % of the true filter's change"), (", ms", "Milliseconds")]
    for axes, (suffix, title) in zip(figure.subplots(1, 2), panels, strict=True):
        for name, colour in (("Window", OURS), ("Lattice", OTHER)):
            axes.loglog(
                sigmas, [float(row[name + suffix]) for row in methods], color=colour, label=name
            )
        taken = [float(row[row['`"auto"` takes'].title() + suffix]) for row in methods]
        if suffix == ", ms":
            axes.loglog(
                sigmas, [float(row["OpenCV, ms"]) for row in opencv], color=PEER, label="OpenCV"
            )
        axes.loglog(sigmas, taken, "ko", markersize=4, label='method="auto"')
        axes.set_xticks(sigmas, [row["Sigma"] for row in methods])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xlabel("sigma_spatial, in pixels")
        axes.set_title(title, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
