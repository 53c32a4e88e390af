"""One rank of one benchmark run. `python -m tools.bench` starts these."""

import argparse
import os

import torch
import torch.distributed as dist
import transformers

from tools.bench.contenders import contenders
from tools.bench.measure import Race
from tools.bench.report import table
from tools.bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--share", type=float, help="shape the link to this share of backward")
    parser.add_argument("--init-method", default="env://")
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, arguments.init_method, rank=rank, world_size=size)

    workload = WORKLOADS[arguments.workload]
    race = Race(workload, contenders(workload.ddp_flag), device)
    link = f"link {race.shape_link(arguments.share):.2f}" if arguments.share else "unshaped"
    seconds = race.run(arguments.rounds)
    cpu_seconds = race.all_reduce_cpu_seconds()
    if rank == 0:
        print(table(f"{arguments.workload}, {backend}, {link}", seconds))
        print(f"One all-reduce of all gradients takes {1000 * cpu_seconds:.0f} ms of CPU.")
        print(*race.explain_plan().splitlines()[:2], sep="\n", end="\n\n", flush=True)
    del race
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
