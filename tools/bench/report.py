"""Turns step times into a table."""

import statistics

from tools.bench.contenders import GRADPLAN, LIMIT, TUNED_PREFIX


def _ratios(times: list[float], base: list[float]) -> list[float]:
    """Round by round, since the machine's speed drifts."""
    return [time / reference for time, reference in zip(times, base, strict=True)]


def table(title: str, seconds: dict[str, list[float]]) -> str:
    limit = seconds[LIMIT]
    swept = [name for name in seconds if name.startswith(TUNED_PREFIX)]
    best = min(swept, key=lambda name: statistics.median(_ratios(seconds[name], limit)), default="")
    lines = [
        f"{title}; {len(limit)} rounds; the limit is {1000 * statistics.median(limit):.0f} ms",
        "",
        "| Contender | Step / limit | Quartiles | Exposed, ms | Step / gradplan's |",
        "|---|---|---|---|---|",
    ]
    for name, times in seconds.items():
        if name == LIMIT or (name in swept and name != best):
            continue
        low, middle, high = statistics.quantiles(_ratios(times, limit), n=4)
        exposed = statistics.median(time - base for time, base in zip(times, limit, strict=True))
        versus = statistics.median(_ratios(times, seconds[GRADPLAN]))
        lines.append(
            f"| {name} | {middle:.2f} | {low:.2f} to {high:.2f} | {1000 * exposed:.0f} "
            f"| {versus:.2f} |"
        )
    return "\n".join(lines) + "\n"
