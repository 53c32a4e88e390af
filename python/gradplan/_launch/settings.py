"""What a launcher tells the processes that it starts, and what they tell it."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

_VARIABLE = "GRADPLAN_LAUNCH"

News = Literal[
    "wrapped", "budgeted", "warned", "check-begun", "check-ended", "check-passed", "check-failed"
]


@dataclass(frozen=True)
class Launch:
    """The names are those of the launcher's parsed options."""

    plan: str | None = None
    strict: bool = False
    sync_unwrapped: bool = True
    memory_budget: str | None = None
    shard_optimizer: bool | None = None
    gradient_views: bool = False
    report: str | None = None
    check: int = 0
    mailboxes: Sequence[str] = ()
    """A folder of the launcher's, and one of each around it. Each kind of news has a file there."""

    def export(self) -> None:
        """Each Python process that this one starts will run our sitecustomize."""
        folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        os.environ[_VARIABLE] = json.dumps(asdict(self))

    def tell(self, news: News) -> bool:
        """Returns whether no process has told this launcher the same before."""
        places = [_append_mark(Path(mailbox, news)) for mailbox in self.mailboxes]
        return places[0] <= 1

    def times_heard(self, news: News) -> int:
        file = Path(self.mailboxes[0], news)
        return file.stat().st_size if file.exists() else 0


def _append_mark(file: Path) -> int:
    """Returns how many marks there are with this one."""
    try:
        with file.open("ab", buffering=0) as marks:
            marks.write(b".")
            return marks.tell()
    except OSError:  # The launcher is on another machine, or has ended.
        return 0


@functools.cache
def current_launch() -> Launch | None:
    """That which started this process, if any did."""
    text = os.environ.get(_VARIABLE)
    return Launch(**json.loads(text)) if text else None
