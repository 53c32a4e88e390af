"""Measures each contender's peak and time."""

import functools
import random
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import gradplan
from tools.bench.budget.jobs import LAYERS, Design, Job

GRADPLAN, BY_HAND, SELECTIVE, COMPILED = "gradplan", "Layers by hand", "Selective", "torch.compile"
NO_LAYER = "no layer"
_SHARES = 0, 0.3, 0.6, 1
_WARM_ROUNDS = 3


@dataclass
class Result:
    family: str
    name: str
    peak: int = 0
    budget: int | None = None
    times: list[float] = field(default_factory=list)


@dataclass
class _Contender:
    result: Result
    run: Callable[[], None]

    def time(self, device: torch.device) -> None:
        _wait_for(device)
        start = time.perf_counter()
        self.run()
        _wait_for(device)
        self.result.times.append(time.perf_counter() - start)


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def _peak(job: Job, run: Callable[[], None]) -> int:
    if job.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = profiler.profiler.kineto_results.events()
    total = peak = 0
    for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()):
        total += event.nbytes()
        peak = max(peak, total)
    return job.resident_bytes() + peak


def _runner(job: Job, net: Any) -> Callable[[], None]:
    return functools.partial(job.run_round, net)


def _budgeted(job: Job, budget: int | str) -> Callable[[], None]:
    gradplan.set_memory_budget(model := job.contender(range(LAYERS)), budget)
    return _runner(job, model)


def _enter(job: Job, result: Result, run: Callable[[], None], warm_rounds: int = 1) -> _Contender:
    for _ in range(warm_rounds):
        run()
    result.peak = _peak(job, run)
    return _Contender(result, run)


def _peers(job: Job, compiles: bool) -> list[_Contender]:
    settings = {
        "every layer": range(LAYERS),
        "the first 6 layers": range(6),
        "every 2nd layer": range(0, LAYERS, 2),
        "every 4th layer": range(0, LAYERS, 4),
        NO_LAYER: range(0),
    }
    peers = [
        _enter(job, Result(BY_HAND, name), _runner(job, job.contender(layers)))
        for name, layers in settings.items()
    ]
    products = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    run = _runner(job, job.contender(range(LAYERS), use_reentrant=False, context_fn=products))
    peers.append(_enter(job, Result(SELECTIVE, "selective, keeping products"), run))
    if compiles:
        run = _runner(job, torch.compile(job.contender(())))
        with torch._functorch.config.patch(activation_memory_budget=0.5):
            peers.append(_enter(job, Result(COMPILED, "compiled, budget 0.5"), run, 2))
    return peers


def _time(contenders: list[_Contender], device: torch.device, rounds: int) -> None:
    for _ in range(rounds):
        for contender in random.sample(contenders, len(contenders)):
            contender.time(device)


def _start(design: Design, device: torch.device, width: int) -> Job:
    warnings.filterwarnings("ignore", ".*cannot be met")
    job = Job(design, device, width)
    _budgeted(job, "auto")  # From here on the CPU's tensors are counted, the optimizer's too.
    return job


def race(
    design: Design, device: torch.device, width: int, rounds: int, compiles: bool
) -> list[Result]:
    """The first result is that of checkpoints on every layer."""
    job = _start(design, device, width)
    contenders = _peers(job, compiles)
    by_hand = [each.result.peak for each in contenders if each.result.family == BY_HAND]
    budgets = [int(by_hand[0] + share * (by_hand[-1] - by_hand[0])) for share in _SHARES]
    for budget in *budgets, 2 * by_hand[-1]:
        result = Result(GRADPLAN, GRADPLAN, budget=budget)
        contenders.append(_enter(job, result, _budgeted(job, budget), _WARM_ROUNDS))
    _time(contenders, device, rounds)
    return [contender.result for contender in contenders]


class _OperatorCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += torch._C._current_graph_task_id() < 0
        return operator(*args, **kwargs or {})


@dataclass
class HostTimes:
    """Seconds of a round, on a model so narrow that its kernels take next to no time."""

    operators: int
    """In its forwards, views included."""
    plain: float
    checkpointed: float
    recorded: float
    replayed: float


def host_times(design: Design, device: torch.device) -> HostTimes:
    job = _start(replace(design, lengths=[4] * len(design.lengths)), device, 32)
    runs = [_runner(job, job.contender(layers)) for layers in (range(0), range(LAYERS))]
    runs += _budgeted(job, "auto"), _budgeted(job, 1)
    contenders = [_enter(job, Result("", ""), run, _WARM_ROUNDS) for run in runs]
    _time(contenders, device, 60)
    with _OperatorCount() as operators:
        runs[0]()
    return HostTimes(operators.count, *(statistics.median(c.result.times) for c in contenders))
