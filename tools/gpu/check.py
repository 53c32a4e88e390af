"""Builds gradplan for this Python, checks it on a GPU, and writes one report.

It needs torch, pytest, a compiler, CMake and the kit from `make gpu-stage`, and no network.
"""

import argparse
import math
import os
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from tools.bench.markdown import code_block
from tools.gpu import IS_MOCK, KIT, ROOT
from tools.gpu.build import build, python_in
from tools.gpu.shell import Failed, Shell
from tools.gpu.stages import Skipped, Stage, run_stages
from tools.gpu.suite import run_tests

_PREFACE = (
    "**All figures are from mock GPUs.** Their times mean nothing."
    if IS_MOCK
    else "On CUDA, over NCCL. Ranks that share a card take turns on it and talk through sockets, "
    "so the figures compare contenders and do not predict a cluster's."
)
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Or every process would compile transformers again.
    "PYTHONUNBUFFERED": "1",
}
_OPTIONAL = ("times", "race", "demo", "tests")
_DEMO_LINES = 100


def _describe_host(shell: Shell) -> str:
    shell.run(sys.executable, "-W", "ignore", "-m", "tools.gpu.host")
    return shell.output()


def measure(python: Path, measurement: str, device: str, shell: Shell) -> str:
    output = shell.log.with_suffix(".md")
    output.write_text("")
    try:
        shell.run(python, "-m", "tools.gpu.ranks", measurement, device, output)
    except Failed as failure:
        raise type(failure)(f"{output.read_text()}\n{failure}".strip()) from None
    return output.read_text()


def _run_demo(python: Path, shell: Shell) -> str:
    probe = replace(shell, log=shell.log.with_name("demo-imports.log"))
    probe.log.write_text("")
    if probe.run_together([[python, "-c", "import peft, transformers"]]) != [0]:
        raise Skipped(f"Its dependencies do not import.\n\n{code_block(probe.output(), 3)}")
    shell.run(python, ROOT / "examples" / "demo.py", "--device=cuda")
    return code_block(shell.output(), _DEMO_LINES)


def stages_for(arguments: argparse.Namespace) -> list[Stage]:
    """The budgets add up to 570 s. The tests come last, and so get all the time that is left."""
    python = python_in(arguments.folder)
    selection = ["--device=cuda", *(["-k", arguments.k] if arguments.k else [])]
    stages = [
        Stage("host", 30, _describe_host, is_needed=True),
        Stage("build", 210, partial(build, KIT, arguments.folder), is_needed=True),
        Stage("times", 40, partial(measure, python, "times", "cuda")),
        Stage("race", 90, partial(measure, python, "race", "cuda")),
        Stage("demo", 60, partial(_run_demo, python)),
        Stage("tests", 140, partial(run_tests, python, selection, arguments.shards)),
    ]
    chosen = [stage for stage in stages if stage.is_needed or stage.name in arguments.only]
    share = sum(stage.budget for stage in stages) / sum(stage.budget for stage in chosen)
    return [replace(s, budget=s.budget * share * arguments.time_scale) for s in chosen]


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu.check", description=__doc__)
    add = parser.add_argument
    add("--time-scale", type=float, default=1, help="multiplies the budgets, made for 16 cores")
    add("--shards", type=int, help="pytest processes (default: one for two cores)")
    add("--only", nargs="+", choices=_OPTIONAL, default=_OPTIONAL, help="what follows the build")
    add("-k", metavar="EXPRESSION", help="chooses among the tests, as in pytest")
    add("--folder", type=Path, default=ROOT / "build" / "gpu", help="for the build and the logs")
    arguments = parser.parse_args(words)
    if arguments.shards is None:
        arguments.shards = max(1, len(os.sched_getaffinity(0)) // 2)
    if arguments.shards < 1:
        parser.error("--shards must be at least 1")
    if not 0 < arguments.time_scale < math.inf:
        parser.error("--time-scale must be a positive number")
    arguments.folder = arguments.folder.resolve()
    return arguments


def main() -> None:
    arguments = parse(sys.argv[1:])
    report = Path(os.environ.get("OUT") or arguments.folder) / "gpu-check.md"
    try:
        for folder in (arguments.folder, report.parent):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make the folder {error.filename}: {error.strerror}")
    os.environ.update(_ENVIRONMENT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding stops the children.
    print(f"The report is {report}, and the logs are in {arguments.folder}.", flush=True)
    try:
        passed = run_stages(stages_for(arguments), _PREFACE, arguments.folder, report)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The report has the stages that ended.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
