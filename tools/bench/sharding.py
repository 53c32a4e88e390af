"""Races ways to make a full fine-tune fit, with its optimizer's step, on two CPU ranks."""

import argparse
import copy
import json
import os
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from tools.bench import link
from tools.bench.contenders import Wrap
from tools.bench.group import join_group, launch
from tools.bench.markdown import table
from tools.bench.measure import Track
from tools.bench.memory import return_freed_memory
from tools.bench.workloads import WORKLOADS

_WORKLOAD = WORKLOADS["tied-lm-non-reentrant"]
_SHARE_OF_BACKWARD = 0.7
_PLANNING_ROUNDS = 9
_WEIGHED_ROUNDS = 3

_adamw = partial(torch.optim.AdamW, fused=True)
_zero = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, fused=True)


def _fsdp(model: Any) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in [*model.get_decoder().layers, model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=False)
    sharded: nn.Module = model
    return sharded


def _trained(wrap: Wrap, optimizer: Callable[..., Any] = _adamw, **options: Any) -> Wrap:
    def enter(model: nn.Module) -> nn.Module:
        net = wrap(copy.deepcopy(model), **options)
        vars(net)["optimizer"] = optimizer(net.parameters())
        return net

    return enter


_CONTENDERS = {
    "DDP": _trained(DistributedDataParallel),
    "DDP, `ZeroRedundancyOptimizer`": _trained(DistributedDataParallel, _zero),
    "FSDP2, parameters kept whole": _trained(_fsdp),
    "gradplan": _trained(PlannedDataParallel),
    "gradplan, `shard_optimizer=True`": _trained(PlannedDataParallel, shard_optimizer=True),
    "gradplan, the least budget": _trained(PlannedDataParallel, memory_budget=1),
}


def _measure(arguments: argparse.Namespace) -> dict[str, float]:
    """A contender's peak in MiB, or the median ratio of each one's step time to DDP's."""
    if weighed := _CONTENDERS.get(arguments.measure):
        return_freed_memory()
    track = Track(_WORKLOAD, torch.device("cpu"))
    if weighed:
        track.warm_up(track.enter(_CONTENDERS["gradplan"]))  # Pages in the code of a step.
        return {arguments.measure: track.weigh(weighed, _WEIGHED_ROUNDS) / 2**20}
    if arguments.measure == "shaped":
        link.unshape()
        track.set_link(_SHARE_OF_BACKWARD, track.enter(lambda model: model))
    nets = {name: track.enter(wrap) for name, wrap in _CONTENDERS.items()}
    for name, net in nets.items():
        track.warm_up(net, rounds=_PLANNING_ROUNDS if name.startswith("gradplan") else 2)
    seconds = track.race(nets, range(arguments.rounds))
    return {
        name: statistics.median(own / ddp for own, ddp in zip(times, seconds["DDP"], strict=True))
        for name, times in seconds.items()
    }


def _run_rank(arguments: argparse.Namespace, output: Path) -> None:
    warnings.filterwarnings("ignore", ".*cannot be met")
    join_group("gloo", arguments.init_method, int(os.environ["RANK"]), 2)
    figures = _measure(arguments)
    most = torch.tensor(list(figures.values()), dtype=torch.float64)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        output.write_text(json.dumps(dict(zip(figures, most.tolist(), strict=True))))
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.sharding", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for the results")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--init-method", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    output = arguments.folder / "sharding.json"
    if arguments.measure:
        _run_rank(arguments, output)
        return

    def measure(what: str, namespaces: list[str] | None = None) -> list[float]:
        options = [f"--measure={what}", f"--rounds={arguments.rounds}"]
        launch("tools.bench.sharding", [*options, f"--folder={arguments.folder}"], namespaces)
        return list(json.loads(output.read_text()).values())

    # Each is weighed in a process of its own, where no other's memory can be freed meanwhile.
    columns = {"Peak, MiB": [f"{measure(name)[0]:.0f}" for name in _CONTENDERS]}
    columns["Time on loopback"] = [f"{ratio:.2f}" for ratio in measure("loopback")]
    with link.namespaces() as namespaces:
        if namespaces:
            columns["Time on a slow link"] = [f"{x:.2f}" for x in measure("shaped", namespaces)]
    report = table(["", *columns], zip(_CONTENDERS, *columns.values(), strict=True))
    output.with_suffix(".md").write_text(report)
    print(report)


if __name__ == "__main__":
    main()
