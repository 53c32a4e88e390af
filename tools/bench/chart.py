"""Draws each run's overhead as bars."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from tools.bench.results import DDP, GRADPLAN, TUNED, Result

_COLOURS = {GRADPLAN: "#0b6fb8", TUNED: "#e08a1e", DDP: "#a3a9b0"}
_BAR = 0.27


def draw(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.5 * len(results)), layout="constrained")
    axes = figure.subplots()
    for offset, (label, colour) in enumerate(_COLOURS.items()):
        names = [result.best(TUNED) if label == TUNED else label for result in results]
        runs = [result.quartiles(name or DDP) for result, name in zip(results, names, strict=True)]
        axes.barh(
            [row + (offset - 1) * _BAR for row in range(len(runs))],
            [middle - 1 for _, middle, _ in runs],
            height=_BAR,
            left=1,
            xerr=[[mid - low for low, mid, _ in runs], [high - mid for _, mid, high in runs]],
            error_kw={"linewidth": 0.7},
            color=colour,
            label=label,
        )
    axes.set_yticks(range(len(results)), [result.title for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel("Step time over the limit: median and quartiles. Shorter is better.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": GRADPLAN}):
        figure.savefig(path, metadata={"Date": None})
