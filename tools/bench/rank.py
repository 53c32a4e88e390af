"""One rank of one benchmark run. `python -m tools.bench` or torchrun starts these."""

import argparse
import os
import statistics
import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn

from gradplan import PlannedDataParallel
from tools.bench import contenders, link
from tools.bench.group import join_group
from tools.bench.measure import WARM_UP_ROUNDS, Track
from tools.bench.memory import return_freed_memory
from tools.bench.profile import Profile, sampling
from tools.bench.report import details
from tools.bench.results import (
    AFTERWARDS,
    DDP,
    FLOOR,
    GRADPLAN,
    GRADPLAN_WITH_VIEWS,
    LIMIT,
    NOT_PEERS,
    OURS,
    TUNED,
    Result,
)
from tools.bench.workloads import WORKLOADS

# A heat of a fifth of the rounds picks DDP's best settings, and drops peers that are far behind.
_HEAT_SHARE = 5
_SHORTEST_HEAT = 2
_FINALISTS = 2
# gradplan traces one round, times five, and lays its lasting buckets out in the next.
_PLANNING_ROUNDS = 7


def _plan_of(net: nn.Module) -> str:
    assert isinstance(net, PlannedDataParallel)
    with tempfile.TemporaryDirectory() as folder:
        net.save_plan(Path(folder, "plan"))
        return Path(folder, "plan").read_text()


def _compete(track: Track, nets: dict[str, nn.Module], rounds: int) -> dict[str, list[float]]:
    heat = max(rounds // _HEAT_SHARE, _SHORTEST_HEAT)
    seconds = track.race(nets, range(heat))
    peers = sorted(nets.keys() - NOT_PEERS, key=lambda n: (statistics.median(seconds[n]), n))
    tuned = [name for name in peers if name.startswith(TUNED)]
    stay = (*NOT_PEERS, DDP, tuned[0], *peers[:_FINALISTS])
    final = {name: net for name, net in nets.items() if name in stay}
    for name, times in track.race(final, range(heat, rounds)).items():
        seconds[name] += times
    return {name: times for name, times in seconds.items() if name in final or name not in tuned}


def _profiling(track: Track, wanted: bool) -> AbstractContextManager[Profile]:
    if not wanted:
        return nullcontext({})
    cores: list[set[int]] = [set() for _ in range(dist.get_world_size())]
    dist.all_gather_object(cores, os.sched_getaffinity(0))
    if dist.get_rank() != 0:
        return nullcontext({})
    return sampling(sorted(set().union(*cores)), track.raced)


def time_contenders(arguments: argparse.Namespace, device: torch.device) -> Result:
    workload = WORKLOADS[arguments.workload]
    track = Track(workload, device)
    if arguments.share:
        link.unshape()
    wraps = contenders.untuned(workload) | contenders.sweep(workload)
    if not workload.races_views:
        del wraps[GRADPLAN_WITH_VIEWS]
    nets = {name: track.enter(wrap) for name, wrap in wraps.items()}
    # Backward is slower until the heap has grown, so the link is set after the peers have run.
    # gradplan measures the link in its first step, so it comes last.
    track.warm_up(*(net for name, net in nets.items() if name not in OURS))
    if arguments.share:
        track.set_link(arguments.share, nets[LIMIT])
    track.warm_up(*(net for name, net in nets.items() if name in OURS), rounds=_PLANNING_ROUNDS)
    with _profiling(track, arguments.profile) as profile:
        seconds = _compete(track, nets, arguments.rounds)
    return Result(
        workload=arguments.workload,
        backend=dist.get_backend(),
        link=arguments.share,
        achieved_link=track.achieved_link(),
        seconds=seconds,
        peak_bytes={},
        all_reduce_cpu_seconds=track.all_reduce_cpu_seconds(),
        plan=_plan_of(nets[GRADPLAN]),
        profile=profile,
    )


def weigh_contenders(result: Result, device: torch.device) -> Result:
    """The link is as the timed run left it."""
    return_freed_memory()
    workload = WORKLOADS[result.workload]
    track = Track(workload, device)
    wraps = contenders.untuned(workload)
    del wraps[AFTERWARDS], wraps[FLOOR]
    track.warm_up(track.enter(wraps[GRADPLAN]))  # Pages in the code that a step runs.
    peaks = {
        name: track.weigh(wrap, _PLANNING_ROUNDS if name in OURS else WARM_UP_ROUNDS)
        for name, wrap in wraps.items()
    }
    return replace(result, peak_bytes=peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--share", type=float, help="shape the link to this share of backward")
    parser.add_argument("--weigh", action="store_true", help="add peak memory to the output file")
    parser.add_argument("--profile", action="store_true", help="sample the race with perf")
    parser.add_argument("--output", type=Path, help="also save the result here, as JSON")
    parser.add_argument("--quiet", action="store_true")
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
    join_group(backend, arguments.init_method, rank, size)

    if arguments.weigh:
        result = weigh_contenders(Result.load(arguments.output), device)
    else:
        result = time_contenders(arguments, device)
        if device.type == "cuda":  # On CPU it takes a process whose heap no race has grown.
            result = weigh_contenders(result, device)
    if rank == 0:
        if arguments.output:
            result.save(arguments.output)
        if not arguments.quiet:
            print(details(result), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
