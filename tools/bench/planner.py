"""Asks `gradplan-opt` for predictions, and times it."""

import re
import statistics
import subprocess
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

_OPT = Path(sysconfig.get_path("scripts"), "gradplan-opt")


@dataclass(frozen=True)
class Prediction:
    step_seconds: float
    added_seconds: float


def _run(text: str, *arguments: str) -> str:
    command = [str(_OPT), "-", *arguments]
    return subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout


def predict(plan: str, ranks: int | None = None) -> Prediction:
    """For the plan as it is, or planned again for more ranks on such links."""
    words = _run(plan, "--explain", f"--link-ranks={ranks}" if ranks else "--reprint")
    found = re.search(r"predicted to take ([\d.]+) ms, of which ([\d.]+) ms", words)
    assert found is not None, words
    return Prediction(float(found[1]) / 1000, float(found[2]) / 1000)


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
    graph, samples = _chain(parameters), []
    for _ in range(3):
        start = time.perf_counter()
        _run(graph)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
