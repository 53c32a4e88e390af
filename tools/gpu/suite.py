"""Runs tests in several pytest processes, and sums up their results."""

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tools.bench.markdown import code_block, table
from tools.gpu.shell import Failed, OutOfTime, Shell

# Of a test's records, the one that is latest in this list counts.
_OUTCOMES = ("not run", "unfinished", "passed", "skipped", "failed")
# The second form is how transformers asks for an optional package.
_MISSING = re.compile(
    r"(?:ModuleNotFoundError: No module named '(\w+)'"
    r"|ImportError: .*`pip install (?:-U )?(\w+).*)\s*\Z"
)
_NEVER_OPTIONAL = ("torch", "gradplan", "support", "tools")
_TRACEBACK_LINES = 25
_SLOWEST = 3


class _Result(NamedTuple):
    test: str
    outcome: str
    text: str
    seconds: float


def _excuse_missing_import(result: _Result) -> _Result:
    missing = _MISSING.search(result.text)
    if missing and (package := missing[1] or missing[2]) not in _NEVER_OPTIONAL:
        return result._replace(outcome="skipped", text=f"needs {package}")
    return result


def _read(folder: Path) -> list[_Result]:
    records = [
        _excuse_missing_import(_Result(*json.loads(line)))
        for file in folder.glob("*.jsonl")
        for line in file.read_text().split("\n")[:-1]  # The last may have been cut short.
    ]
    records.sort(key=lambda record: _OUTCOMES.index(record.outcome))
    return sorted({record.test: record for record in records}.values())


def _describe_failures(failures: list[_Result]) -> list[str]:
    """Those that end in the same line share one traceback."""
    alike: dict[str, list[_Result]] = {}
    for failure in failures:
        alike.setdefault(failure.text.strip().rpartition("\n")[2], []).append(failure)
    return [
        f"### `{first.test}`\n\n{code_block(first.text, _TRACEBACK_LINES)}\n\n"
        + table(["Failed with the same last line"], ([f"`{other.test}`"] for other in others))
        for first, *others in alike.values()
    ]


def _summarize(results: list[_Result]) -> str:
    groups = {name: [r for r in results if r.outcome == name] for name in _OUTCOMES}
    counts = ", ".join(f"{len(group)} {name}" for name, group in groups.items() if group)
    slowest = sorted(results, key=lambda result: -result.seconds)[:_SLOWEST]
    skipped = ([f"`{r.test}`", " ".join(r.text.split())] for r in groups["skipped"])
    not_run = sorted({result.test.partition("::")[0] for result in groups["not run"]})
    parts = [
        f"{counts or 'No test was found'}.",
        table(["Skipped", "Why"], skipped),
        table(["Started and did not finish"], ([f"`{r.test}`"] for r in groups["unfinished"])),
        table(["Has tests that were not run"], ([f"`{module}`"] for module in not_run)),
        table(["Slowest", "Seconds"], ([f"`{r.test}`", f"{r.seconds:.1f}"] for r in slowest)),
        *_describe_failures(groups["failed"]),
    ]
    return "\n\n".join(part.strip() for part in parts if part)


def run_tests(python: Path, arguments: Sequence[str], shards: int, shell: Shell) -> str:
    """A test or module that fails for want of an optional package counts as skipped."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(python), "-m", "pytest", "-p", "tools.gpu.shard", f"--shard-folder={folder}"]
        command += ["-p", "no:cacheprovider", "-qq", "-rN", "--tb=short", "--no-summary"]
        commands = [[*command, *arguments]] * shards
        try:
            statuses = shell.run_together(commands)
        except OutOfTime:
            raise OutOfTime(_summarize(_read(Path(folder)))) from None
        results = _read(Path(folder))
    outcomes = {result.outcome for result in results}
    # A status of 1 says only that a test failed, which a missing import may excuse.
    if outcomes - {"skipped"} != {"passed"} or not set(statuses) <= {0, 1}:
        raise Failed(f"pytest's exit statuses: {statuses}. {_summarize(results)}")
    return _summarize(results)
