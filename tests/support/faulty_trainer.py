"""A trainer to start as a real process: `faulty_trainer.py FOLDER FAULT`.

In step 2, rank 1 meets its fault halfway through backward. Each step is saved, and resumed from.
"""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import gradplan
from support.models import Chain, cost, data, in_backward
from support.reference import TINY_MB

STEPS = 5
FAULTS = {
    "none": lambda: None,
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "interrupted": lambda: (signal.raise_signal(signal.SIGINT), time.sleep(60)),
    "cut": lambda: subprocess.run(
        ["ip", "link", "set", os.environ["GLOO_SOCKET_IFNAME"], "down"], check=True
    ),
}


def main(folder, fault):
    timeout = timedelta(seconds=int(os.environ.get("TIMEOUT", "60")))
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank, has_restarted = dist.get_rank(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    dist.barrier()  # Imports take each rank a time of its own.
    torch.manual_seed(0)
    model, saved = Chain(reentrant=True), folder / "saved.pt"
    first, weights = torch.load(saved) if saved.exists() else (0, model.state_dict())
    model.load_state_dict(weights)
    group = dist.new_group(timeout=timeout)
    net = gradplan.PlannedDataParallel(model, process_group=group, bucket_cap_mb=TINY_MB)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(first, STEPS):
        torch.manual_seed(10 * step + rank)
        layers = {2} if (step, rank) == (2, 1) and not has_restarted else set()
        optimizer.zero_grad()
        loss = cost(net(data(), after_layer=in_backward(FAULTS[fault], at=layers)))
        (folder / f"rank {rank} is in step {step}").touch()
        loss.backward()
        optimizer.step()
        if rank == 0:
            torch.save((step + 1, model.state_dict()), folder / "draft.pt")
            (folder / "draft.pt").replace(saved)
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
