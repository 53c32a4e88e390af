"""What one run of the benchmark measured."""

from __future__ import annotations

import json
import random
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tools.bench.profile import Profile

LIMIT = "no communication"
FLOOR = "the traffic alone"
GRADPLAN = "gradplan"
DDP = "DDP, default buckets"
TUNED = "DDP, hand-tuned"
REPLICATE = "FSDP2 replicate"
DDP_WITHOUT_VIEWS = "DDP, no views"
AFTERWARDS = "reducing after backward"
GRADPLAN_WITH_VIEWS = "gradplan, views"
OURS = (GRADPLAN, GRADPLAN_WITH_VIEWS)
NOT_PEERS = (LIMIT, FLOOR, *OURS)


def ratios(times: list[float], base: list[float]) -> list[float]:
    """Round by round, since the machine's speed drifts. Either may have left the race early."""
    return [time / reference for time, reference in zip(times, base, strict=False)]


@dataclass(frozen=True)
class Result:
    workload: str
    backend: str
    link: float | None
    """The share of backward that was asked for. None on an unshaped link."""
    achieved_link: float
    seconds: dict[str, list[float]]
    peak_bytes: dict[str, int]
    all_reduce_cpu_seconds: float
    plan: str
    profile: Profile = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.workload}, {f'link {self.link}' if self.link else 'unshaped'}"

    def quartiles(self, name: str) -> list[float]:
        """Of the contender's step over the limit."""
        return statistics.quantiles(
            ratios(self.seconds[name], self.seconds[LIMIT]), n=4, method="inclusive"
        )

    def over_gradplan(self, name: str, ours: str = GRADPLAN) -> float:
        return statistics.median(ratios(self.seconds[name], self.seconds[ours]))

    def lead(self, ours: str) -> tuple[float, float, float]:
        """The closest peer's step over ours, within a 90% bootstrap interval."""
        peers = [name for name in self.seconds if name not in NOT_PEERS]
        closest = min(peers, key=lambda name: self.over_gradplan(name, ours))
        paired, dice = ratios(self.seconds[closest], self.seconds[ours]), random.Random(0)
        medians = [statistics.median(dice.choices(paired, k=len(paired))) for _ in range(2000)]
        low, *_, high = statistics.quantiles(medians, n=20)
        return low, statistics.median(paired), high

    def exposed_seconds(self, name: str) -> float:
        pairs = zip(self.seconds[name], self.seconds[LIMIT], strict=False)
        return statistics.median(time - limit for time, limit in pairs)

    def best(self, prefix: str) -> str | None:
        """The fastest contender whose name starts so."""
        names = [name for name in self.seconds if name.startswith(prefix)]
        return min(names, key=lambda name: self.quartiles(name)[1], default=None)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(path: Path) -> Result:
        return Result(**json.loads(path.read_text()))
