"""Shows the owner of an unchanged script what a wrapper has done."""

import json
import re
import sys
from collections import Counter
from multiprocessing.util import Finalize
from pathlib import Path

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradplan import _files, _native
from gradplan._launch.settings import Launch
from gradplan._planner import Schedule

# The first round is traced and the next five are timed, so this leaves some steady ones.
_TIMELINE_ROUNDS = 10
_stems_in_use: Counter[str] = Counter()


def _new_stem(model: str) -> str:
    """For file names that no other wrapper of the job has."""
    stem = re.sub(r"\W", "_", model)[:100]
    _stems_in_use[stem] += 1
    copy = f"-{_stems_in_use[stem]}" if _stems_in_use[stem] > 1 else ""
    return stem + copy + (f"-rank{dist.get_rank()}" if dist.get_rank() else "")


class Reporter:
    """Only the first rank of the wrapper's group prints and writes."""

    def __init__(
        self, launch: Launch, wrapper: DistributedDataParallel, native: _native.DataParallel
    ) -> None:
        self._launch, self._native = launch, native
        self._model = type(wrapper.module).__name__
        self._flags = bool(wrapper.find_unused_parameters), bool(wrapper.static_graph)
        self._speaks = wrapper.process_group.rank() == 0
        self._owes_verdict = launch.check > 0
        self._stem = _new_stem(self._model) if launch.report and self._speaks else None
        self._records_timeline = self._stem is not None
        if self._records_timeline:
            native.start_timeline()
        launch.tell("wrapped")

    def finish_with(self, owner: object) -> None:
        """Or with the process. Unlike `atexit`, this also runs in a forked worker."""
        Finalize(owner, self._finish, exitpriority=0)

    def before_forward(self) -> None:
        if self._owes_verdict and (audit := self._native.audit()) and audit.is_over:
            self._give_verdict(audit)
        if self._records_timeline and self._native.counts().rounds >= _TIMELINE_ROUNDS:
            self.write_report()  # The job may yet be killed.

    def write_report(self) -> None:
        """The first call ends the timeline."""
        if not self._launch.report or not self._stem:
            return
        run = json.loads(self._native.summarize(self._model, *self._flags).json)
        report = {"run": run, "plan": None}
        files = {}
        if plan := self._native.plan():
            schedule = Schedule.open(plan.encode())
            report["plan"] = json.loads(schedule.json())
            files = {"plan": plan, "html": schedule.html(self._model.encode())}
        files["json"] = json.dumps(report, indent=2)
        if self._records_timeline:
            self._records_timeline = False
            files["timeline.json"] = self._native.take_timeline()
        try:
            Path(self._launch.report).mkdir(parents=True, exist_ok=True)
            for suffix, text in files.items():
                _files.write_text(Path(self._launch.report, f"{self._stem}.{suffix}"), text)
        except OSError as error:  # That is no reason to stop training.
            self._stem = None
            self._say(f"gradplan: cannot write the report: {error}\n")

    def _give_verdict(self, audit: _native.AuditResult) -> None:
        self._owes_verdict = False
        if audit.has_failed:  # The script may have caught the exception.
            self._launch.tell("check-failed")
        self._say(audit.words + "\n")

    def _finish(self) -> None:
        if self._owes_verdict and (audit := self._native.audit()):
            self._give_verdict(audit)
        if self._speaks:
            self.write_report()
            where = f"  The report is in {self._launch.report}.\n" if self._stem else ""
            self._say(self._native.summarize(self._model, *self._flags).words + where)

    def _say(self, text: str) -> None:
        if self._speaks:
            print(text, end="", file=sys.stderr, flush=True)
