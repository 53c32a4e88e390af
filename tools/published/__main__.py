"""Prints the table of docs/memory.md."""

from tools.bench.markdown import table
from tools.published.runs import RUNS, Run


def row(run: Run) -> list[str]:
    rate, size = run.predict()
    speed = [f"{run.tokens_per_second:,}", f"{rate:,.0f} ({rate / run.tokens_per_second - 1:+.0%})"]
    memory = ["", ""]
    if run.gibibytes:
        memory = [f"{run.gibibytes:.1f}", f"{size:.1f} ({size / run.gibibytes - 1:+.0%})"]
    return [run.name, f"`{run.device}`", *speed, *memory]


def comparison() -> str:
    return table(["Run", "Device", "Tokens/s", "Predicted", "GiB", "Predicted"], map(row, RUNS))


if __name__ == "__main__":
    print(comparison())
