"""Pieces of a Markdown report."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty if there are no rows."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if len(lines) > 2 else ""


def code_block(text: str, last_lines: int) -> str:
    return "\n".join(["````", *text.strip().splitlines()[-last_lines:], "````"])
