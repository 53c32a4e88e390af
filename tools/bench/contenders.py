"""The ways of averaging gradients that are compared."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import gradplan
from tools.bench.results import (
    AFTERWARDS,
    DDP,
    DDP_WITHOUT_VIEWS,
    FLOOR,
    GRADPLAN,
    GRADPLAN_WITH_VIEWS,
    LIMIT,
    REPLICATE,
    TUNED,
)
from tools.bench.workloads import Workload

Wrap = Callable[..., nn.Module]


class Bracket(nn.Module):
    """Has no hooks. The benchmark calls `start` before backward, and `finish` after it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def start(self) -> None:
        pass

    def finish(self) -> None:
        raise NotImplementedError


class TrafficAlone(Bracket):
    """Averages nothing. It shows the cost of sending as many bytes, given all of backward."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        trainable = [p for p in module.parameters() if p.requires_grad]
        self._zeros = trainable[0].new_zeros(sum(p.numel() for p in trainable))

    def start(self) -> None:
        self._work: Any = dist.all_reduce(self._zeros, async_op=True)

    def finish(self) -> None:
        self._work.wait()


class ReduceAfterBackward(Bracket):
    """Always right, and overlaps nothing."""

    def finish(self) -> None:
        trainable = [p for p in self.parameters() if p.requires_grad]
        local = [torch.zeros_like(p) if p.grad is None else p.grad for p in trainable]
        flat = nn.utils.parameters_to_vector(local).div_(dist.get_world_size())
        dist.all_reduce(flat)
        for p, mean in zip(trainable, flat.split([p.numel() for p in trainable]), strict=True):
            p.grad = mean.view_as(p)


def _replicate(workload: Workload, model: nn.Module) -> nn.Module:
    assert workload.blocks is not None
    world: Any = dist.group.WORLD
    mesh = DeviceMesh.from_group(world, next(model.parameters()).device.type)
    for block in [*workload.blocks(model), model]:
        replicate(block, mesh=mesh)
    return model


def _ddp(workload: Workload, **settings: Any) -> Wrap:
    flags: dict[str, Any] = {workload.ddp_flag: True} if workload.ddp_flag else {}
    return partial(DistributedDataParallel, **flags, **settings)


def untuned(workload: Workload) -> dict[str, Wrap]:
    wraps: dict[str, Wrap] = {
        LIMIT: lambda model: model,
        FLOOR: TrafficAlone,
        GRADPLAN: gradplan.PlannedDataParallel,
        GRADPLAN_WITH_VIEWS: partial(gradplan.PlannedDataParallel, gradient_as_bucket_view=True),
        DDP: _ddp(workload, gradient_as_bucket_view=True),
        DDP_WITHOUT_VIEWS: _ddp(workload),
        AFTERWARDS: ReduceAfterBackward,
    }
    if workload.blocks:
        wraps[REPLICATE] = partial(_replicate, workload)
    return wraps


def sweep(workload: Workload) -> dict[str, Wrap]:
    """DDP's settings, of which the best stands for tuning by hand."""
    ddp = partial(_ddp, workload, gradient_as_bucket_view=True)
    can_batch = "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters
    wraps: dict[str, Wrap] = {}
    for cap in workload.swept_caps_mb:
        wraps[f"{TUNED}: {cap} MiB"] = ddp(bucket_cap_mb=cap)
        if can_batch:
            wraps[f"{TUNED}: {cap} MiB, batched"] = ddp(bucket_cap_mb=cap, batched_grad_copy=True)
    return wraps
