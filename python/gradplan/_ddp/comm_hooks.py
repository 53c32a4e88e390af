"""Adapts DDP's communication hooks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from gradplan import _native

Hook = Callable[[Any, dist.GradBucket], torch.futures.Future[torch.Tensor]]

# The runtime does the work of these itself, which keeps it overlapped with backward.
_WIRE_TYPES: list[tuple[object, torch.dtype | None]] = [
    (default_hooks.allreduce_hook, None),
    (default_hooks.fp16_compress_hook, torch.float16),
    (default_hooks.bf16_compress_hook, torch.bfloat16),
]


def builtin_hook(kind: dist.BuiltinCommHookType) -> Hook:
    if kind == dist.BuiltinCommHookType.FP16_COMPRESS:
        return default_hooks.fp16_compress_hook
    return default_hooks.allreduce_hook


def install(native: _native.DataParallel, group: dist.ProcessGroup, state: Any, hook: Hook) -> None:
    for known, wire_type in _WIRE_TYPES:
        if hook is known and (dist.group.WORLD if state is None else state) is group:
            if wire_type is not None:
                native.compress_to(wire_type)
            return

    def hand_over(bucket: dist.GradBucket) -> Callable[[], torch.Tensor]:
        future, shape = hook(state, bucket), bucket.buffer().shape
        if future.done():  # Its callbacks' streams may still read memory that they have freed.
            future.wait()

        def answer() -> torch.Tensor:
            result = future.wait()
            if not isinstance(result, torch.Tensor) or result.shape != shape:
                raise TypeError(
                    "a communication hook's future must hold one tensor like its buffer"
                )
            return result

        return answer

    native.set_comm_hook(hand_over)
