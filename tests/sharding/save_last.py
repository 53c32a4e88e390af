"""Trains on three ranks, of which rank 0 saves when the others have got to their end."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

import gradplan
from gradplan._sharding.entries import Share


def die_at_second_request(answer=Share.answer):
    def answer_once(self, index):
        if vars(self).setdefault("first", index) != index:
            os.kill(os.getpid(), signal.SIGKILL)
        return answer(self, index)

    Share.answer = answer_once


def train(rank, folder, ending):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    if (rank, ending) == (2, "kill"):
        die_at_second_request()
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(5)))
    net = gradplan.PlannedDataParallel(model, shard_optimizer=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        if (rank, ending, step) == (2, "early", 2):
            sys.exit(3)
        net(torch.randn(2, 8)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()
    if rank == 0:
        time.sleep(1)
        try:
            torch.save(optimizer.state_dict(), Path(folder, "state.pt"))
        except RuntimeError as error:
            print(error, flush=True)
    if ending == "fail":
        raise KeyboardInterrupt


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=train, args=(rank, *sys.argv[1:])) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    print("exit codes", [process.exitcode for process in ranks])
    for process in ranks:
        process.kill()
