"""The ways of averaging gradients that are compared."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradplan

Wrap = Callable[[nn.Module], nn.Module]

LIMIT = "no communication"
GRADPLAN = "gradplan"
TUNED_PREFIX = "DDP, hand-tuned: "
_SWEPT_CAPS_MB = (0.25, 1, 4)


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


def contenders(ddp_flag: str | None) -> dict[str, Wrap]:
    """`ddp_flag` is the one that DDP needs to run the workload, or runs it best with."""
    flags: dict[str, Any] = {ddp_flag: True} if ddp_flag else {}
    ddp = partial(DistributedDataParallel, gradient_as_bucket_view=True, **flags)
    wraps: dict[str, Wrap] = {
        LIMIT: lambda model: model,
        GRADPLAN: gradplan.PlannedDataParallel,
        f"DDP, default buckets, {ddp_flag or 'no flag'}": ddp,
        "reducing after backward": ReduceAfterBackward,
    }
    can_batch = "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters
    for cap in _SWEPT_CAPS_MB:
        wraps[f"{TUNED_PREFIX}{cap} MiB"] = partial(ddp, bucket_cap_mb=cap)
        if can_batch:
            batched = partial(ddp, bucket_cap_mb=cap, batched_grad_copy=True)
            wraps[f"{TUNED_PREFIX}{cap} MiB, batched copy"] = batched
    return wraps
