"""The ways of averaging gradients that are compared."""

from collections.abc import Callable
from functools import partial

from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradplan

Wrap = Callable[[nn.Module], nn.Module]

LIMIT = "no communication"
STATIC_DDP = "DDP static_graph, default buckets"
TUNED_PREFIX = "DDP static_graph, tuned: "
_SWEPT_CAPS_MB = (0.25, 1, 4)


def contenders(tune: bool) -> dict[str, Wrap]:
    static = partial(DistributedDataParallel, static_graph=True, gradient_as_bucket_view=True)
    wraps: dict[str, Wrap] = {
        LIMIT: lambda model: model,
        "gradplan": gradplan.PlannedDataParallel,
        STATIC_DDP: static,
    }
    if tune:
        for cap in _SWEPT_CAPS_MB:
            wraps[f"{TUNED_PREFIX}{cap} MiB"] = partial(static, bucket_cap_mb=cap)
    return wraps
