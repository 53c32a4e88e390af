"""Races a memory budget against checkpoints that are set by hand, on a GPU or on one core."""

import argparse
import gc
import json
from dataclasses import asdict
from pathlib import Path

import torch

from tools.bench.budget.jobs import DESIGNS
from tools.bench.budget.race import host_times, race
from tools.bench.budget.report import draw, host_table, summary


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.budget", description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    add("--rounds", type=int, default=9)
    add("--width", type=int, default=512, help="of the model, as a multiple of 32")
    add("--no-compile", dest="compiles", action="store_false", help="leave torch.compile out")
    add("--host-only", action="store_true", help="measure only the host's time for each operator")
    add("--folder", type=Path, default=Path("build/bench"), help="for the results")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.width < 1 or arguments.width % 32:
        parser.error("--rounds must be positive, and --width a positive multiple of 32")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(1)

    designs = [DESIGNS[name] for name in arguments.jobs]
    hosts = host_table({design.title: host_times(design, device) for design in designs})
    if arguments.host_only:
        print(hosts)
        return
    races = {}
    for design in designs:
        torch.compiler.reset()  # It holds a model, which would count against the next budget.
        gc.collect()
        print(f"{design.title}...", flush=True)
        compiles = arguments.compiles and len(design.lengths) == 1
        races[design.title] = race(design, device, arguments.width, arguments.rounds, compiles)

    report = f"{summary(races)}\n{hosts}"
    times = {title: list(map(asdict, results)) for title, results in races.items()}
    (arguments.folder / "budget.json").write_text(json.dumps(times))
    (arguments.folder / "budget.md").write_text(report)
    draw(races, arguments.folder / "budget.svg")
    print(f"{report}\nThe tables, a chart and every time are in {arguments.folder}.")


if __name__ == "__main__":
    main()
