"""Runs one measurement on two ranks, and writes its part of the report."""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from tools.gpu import plan_times, race
from tools.gpu.workloads import SIZES

_RANKS = 2
_MEASUREMENTS = {"times": plan_times, "race": race}


def _run_rank(rank: int, store: str, measurement: str, kind: str, output: Path) -> None:
    devices = importlib.import_module("support.devices")  # The tests', which has no annotations.
    devices.enter(kind, rank)
    torch.set_default_device(None)  # A default device slows every call from Python.
    dist.init_process_group(devices.BACKENDS[kind], store, rank=rank, world_size=_RANKS)
    device = torch.device(kind, torch.accelerator.current_device_index())
    passed, text = _MEASUREMENTS[measurement].run(device)
    if rank == 0:
        output.write_text(text, encoding="utf-8")
    devices.assert_no_race()
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(not passed)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu.ranks", description=__doc__)
    parser.add_argument("measurement", choices=_MEASUREMENTS)
    parser.add_argument("device", choices=SIZES)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shared = (f"file://{folder}/store", arguments.measurement, arguments.device)
        try:
            torch.multiprocessing.spawn(_run_rank, (*shared, arguments.output), nprocs=_RANKS)
        except torch.multiprocessing.ProcessExitedException as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
