"""Asks the planner for predictions, and times it."""

import json
import statistics
import time
from dataclasses import dataclass

from gradplan._planner import Schedule, Target


@dataclass(frozen=True)
class Prediction:
    step_seconds: float
    added_seconds: float


def predict(plan: str, ranks: int | None = None) -> Prediction:
    """For the plan as it is, or planned again for more ranks on such links."""
    text = plan.encode()
    schedule = Schedule.plan(text, Target(ranks=ranks)) if ranks else Schedule.open(text)
    predicted = json.loads(schedule.json())["predicted"]["gradplan"]
    return Prediction(predicted["step_us"] / 1e6, predicted["exposed_us"] / 1e6)


def _chain(count: int) -> str:
    lines = ["gradplan graph 1"]
    lines += [f"parameter layers.{i}.weight f32[{64 << i % 5},256]" for i in range(count)]
    lines.append(f"backward duration={400 * count} {{")
    for step in range(count):
        name = f"@layers.{count - 1 - step}.weight"
        lines.append(f"node MmBackward0 at={400 * step} {name}")
        lines.append(f"accumulate at={400 * step + 390} {name}")
    return "\n".join([*lines, "}", "end", ""])


def planning_seconds(parameters: int) -> float:
    """From a graph's text to a schedule's, for a chain of layers."""
    graph, samples = _chain(parameters).encode(), []
    for _ in range(3):
        start = time.perf_counter()
        Schedule.open(graph).text()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
