"""Runs stages in turn, and keeps one report of them up to date."""

import enum
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.bench.markdown import code_block, table
from tools.gpu.shell import Failed, OutOfTime, Shell

_LOG_LINES = 60


class Skipped(Exception):
    """The host lacks something optional. Its text says what."""


class Status(enum.Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    OUT_OF_TIME = "out of time"
    UNFINISHED = "did not finish"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Stage:
    name: str
    budget: float
    """In seconds. A stage also gets what those before it left unused."""
    run: Callable[[Shell], str]
    """Returns Markdown for the report, or raises `Failed` or `Skipped`."""
    is_needed: bool = False
    """Whether those after it are pointless if it fails."""


@dataclass(frozen=True)
class _Outcome:
    status: Status
    text: str = ""
    seconds: float | None = None

    @property
    def is_good(self) -> bool:
        return self.status in (Status.PASSED, Status.SKIPPED)


def _attempt(stage: Stage, shell: Shell) -> _Outcome:
    start = time.monotonic()
    try:
        status, text = Status.PASSED, stage.run(shell)
    except Skipped as reason:
        status, text = Status.SKIPPED, str(reason)
    except Failed as failure:
        status = Status.OUT_OF_TIME if isinstance(failure, OutOfTime) else Status.FAILED
        text = str(failure)
        if output := shell.output().strip():
            text += f"\n\nThe end of its output:\n\n{code_block(output, _LOG_LINES)}"
    except Exception:  # The other stages' results are still worth having.
        status, text = Status.FAILED, code_block(traceback.format_exc(), _LOG_LINES)
    return _Outcome(status, text, time.monotonic() - start)


def _render(preface: str, stages: Sequence[Stage], outcomes: dict[str, _Outcome]) -> str:
    def row(stage: Stage) -> list[str]:
        outcome = outcomes[stage.name]
        seconds = "" if outcome.seconds is None else f"{outcome.seconds:.0f}"
        return [stage.name, outcome.status.value, seconds, f"{stage.budget:.0f}"]

    verdict = "passed" if all(outcome.is_good for outcome in outcomes.values()) else "FAILED"
    parts = [f"# GPU check: {verdict}", preface]
    parts.append(table(["Stage", "Result", "Seconds", "Budget"], map(row, stages)))
    parts += [f"## {name}\n\n{outcome.text}" for name, outcome in outcomes.items() if outcome.text]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def run_stages(stages: Sequence[Stage], preface: str, logs: Path, report: Path) -> bool:
    """Whether all passed. The report is whole at any time, in case this process is killed."""
    outcomes = {stage.name: _Outcome(Status.NOT_RUN) for stage in stages}

    def record(stage: Stage, outcome: _Outcome) -> None:
        outcomes[stage.name] = outcome
        report.write_text(_render(preface, stages, outcomes), encoding="utf-8")

    deadline = time.monotonic()
    for stage in stages:
        deadline += stage.budget
        shell = Shell(logs / f"{stage.name}.log", deadline)
        shell.log.write_text("")
        record(stage, _Outcome(Status.UNFINISHED))
        outcome = _attempt(stage, shell)
        record(stage, outcome)
        print(f"{stage.name}: {outcome.status.value} ({outcome.seconds:.0f} s)", flush=True)
        if stage.is_needed and not outcome.is_good:
            break
    return all(outcome.is_good for outcome in outcomes.values())
