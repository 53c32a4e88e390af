"""Starts two ranks, and makes the one process group that all contenders use."""

import os
import subprocess
import sys
import tempfile
import time

import torch.distributed as dist

from tools.bench import link


def launch(module: str, arguments: list[str], namespaces: list[str] | None) -> None:
    cores = sorted(os.sched_getaffinity(0))
    interface = link.INTERFACE if namespaces else "lo"
    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        for rank in range(2):
            command = ["ip", "netns", "exec", namespaces[rank]] if namespaces else []
            command += ["taskset", "-c", str(cores[rank % len(cores)]), sys.executable]
            command += ["-m", module, f"--init-method=file://{folder}/store"]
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
