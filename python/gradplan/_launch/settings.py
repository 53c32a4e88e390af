"""What a launcher tells the processes that it starts, and what they tell it."""

import contextlib
import functools
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

_VARIABLE = "GRADPLAN_LAUNCH"

News = Literal["wrapped", "check-failed"]


@dataclass(frozen=True)
class Launch:
    plan: str | None
    strict: bool
    sync_unwrapped: bool
    memory_budget: str | None
    shard_optimizer: bool | None
    gradient_views: bool
    report: str | None
    check: int
    mailbox: str
    """A folder of the launcher's, which gets an empty file for each piece of news."""

    def inside(self, outer: "Launch") -> "Launch":
        """For a launcher that another has started, whose options count too."""
        shards = outer.shard_optimizer if self.shard_optimizer is None else self.shard_optimizer
        return Launch(
            plan=self.plan or outer.plan,
            strict=self.strict or outer.strict,
            sync_unwrapped=self.sync_unwrapped and outer.sync_unwrapped,
            memory_budget=self.memory_budget or outer.memory_budget,
            shard_optimizer=shards,
            gradient_views=self.gradient_views or outer.gradient_views,
            report=self.report or outer.report,
            check=self.check or outer.check,
            mailbox=outer.mailbox if Path(outer.mailbox).is_dir() else self.mailbox,
        )

    def export(self) -> None:
        """Each Python process that this one starts will run our sitecustomize."""
        folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        os.environ[_VARIABLE] = json.dumps(asdict(self))

    def tell(self, news: News) -> None:
        with contextlib.suppress(OSError):  # The launcher is on another machine, or has ended.
            Path(self.mailbox, news).touch()

    def has_heard(self, news: News) -> bool:
        return Path(self.mailbox, news).exists()


@functools.cache
def current_launch() -> Launch | None:
    """That which started this process, if any did."""
    text = os.environ.get(_VARIABLE)
    return Launch(**json.loads(text)) if text else None
