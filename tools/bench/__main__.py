"""Runs the benchmark on two CPU ranks, each pinned to a core."""

import argparse
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tools.bench import link
from tools.bench.chart import draw
from tools.bench.group import launch
from tools.bench.profile import can_sample
from tools.bench.report import details, summary
from tools.bench.results import Result

LOOPBACK = "loopback"
# Memory is measured in a workload's first run.
DEFAULT_RUNS = [
    "tied-lm:0.7:40",
    "lora-pair:0.7:20",
    "many-small:loopback:250",
    "branchy:0.7:40",
    "resnet-50:0.7:20",
    "resnet-50:loopback:30",
    "distilgpt2:0.7:12",
    "distilgpt2:loopback:20",
    "tied-lm-non-reentrant:0.7:10",
    "tied-lm:0.3:10",
    "tied-lm:1.5:10",
    "tied-lm:loopback:15",
]


class Run(NamedTuple):
    workload: str
    share: float | None
    rounds: int


def parse_run(text: str) -> Run:
    found = re.fullmatch(rf"([\w-]+):({LOOPBACK}|\d{{1,2}}(?:\.\d+)?)(?::(\d+))?", text)
    if found:
        run = Run(found[1], None if found[2] == LOOPBACK else float(found[2]), int(found[3] or 15))
        if run.share != 0 and run.rounds >= 2:
            return run
    raise argparse.ArgumentTypeError(
        f"'{text}' is not like tied-lm:0.7 or many-small:{LOOPBACK}:60"
    )


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument(
        "runs",
        nargs="*",
        type=parse_run,
        default=[parse_run(run) for run in DEFAULT_RUNS],
        metavar="WORKLOAD:LINK[:ROUNDS]",
        help=f"LINK is '{LOOPBACK}', or the share of backward that reducing all gradients takes "
        "(default: every workload, and tied-lm on several links)",
    )
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for the results")
    parser.add_argument("--resume", action="store_true", help="keep the runs that the folder has")
    parser.add_argument("--no-memory", dest="memory", action="store_false", help="only time")
    parser.add_argument("--profile", action="store_true", help="also say where the time goes")
    arguments = parser.parse_args()
    if arguments.profile and not can_sample():
        parser.error("--profile needs Linux's perf, and the right to sample every process")
    return arguments


def main() -> None:
    arguments = _parse()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    runs: list[Run] = arguments.runs
    first_runs = {run.workload: run for run in reversed(runs)}
    # The namespaces have no route out, so pretrained weights must be here first.
    if status := subprocess.call([sys.executable, "-m", "tools.bench.workloads", *first_runs]):
        sys.exit(status)

    results: list[Result] = []
    with link.namespaces() as namespaces:
        if namespaces is None:
            print("A shaped link needs root and iproute2, so all runs use loopback.\n", flush=True)
            runs = [run._replace(share=None) for run in runs if run is first_runs[run.workload]]
        for workload, share, rounds in runs:
            output = arguments.folder / f"{workload}-{share or LOOPBACK}.json"
            options = [workload, f"--rounds={rounds}", f"--output={output}", "--quiet"]
            options += [f"--share={share}"] if share else []
            options += ["--profile"] if arguments.profile else []
            if not (arguments.resume and output.exists()):
                launch("tools.bench.rank", options, namespaces if share else None)
                if arguments.memory and all(result.workload != workload for result in results):
                    weighing = [*options, "--weigh"]
                    launch("tools.bench.rank", weighing, namespaces if share else None)
                print(details(Result.load(output)), flush=True)
            results.append(Result.load(output))

    report = summary(results)
    (arguments.folder / "report.md").write_text(report)
    draw(results, arguments.folder / "chart.svg")
    print(f"{report}\nThe tables, a chart and every step's time are in {arguments.folder}.")


if __name__ == "__main__":
    main()
