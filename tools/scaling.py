"""Counts the sockets that wrapping adds, and the messages of a steady round, on several ranks.

Nothing here reads gradplan's own accounting. Sockets and segments are the kernel's counts, and
messages are the sends and collectives that torch's profiler sees reach Gloo.
"""

import argparse
import contextlib
import multiprocessing
import os
import socket
import struct
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # Or each rank would import it, which takes longer than the rest.
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile

import gradplan

WIDTH = 32
# Enough for the plan to have been made and retimed.
WARM_ROUNDS = 20
# tcpi_bytes_acked and tcpi_data_segs_out, in Linux's struct tcp_info.
TCP_INFO = struct.Struct("120xQ28xI")


class Cost(NamedTuple):
    """One rank's. All but the sockets are for one round."""

    group_sockets: int
    added_sockets: int
    messages: float
    segments: float
    bytes: float


HEADINGS = (
    "Ranks",
    "Sockets of the Gloo group",
    "Sockets that wrapping adds",
    "Messages a round",
    "TCP segments a round",
    "Bytes a round",
)


def open_sockets() -> dict[str, int]:
    """This process's descriptors of sockets, by a name that a later socket does not reuse."""
    found = {}
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):  # The listing's own descriptor.
            found[str(entry.readlink())] = int(entry.name)
    return {name: descriptor for name, descriptor in found.items() if name.startswith("socket:")}


@contextlib.contextmanager
def new_sockets() -> Iterator[list[int]]:
    """Yields a list that holds, afterwards, the descriptors of those opened and still open."""
    before = open_sockets()
    added: list[int] = []
    yield added
    added += [descriptor for name, descriptor in open_sockets().items() if name not in before]


def _sent_on(descriptors: list[int]) -> Counter[str]:
    total: Counter[str] = Counter()
    for descriptor in descriptors:
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
        total.update(dict(zip(("bytes", "segments"), TCP_INFO.unpack(info), strict=True)))
    return total


def _train(net: nn.Module, rounds: int) -> None:
    for _ in range(rounds):
        net.zero_grad()
        net(torch.randn(4, WIDTH)).sum().backward()


@contextlib.contextmanager
def _counted_messages() -> Iterator[Counter[str]]:
    """Counts what Gloo is asked to send, on any thread. Only gradients travel as floats."""
    counts: Counter[str] = Counter()
    everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with profile(
        activities=[ProfilerActivity.CPU], record_shapes=True, experimental_config=everywhere
    ) as profiler:
        yield counts
    for event in profiler.profiler.kineto_results.events():
        name = event.name()
        is_bucket = name == "gloo:all_reduce" and event.dtypes() == ["float"]
        if name.startswith("gloo:") and name != "gloo:recv" and not is_bucket:
            counts[name] += 1


def _measure_rank(rank: int, size: int, store: str, rounds: int) -> Cost:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    with new_sockets() as of_group:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    with new_sockets() as added:
        net = gradplan.PlannedDataParallel(
            nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
        )
        _train(net, WARM_ROUNDS)
    before = _sent_on(added)
    with _counted_messages() as messages:
        _train(net, rounds)
    sent = _sent_on(added) - before
    dist.barrier()
    for_round = (count / rounds for count in (messages.total(), sent["segments"], sent["bytes"]))
    return Cost(len(of_group), len(added), *for_round)


def measure(size: int, rounds: int) -> Cost:
    """Each figure is the largest of any rank."""
    # Forked ranks share one import of torch, so that many fit on a small machine.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(size, multiprocessing.get_context("fork")) as pool,
    ):
        ranks = [
            pool.submit(_measure_rank, rank, size, f"{folder}/store", rounds)
            for rank in range(size)
        ]
        return Cost(*map(max, zip(*(rank.result() for rank in ranks), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.scaling", description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[2, 4, 8, 16], metavar="RANKS")
    parser.add_argument("--rounds", type=int, default=50, help="how many to average over")
    arguments = parser.parse_args()
    if min(arguments.sizes) < 2 or arguments.rounds < 1:
        parser.error("it takes at least 2 ranks and 1 round")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # On shared cores, Gloo's thread would preempt the holder of a lock and then spin on it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    print(f"| {' | '.join(HEADINGS)} |\n{'|---:' * len(HEADINGS)}|", flush=True)
    for size in arguments.sizes:
        figures = (f"{round(figure, 1):g}" for figure in (size, *measure(size, arguments.rounds)))
        print(f"| {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
