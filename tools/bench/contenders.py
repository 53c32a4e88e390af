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
    GRADPLAN,
    GRADPLAN_WITH_VIEWS,
    LIMIT,
    REPLICATE,
    TUNED,
)
from tools.bench.workloads import Workload

Wrap = Callable[[nn.Module], nn.Module]


class ReduceAfterBackward(nn.Module):
    """Always right, and overlaps nothing. The benchmark calls `finish` after backward."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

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
        GRADPLAN: gradplan.PlannedDataParallel,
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


def untimed() -> dict[str, Wrap]:
    """Only weighed: a second wrapper in the race would add a roll call to the first."""
    return {
        GRADPLAN_WITH_VIEWS: partial(gradplan.PlannedDataParallel, gradient_as_bucket_view=True)
    }
