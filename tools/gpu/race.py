"""Races gradplan against stock DDP, for step time and peak memory."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from tools.bench.markdown import table
from tools.gpu import workloads
from tools.gpu.measure import WARM_UP_STEPS, Span, median_ms, most_over_ranks, now, take_peak_bytes

Wrap = Callable[[nn.Module], nn.Module]

ALONE = "No communication"
DDP = "DDP"
CONTENDERS: dict[str, Wrap] = {
    ALONE: lambda model: model,
    DDP: DistributedDataParallel,
    "gradplan": PlannedDataParallel,
    "DDP, views": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "gradplan, views": partial(PlannedDataParallel, gradient_as_bucket_view=True),
}
# Of a gradient's norm. CUDA's kernels add in no fixed order.
_TOLERANCE = 1e-3


class _Heat(NamedTuple):
    step_ms: float
    early_bytes: float
    steady_bytes: float
    gradients: list[torch.Tensor]


def _train(net: nn.Module, steps: int, device: torch.device) -> list[Span]:
    spans = []
    for _ in range(steps):
        net.zero_grad()
        start = now(device)
        net().backward()
        spans.append((start, now(device)))
    return spans


def _settle(device: torch.device, idle_bytes: int) -> None:
    """NCCL's watchdog holds the last contender's buckets until it next looks."""
    gc.collect()
    for _ in range(20):
        if most_over_ranks(torch.cuda.memory_allocated(device) - idle_bytes, device) < 2**16:
            return
        time.sleep(0.05)


def _run_heat(workload: str, wrap: Wrap, device: torch.device, idle_bytes: int) -> _Heat:
    """One contender at a time, so that none pays for another's hooks or memory."""
    _settle(device, idle_bytes)
    model = workloads.build(workload, device)
    take_peak_bytes(device)
    with_weights = idle_bytes + sum(parameter.nbytes for parameter in model.parameters())
    net = wrap(model)
    _train(net, WARM_UP_STEPS, device)
    early = take_peak_bytes(device)
    spans = _train(net, workloads.SIZES[device.type].timed_steps, device)
    peaks = [most_over_ranks(p - with_weights, device) for p in (early, take_peak_bytes(device))]
    step_ms = median_ms(spans, device)
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return _Heat(step_ms, peaks[0], peaks[1], [gradient.cpu() for gradient in gradients])


def _agree(heat: _Heat, reference: _Heat) -> bool:
    pairs = zip(heat.gradients, reference.gradients, strict=True)
    return all((ours - theirs).norm() <= _TOLERANCE * theirs.norm() for ours, theirs in pairs)


def run(device: torch.device, contenders: dict[str, Wrap] = CONTENDERS) -> tuple[bool, str]:
    """Fails only if gradients differ from DDP's."""
    rows, passed = [], True
    for workload in workloads.WORKLOADS:  # cuBLAS may keep its workspaces from now on.
        _train(workloads.build(workload, device), 1, device)
    idle_bytes = torch.cuda.memory_allocated(device)
    for workload in workloads.WORKLOADS:
        heats: dict[str, list[_Heat]] = {name: [] for name in contenders}
        for name in [*contenders, *reversed(contenders)]:  # Drift then hits all alike.
            heats[name].append(_run_heat(workload, contenders[name], device, idle_bytes))
        times = {name: statistics.mean(h.step_ms for h in heats[name]) for name in heats}
        for name, own in heats.items():
            differs = name != ALONE and not all(_agree(heat, heats[DDP][0]) for heat in own)
            differs = bool(most_over_ranks(differs, device))
            passed &= not differs
            steps = ", ".join(f"{heat.step_ms:.2f}" for heat in own)
            early = f"{max(heat.early_bytes for heat in own) / 2**20:.2f}"
            steady = f"{max(heat.steady_bytes for heat in own) / 2**20:.2f}"
            verdict = "" if name == ALONE else "DIFFER" if differs else "as DDP's"
            ratio = f"{times[name] / times[DDP]:.2f}"
            rows.append([workload, name, steps, ratio, steady, early, verdict])
    header = ["Model", "Contender", "Step, ms", "/ DDP", "Peak, MiB", "Early peak", "Gradients"]
    return passed, (
        "A step is forward and backward, timed by device events. Each contender runs twice, and "
        "each figure is the slowest rank's median. The peak is what a rank allocates beyond the "
        f"weights in a steady step, and the early peak is that of the first {WARM_UP_STEPS}.\n\n"
    ) + table(header, rows)
