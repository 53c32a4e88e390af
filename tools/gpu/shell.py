"""Runs a stage's programs, and stops them with all their children when its time is up."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.gpu import ROOT

Command = Sequence[str | Path]


class Failed(Exception):
    """Its text is Markdown for the report."""


class OutOfTime(Failed):
    pass


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@dataclass(frozen=True)
class Shell:
    log: Path
    """Takes the output of all programs."""
    deadline: float
    """By `time.monotonic`."""

    def run_together(self, commands: Sequence[Command]) -> list[int]:
        """Returns their exit statuses."""
        with self.log.open("ab") as log, contextlib.ExitStack() as running:
            processes = []
            for command in commands:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                running.callback(_stop, process)
                processes.append(process)
            try:
                return [process.wait(self.deadline - time.monotonic()) for process in processes]
            except subprocess.TimeoutExpired:
                raise OutOfTime("It was stopped when its time was up.") from None

    def run(self, *command: str | Path) -> None:
        (status,) = self.run_together([command])
        if status != 0:
            raise Failed(f"`{shlex.join(map(str, command))}` ended with status {status}.")

    def output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")
