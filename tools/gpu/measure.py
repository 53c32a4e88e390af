"""Reads a device's clock and its allocator. Every rank must call these together."""

import statistics
from collections.abc import Iterable

import torch
import torch.distributed as dist

# gradplan traces one step, times five, and lays its lasting buckets out in the next.
WARM_UP_STEPS = 7

Span = tuple[torch.Event, torch.Event]


def now(device: torch.device) -> torch.Event:
    event = torch.Event(device, enable_timing=True)
    event.record()
    return event


def most_over_ranks(value: float, device: torch.device) -> float:
    most = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return most.item()


def median_ms(spans: Iterable[Span], device: torch.device) -> float:
    """The slowest rank's."""
    torch.accelerator.synchronize()
    return most_over_ranks(statistics.median(a.elapsed_time(b) for a, b in spans), device)


def take_peak_bytes(device: torch.device) -> int:
    """The most that this rank had allocated at once since the last call."""
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak
