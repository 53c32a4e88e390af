"""Times the contenders on one workload. Every rank runs this."""

import random
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

from gradplan import PlannedDataParallel
from tools.bench import link
from tools.bench.contenders import GRADPLAN, LIMIT, ReduceAfterBackward, Wrap
from tools.bench.workloads import Workload

_WARM_UP_ROUNDS = 3
_CALIBRATIONS = 3
_SAMPLES = 5


class Race:
    """One model for each contender, all on the same weights and data."""

    def __init__(self, workload: Workload, wraps: dict[str, Wrap], device: torch.device) -> None:
        self._workload = workload
        self._device = device
        self._nets: dict[str, nn.Module] = {}
        for name, wrap in wraps.items():
            torch.manual_seed(0)
            self._nets[name] = wrap(workload.build().to(device))

    def explain_plan(self) -> str:
        net = self._nets[GRADPLAN]
        assert isinstance(net, PlannedDataParallel)
        return net.explain()

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _slowest_rank(self, seconds: float) -> float:
        value = torch.tensor(seconds, dtype=torch.float64, device=self._device)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return value.item()

    def _step(self, name: str, index: int) -> tuple[float, float]:
        """Returns the seconds that the whole step took, and its backward alone."""
        net = self._nets[name]
        torch.manual_seed(index * dist.get_world_size() + dist.get_rank())
        dist.barrier()
        start = self._now()
        net.zero_grad()
        loss = self._workload.loss(net, self._device)
        middle = self._now()
        loss.backward()
        if isinstance(net, ReduceAfterBackward):
            net.finish()
        end = self._now()
        return self._slowest_rank(end - start), self._slowest_rank(end - middle)

    def _gradients(self) -> torch.Tensor:
        trainable = [p for p in self._nets[LIMIT].parameters() if p.requires_grad]
        return torch.zeros(sum(p.numel() for p in trainable), device=self._device)

    def all_reduce_cpu_seconds(self) -> float:
        """What moving all gradients costs the host. On a rank with one core, no plan hides it."""
        gradients = self._gradients()
        start = time.process_time()
        for _ in range(_SAMPLES):
            dist.all_reduce(gradients)
        return (time.process_time() - start) / _SAMPLES

    def _all_reduce_seconds(self, gradients: torch.Tensor) -> float:
        dist.barrier()
        start = self._now()
        dist.all_reduce(gradients)
        return self._slowest_rank(self._now() - start)

    def shape_link(self, share: float) -> float:
        """Makes one all-reduce of all gradients take `share` of backward. Returns what it got."""
        backward = statistics.median(self._step(LIMIT, i)[1] for i in range(2 * _SAMPLES))
        gradients = self._gradients()
        rate, achieved = gradients.nbytes / (share * backward), share
        for _ in range(_CALIBRATIONS):
            rate *= achieved / share
            link.shape(rate)
            samples = [self._all_reduce_seconds(gradients) for _ in range(_SAMPLES)]
            achieved = statistics.median(samples) / backward
        return achieved

    def run(self, rounds: int) -> dict[str, list[float]]:
        """Each round gives every contender a step, in a new order, so drift hits all alike."""
        seconds: dict[str, list[float]] = {name: [] for name in self._nets}
        for index in range(_WARM_UP_ROUNDS + rounds):
            for name in random.Random(index).sample(list(seconds), len(seconds)):
                seconds[name].append(self._step(name, index)[0])
        return {name: times[_WARM_UP_ROUNDS:] for name, times in seconds.items()}
