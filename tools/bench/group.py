"""Makes the one process group that all contenders use."""

import os

import torch.distributed as dist


def join_group(backend: str, init_method: str, rank: int, size: int) -> None:
    """Gloo's threads get the batch policy, under which they preempt nobody.

    A rank has one core, where they would otherwise preempt a lock's holder and then spin on it.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    if backend == "gloo":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # New threads inherit it.
    try:
        dist.init_process_group(backend, init_method, rank=rank, world_size=size)
    finally:
        os.sched_setscheduler(0, policy, priority)
