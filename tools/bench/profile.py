"""Says what the ranks' cores did during each contender's steps, from `perf`'s samples."""

import bisect
import contextlib
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# A sample counts for the first whose pattern matches its thread's name and its file.
PARTS = {
    "Idle": r"^swapper ",
    "Gloo": r"^(gloo|pt_gloo)",
    "Kernel": r"\[kernel",
    "gradplan": r"/_native\.",
    "libc": r"/libc\.so",
    "torch and the rest": r"",
}
_HERTZ = 997  # A prime, so as not to keep time with the scheduler's tick.
_START_UP_SECONDS = 2
_SAMPLE = re.compile(r"\s*(?P<thread>.*?)\s+(?P<at>\d+\.\d+):\s+\w+ \((?P<file>.*)\)")

Profile = dict[str, dict[str, float]]
"""For each contender and part, the mean seconds of a core in a step."""


class Step(NamedTuple):
    start: float
    seconds: float
    contender: str


def can_sample() -> bool:
    if not shutil.which("perf"):
        return False
    command = ["perf", "stat", "--all-cpus", "--event=cpu-clock", "true"]
    return subprocess.run(command, capture_output=True).returncode == 0


def attribute(samples: str, steps: list[Step], cores: int) -> Profile:
    """Takes the output of `perf script`, and the steps in order."""
    counts = Counter(step.contender for step in steps)
    profile = {name: dict.fromkeys(PARTS, 0.0) for name in counts}
    for sample in filter(None, map(_SAMPLE.fullmatch, samples.splitlines())):
        at, place = float(sample["at"]), f"{sample['thread']} {sample['file']}"
        start, seconds, name = steps[bisect.bisect(steps, at, key=lambda step: step.start) - 1]
        if start <= at < start + seconds:
            part = next(part for part, pattern in PARTS.items() if re.search(pattern, place))
            profile[name][part] += 1 / (_HERTZ * cores * counts[name])
    return profile


@contextlib.contextmanager
def sampling(cores: list[int], steps: list[Step]) -> Iterator[Profile]:
    """Yields a profile that holds, afterwards, the steps that `steps` has by then."""
    profile: Profile = {}
    with tempfile.TemporaryDirectory() as folder:
        data = str(Path(folder, "samples"))
        record = ["perf", "record", "--quiet", "--event=cpu-clock", "--clockid=CLOCK_MONOTONIC"]
        record += [f"--cpu={','.join(map(str, cores))}", f"--freq={_HERTZ}", f"--output={data}"]
        with subprocess.Popen(record) as perf:
            try:
                time.sleep(_START_UP_SECONDS)
                yield profile
            finally:
                perf.terminate()
        script = ["perf", "script", f"--input={data}", "--fields=comm,time,ip,dso"]
        samples = subprocess.run(script, check=True, capture_output=True, text=True).stdout
    profile |= attribute(samples, steps, len(cores))
