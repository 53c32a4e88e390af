"""Compares the times in a plan with what the device's events measure."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradplan import PlannedDataParallel
from gradplan._planner import Schedule
from tools.bench.markdown import table
from tools.gpu import IS_MOCK, workloads
from tools.gpu.measure import WARM_UP_STEPS, median_ms, now

TOLERANCE = 0.25


class Comparison(NamedTuple):
    part: str
    planned_ms: float
    measured_ms: float
    is_judged: bool

    @property
    def error(self) -> float:
        return self.planned_ms / self.measured_ms - 1

    @property
    def is_off(self) -> bool:
        return self.is_judged and abs(self.error) > TOLERANCE


class _Step(NamedTuple):
    start: torch.Event
    forward_end: torch.Event
    backward_end: torch.Event
    end: torch.Event


def _plan_of(net: PlannedDataParallel) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        net.save_plan(path := Path(folder, "plan"))
        return json.loads(Schedule.open(path.read_bytes()).json())


def _time_steps(net: PlannedDataParallel, count: int) -> list[_Step]:
    """Backward ends with the table's gradient, before the wait for the last all-reduce."""
    device, steps, backward_ends = net.device, [], []
    with net.module.table.weight.register_hook(lambda _: backward_ends.append(now(device))):
        for _ in range(count):
            net.zero_grad()
            start = now(device)
            loss = net()
            forward_end = now(device)
            loss.backward()
            steps.append(_Step(start, forward_end, backward_ends[-1], now(device)))
    return steps


def _all_reduce_ms(gradients: torch.Tensor, count: int) -> float:
    spans = []
    for _ in range(count):
        start = now(gradients.device)
        dist.all_reduce(gradients)
        spans.append((start, now(gradients.device)))
    return median_ms(spans, gradients.device)


def measure(device: torch.device) -> list[Comparison]:
    count = workloads.SIZES[device.type].timed_steps
    net = PlannedDataParallel(workloads.build("tied-lm", device))
    steps = _time_steps(net, WARM_UP_STEPS + count)[WARM_UP_STEPS:]
    forward = median_ms(((step.start, step.forward_end) for step in steps), device)
    backward = median_ms(((step.forward_end, step.backward_end) for step in steps), device)
    whole = median_ms(((step.start, step.end) for step in steps), device)
    gradients = torch.zeros(sum(p.numel() for p in net.parameters()), device=device)
    transfer = _all_reduce_ms(gradients, count)

    plan = _plan_of(net)
    link = plan["link"]
    transfer_us = link["latency_us"] + 1e6 * gradients.nbytes / link["bytes_per_second"]
    return [
        Comparison("Forward", plan["forward_us"] / 1e3, forward, not IS_MOCK),
        Comparison("Backward", plan["backward_us"] / 1e3, backward, not IS_MOCK),
        Comparison("All-reduce of all gradients", transfer_us / 1e3, transfer, False),
        Comparison("Step", plan["predicted"]["gradplan"]["step_us"] / 1e3, whole, False),
    ]


def judge(comparisons: list[Comparison]) -> tuple[bool, str]:
    def row(c: Comparison) -> list[str]:
        verdict = "too far" if c.is_off else "close" if c.is_judged else "not judged"
        return [c.part, f"{c.planned_ms:.3f}", f"{c.measured_ms:.3f}", f"{c.error:+.0%}", verdict]

    text = (
        "The slowest rank's medians over steady steps of tied-lm. The plan's forward and backward "
        f"must be within {TOLERANCE:.0%} of the events. The others come from the cost model, which "
        "assumes that each rank has a device to itself.\n\n"
    ) + table(["Part", "Plan, ms", "Events, ms", "Error", "Verdict"], map(row, comparisons))
    return not any(comparison.is_off for comparison in comparisons), text


def run(device: torch.device) -> tuple[bool, str]:
    return judge(measure(device))
