"""Trains full-size jobs under `--memory-budget auto`, on two mock GPUs with no arithmetic.

It prints a table, and fails if a job runs out of memory, leaves its card empty, keeps flushing the
allocator's cache, or takes another budget than `gradplan plan` predicts. A job that does not fit
with every layer checkpointed and no budget gets half the batch.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tools.bench.markdown import table
from tools.full_size import LORA_RANK, config_of
from tools.gpu import ROOT

_CONTEXT_MIB = 600
_CARD_MIB = {"h100": 81079, "a100-40gb": 40326, "rtx-4090": 24210}
_STEADY_FROM = 10
_LEAST_FILL = 0.7
_PLAN_TOLERANCE = 0.03


class Job(NamedTuple):
    name: str
    card: str
    options: str
    batch: int = 4


class Condition(NamedTuple):
    name: str
    options: str = ""
    share: float = 1
    taken_gib: int = 0
    settings: str = ""


JOBS = [
    Job("8B LoRA", "h100", "--model 8b"),
    Job("8B LoRA, 256 to 2,048 tokens", "h100", "--model 8b --lengths 256 2048"),
    Job("3B LoRA", "rtx-4090", "--model 3b", batch=2),
    Job("3B LoRA", "a100-40gb", "--model 3b"),
    Job("3B full", "h100", "--model 3b --full"),
]
CONDITIONS = {
    "plain": Condition(""),
    "fraction": Condition("memory fraction 0.5", "--fraction 0.5", share=0.5),
    "taken": Condition("10 GiB taken", "--taken 10", taken_gib=10),
    "spike": Condition("a spike", "--spike"),
    "fixed": Condition("fixed segments", settings="expandable_segments:False"),
}


def _train(job: Job, condition: Condition, log: Path, budget: str) -> str:
    """Returns the standard error of a run that fails."""
    log.write_text("")
    settings = {
        "MOCK_CUDA_DRY": "1",
        "MOCK_CUDA_MIB": str(_CARD_MIB[job.card]),
        "MOCK_CUDA_CONTEXT_MIB": str(_CONTEXT_MIB),
        "PYTORCH_CUDA_ALLOC_CONF": condition.settings,
    }
    launch = f"gradplan run --standalone --nproc-per-node 2 {budget}"
    command = [str(ROOT / "tests/mock_cuda/run"), *launch.split(), "-m", "tools.full_size.train"]
    command += [str(log), *f"--batch {job.batch} {job.options} {condition.options}".split()]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    return done.stderr if done.returncode else ""


def _planned_gib(job: Job, folder: Path) -> float:
    config_of(job.options.split()[1]).save_pretrained(folder)
    command = ["gradplan", "plan", str(folder), "--device", job.card, "--memory-budget", "auto"]
    command += ["--json", *([] if "--full" in job.options else ["--lora-rank", str(LORA_RANK)])]
    return float(json.loads(subprocess.check_output(command))["budget"]["bytes"]) / 2**30


def _row(job: Job, condition: Condition, folder: Path) -> list[str]:
    label = [", ".join(filter(None, [job.name, condition.name])), job.card, str(job.batch)]
    if errors := _train(job, condition, folder / "log", "--memory-budget auto"):
        if job.batch > 1 and "OutOfMemoryError" in _train(job, condition, folder / "log", ""):
            return _row(job._replace(batch=job.batch // 2), condition, folder)
        print(errors, file=sys.stderr)
        return [*label, *[""] * 5, "FAILED"]
    steps = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
    steady = steps[_STEADY_FROM:]
    fullest = max(steady, key=lambda step: step["allocated"])
    said = re.match(
        r".*budget of (\S+) GiB .* of (\d+) of (\d+)", fullest["explanation"], re.DOTALL
    )
    assert said, fullest["explanation"]
    budget, keeps_all = float(said[1]), said[2] == said[3]
    planned = _planned_gib(job, folder) if not condition.name else None
    fill = fullest["allocated"] / (fullest["card"] * condition.share - condition.taken_gib * 2**30)
    flushes = steps[-1]["flushes"] - steps[_STEADY_FROM - 1]["flushes"]
    faults = {
        "too empty": fill < _LEAST_FILL and not keeps_all,
        "flushes": flushes > 1,
        "not as planned": abs((planned or budget) / budget - 1) > _PLAN_TOLERANCE,
    }
    verdict = ", ".join(fault for fault, applies in faults.items() if applies) or "ok"
    sizes = f"{budget:.1f}", f"{planned:.1f}" if planned else ""
    peak = f"{fullest['allocated'] / 2**30:.1f}"
    return [*label, *sizes, peak, f"{fill:.0%}", str(flushes), verdict]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.full_size", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    rows = []
    for name in parser.parse_args().only:
        for job in JOBS:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(_row(job, CONDITIONS[name], Path(folder)))
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ["Job", "Card", "Batch", "Budget", "Planned", "Peak", "Filled", "Flushes"]
    print(table([*header, "Verdict"], rows))
    sys.exit(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    main()
