"""Turns results into Markdown tables."""

import statistics

from tools.bench.markdown import table
from tools.bench.planner import planning_seconds, predict
from tools.bench.profile import PARTS
from tools.bench.results import (
    AFTERWARDS,
    DDP,
    DDP_WITHOUT_VIEWS,
    FLOOR,
    GRADPLAN,
    GRADPLAN_WITH_VIEWS,
    LIMIT,
    REPLICATE,
    TUNED,
    Result,
)

_RANK_COUNTS = (2, 8, 64, 256, 1024)
_PLANNED_SIZES = (1_000, 10_000, 100_000)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.{0 if abs(seconds) >= 0.02 else 1}f}"


def _mib(result: Result, name: str | None) -> str:
    return f"{result.peak_bytes[name] / 2**20:.1f}" if name in result.peak_bytes else ""


def _ratio(result: Result, name: str | None) -> str:
    return f"{result.quartiles(name)[1]:.2f}" if name else ""


def _between(low: float, middle: float, high: float) -> str:
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def _limit(result: Result) -> float:
    return statistics.median(result.seconds[LIMIT])


def details(result: Result) -> str:
    """Every contender of one run."""

    def row(name: str) -> list[str]:
        if name not in result.seconds:
            return [name, "", "", "", "", _mib(result, name)]
        low, middle, high = result.quartiles(name)
        times = [f"{middle:.2f}", f"{low:.2f} to {high:.2f}", _ms(result.exposed_seconds(name))]
        return [name, *times, f"{result.over_gradplan(name):.2f}", _mib(result, name)]

    header = ["Contender", "Step / limit", "Quartiles", "Exposed, ms", "/ gradplan", "Peak, MiB"]
    names = sorted((result.seconds.keys() | result.peak_bytes.keys()) - {LIMIT})
    return (
        f"{result.title}, {result.backend}, {len(result.seconds[LIMIT])} rounds. The limit is "
        f"{_ms(_limit(result))} ms. Reducing all gradients takes {result.achieved_link:.2f} of "
        f"backward, and {_ms(result.all_reduce_cpu_seconds)} ms of CPU.\n\n"
        + table(header, map(row, names))
    )


def _speed(results: list[Result]) -> str:
    def row(result: Result) -> list[str]:
        peers = [result.best(prefix) for prefix in (TUNED, REPLICATE, AFTERWARDS)]
        return [
            result.title,
            f"{result.achieved_link:.2f}",
            str(len(result.seconds[LIMIT])),
            _ratio(result, FLOOR),
            _between(*result.quartiles(GRADPLAN)),
            *(_ratio(result, name) for name in [DDP, DDP_WITHOUT_VIEWS, *peers]),
            _between(*result.lead(GRADPLAN)),
        ]

    peers = ["DDP", "DDP, no views", "DDP, tuned", "FSDP2", "After backward"]
    return table(
        ["Run", "Link", "Rounds", "Traffic alone", GRADPLAN, *peers, "Best peer / gradplan"],
        map(row, results),
    )


def _profiles(results: list[Result]) -> str:
    def row(result: Result, label: str, name: str) -> list[str]:
        added = (result.profile[name][part] - result.profile[LIMIT][part] for part in PARTS)
        return [result.title, label, *map(_ms, added)]

    rows = [
        row(result, label, name)
        for result in results
        if result.profile
        for label, name in [
            ("Traffic alone", FLOOR),
            (GRADPLAN, GRADPLAN),
            ("DDP, tuned", result.best(TUNED) or DDP),
        ]
    ]
    return table(["Run", "ms over the limit", *PARTS], rows)


def _views(results: list[Result]) -> str:
    def row(result: Result) -> list[str]:
        lead = _between(*result.lead(GRADPLAN_WITH_VIEWS))
        return [result.title, _ratio(result, GRADPLAN_WITH_VIEWS), lead]

    raced = [result for result in results if GRADPLAN_WITH_VIEWS in result.seconds]
    return table(["Run", GRADPLAN_WITH_VIEWS, "Best peer / that"], map(row, raced))


def _costs(results: list[Result]) -> str:
    def row(result: Result) -> list[str]:
        prediction, step = predict(result.plan), statistics.median(result.seconds[GRADPLAN])
        return [
            result.title,
            _ms(_limit(result)),
            _ms(result.all_reduce_cpu_seconds),
            _ms(result.exposed_seconds(GRADPLAN)),
            _ms(result.exposed_seconds(result.best(TUNED) or DDP)),
            _ms(prediction.added_seconds),
            _ms(step),
            f"{_ms(prediction.step_seconds)} ({prediction.step_seconds / step - 1:+.0%})",
        ]

    exposed = ["Exposed", "Exposed, tuned DDP", "Exposed, predicted"]
    header = ["Run, in ms", "Limit", "All-reduce CPU", *exposed, "Step", "Step, predicted"]
    return table(header, map(row, results))


def _memory(results: list[Result]) -> str:
    names = [LIMIT, GRADPLAN, DDP_WITHOUT_VIEWS, GRADPLAN_WITH_VIEWS, DDP, REPLICATE]
    header = ["Peak, MiB", "Limit", GRADPLAN, "DDP", "gradplan, views", "DDP, views", "FSDP2"]
    weighed = [result for result in results if result.peak_bytes]
    return table(header, ([r.title, *(_mib(r, name) for name in names)] for r in weighed))


def _scaling(results: list[Result]) -> str:
    def row(result: Result) -> list[str]:
        steps = [predict(result.plan, ranks) for ranks in _RANK_COUNTS]
        alone = steps[0].step_seconds - steps[0].added_seconds
        return [result.title, *(f"{step.step_seconds / alone:.2f}" for step in steps)]

    header = ["Predicted step / limit", *(f"{ranks:,} ranks" for ranks in _RANK_COUNTS)]
    return table(header, (row(result) for result in results if result.link))


def _planning() -> str:
    rows = ([f"{size:,}", f"{planning_seconds(size):.2g}"] for size in _PLANNED_SIZES)
    return table(["Parameters", "Planning, s"], rows)


def summary(results: list[Result]) -> str:
    parts = (_speed, _views, _profiles, _costs, _memory, _scaling)
    return "\n".join(filter(None, [*(part(results) for part in parts), _planning()]))
