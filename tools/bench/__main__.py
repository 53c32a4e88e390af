"""Runs the benchmark on two CPU ranks, each pinned to a core."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.bench import link
from tools.bench.chart import draw
from tools.bench.report import details, summary
from tools.bench.results import Result

Run = tuple[str, float | None]

LOOPBACK = "loopback"
# Memory is measured in a workload's first run.
DEFAULT_RUNS: list[Run] = [
    *(("tied-lm", share) for share in (0.7, 0.3, 1.5, None)),
    ("tied-lm-non-reentrant", 0.7),
    *(("lora-pair", share) for share in (0.7, 0.3, 1.5, None)),
    ("many-small", None),
    ("branchy", 0.7),
    *((workload, share) for workload in ("resnet-50", "distilgpt2") for share in (0.7, None)),
]


def workload_and_link(text: str) -> Run:
    workload, _, speed = text.partition(":")
    if speed in ("", LOOPBACK):
        return workload, None
    if not 0 < float(speed) < 100:
        raise ValueError(speed)
    return workload, float(speed)


def launch(arguments: list[str], namespaces: list[str] | None) -> None:
    cores = sorted(os.sched_getaffinity(0))
    interface = link.INTERFACE if namespaces else "lo"
    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        for rank in range(2):
            command = ["ip", "netns", "exec", namespaces[rank]] if namespaces else []
            command += ["taskset", "-c", str(cores[rank % len(cores)]), sys.executable]
            command += ["-m", "tools.bench.rank", f"--init-method=file://{folder}/store"]
            settings = {"RANK": str(rank), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
            settings |= {"GLOO_SOCKET_IFNAME": interface, "HF_HUB_OFFLINE": "1"}
            ranks.append(subprocess.Popen([*command, *arguments], env=os.environ | settings))
        try:
            while not any(statuses := [process.poll() for process in ranks]) and None in statuses:
                time.sleep(1)
        finally:
            for process in ranks:
                process.kill()
    if any(statuses):
        sys.exit(f"A rank of {arguments[0]} failed.")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument(
        "runs",
        nargs="*",
        type=workload_and_link,
        default=DEFAULT_RUNS,
        metavar="WORKLOAD:LINK",
        help=f"LINK is '{LOOPBACK}', or the share of backward that reducing all gradients takes "
        "(default: all that docs/performance.md reports)",
    )
    parser.add_argument("--rounds", type=int, help="default: each workload's own")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for the results")
    parser.add_argument("--resume", action="store_true", help="keep the runs that the folder has")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    return arguments


def main() -> None:
    arguments = _parse()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    runs: list[Run] = arguments.runs
    # The namespaces have no route out, so pretrained weights must be here first.
    if status := subprocess.call([sys.executable, "-m", "tools.bench.workloads", *dict(runs)]):
        sys.exit(status)

    results: list[Result] = []
    with link.namespaces() as namespaces:
        if namespaces is None:
            print("A shaped link needs root and iproute2, so all runs use loopback.\n", flush=True)
            runs = [(workload, None) for workload in dict(runs)]
        for workload, share in runs:
            output = arguments.folder / f"{workload}-{share or LOOPBACK}.json"
            options = [workload, f"--output={output}", "--quiet"]
            options += [f"--share={share}"] if share else []
            options += [f"--rounds={arguments.rounds}"] if arguments.rounds else []
            if not (arguments.resume and output.exists()):
                launch(options, namespaces if share else None)
                if all(result.workload != workload for result in results):
                    launch([*options, "--weigh"], namespaces if share else None)
                print(details(Result.load(output)), flush=True)
            results.append(Result.load(output))

    report = summary(results)
    (arguments.folder / "report.md").write_text(report)
    draw(results, arguments.folder / "chart.svg")
    print(f"{report}\nThe tables, a chart and every step's time are in {arguments.folder}.")


if __name__ == "__main__":
    main()
