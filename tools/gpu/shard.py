"""A pytest plugin that lets several processes share one list of tests.

Each takes the next test that none has claimed. Results go to files at once, so that they outlast
a process that is stopped.
"""

import json
import os
from pathlib import Path

import pytest


class _Shard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _record(self, test: str, outcome: str, text: str = "", seconds: float = 0) -> None:
        with (self._folder / f"{os.getpid()}.jsonl").open("a") as records:
            print(json.dumps([test, outcome, text, seconds]), file=records)

    def _record_report(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        self._record(report.nodeid, report.outcome, text, getattr(report, "duration", 0))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record_report(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record_report(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for item in session.items:
            self._record(item.nodeid, "not run")
        for index, item in enumerate(session.items):
            try:
                (self._folder / f"{index}.claim").touch(exist_ok=False)
            except FileExistsError:
                continue
            self._record(item.nodeid, "unfinished")
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return True


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shard-folder", type=Path, required=True, help="shared by all processes")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Shard(config.getoption("--shard-folder")))
