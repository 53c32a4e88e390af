"""A table and a chart of time against memory."""

import statistics
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from tools.bench.budget.race import (
    BY_HAND,
    COMPILED,
    GRADPLAN,
    NO_LAYER,
    SELECTIVE,
    HostTimes,
    Result,
)
from tools.bench.markdown import table

MIB = 2**20
_STYLES = {
    GRADPLAN: ("#0b6fb8", "o-"),
    BY_HAND: ("#e08a1e", "s"),
    SELECTIVE: ("#64748b", "^"),
    COMPILED: ("#7c4dbb", "D"),
}


def _ratio(result: Result, base: Result) -> float:
    return statistics.median(a / b for a, b in zip(result.times, base.times, strict=True))


def _rows(title: str, results: list[Result]) -> list[list[str]]:
    base = results[0]
    recompute = 1 - _ratio(next(result for result in results if result.name == NO_LAYER), base)
    rows: list[list[str]] = []
    for ours in (result for result in results if result.budget):
        assert ours.budget
        fitting = [r for r in results if r.family in (BY_HAND, SELECTIVE) and r.peak <= ours.budget]
        best = min(fitting, key=lambda result: _ratio(result, base))
        sizes = [f"{ours.budget / MIB:.1f}", f"{ours.peak / MIB:.1f}"]
        times = [f"{_ratio(ours, base):.2f}", f"{(1 - _ratio(ours, base)) / recompute:.0%}"]
        rows.append(["" if rows else title, *sizes, *times, best.name, f"{_ratio(ours, best):.2f}"])
    return rows


def host_table(hosts: dict[str, HostTimes]) -> str:
    rows = []
    for title, host in hosts.items():
        spans = host.checkpointed - host.plain, host.recorded - host.plain
        costs = [f"{s / host.operators * 1e6:.1f}" for s in (*spans, host.replayed - host.recorded)]
        rows.append([title, *costs, f"{host.replayed / host.checkpointed:.2f}"])
    costs = ["Own checkpoints, µs", "Recording, µs", "Replaying, µs"]
    return table(["Job", *costs, "Step over that with own checkpoints"], rows)


def summary(races: dict[str, list[Result]]) -> str:
    header = ["Job", "Budget, MiB", "Peak, MiB", "Time", "Won back", "Best setting that fits"]
    rows = [row for title, results in races.items() for row in _rows(title, results)]
    others = [
        [title, result.name, f"{result.peak / MIB:.1f}", f"{_ratio(result, results[0]):.2f}"]
        for title, results in races.items()
        for result in results
        if result.family in (SELECTIVE, COMPILED)
    ]
    return "\n".join(
        [
            table([*header, "gradplan over it"], rows),
            table(["Job", "Peer", "Peak, MiB", "Time"], others),
        ]
    )


def draw(races: dict[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(races), sharey=True, squeeze=False)[0]
    for axes, (title, results) in zip(panels, races.items(), strict=True):
        for family, (colour, marks) in _STYLES.items():
            if members := [result for result in results if result.family == family]:
                times = [_ratio(result, results[0]) for result in members]
                peaks = [result.peak / MIB for result in members]
                label = family if axes is panels[0] else None
                axes.plot(peaks, times, marks, color=colour, markersize=5, label=label)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("Peak memory, MiB")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Step time over that with\nevery layer checkpointed")
    figure.legend(loc="outside upper center", ncols=len(_STYLES), frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": GRADPLAN}):
        figure.savefig(path, metadata={"Date": None})
