"""Times the contenders on one workload. Every rank runs this."""

import copy
import gc
import random
import statistics
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from gradplan import PlannedDataParallel
from tools.bench import link
from tools.bench.contenders import Bracket, Wrap
from tools.bench.memory import peak_bytes
from tools.bench.profile import Step
from tools.bench.results import LIMIT
from tools.bench.workloads import Workload

# DDP with `static_graph` takes two steps to learn the order of its buckets.
WARM_UP_ROUNDS = 2
_SAMPLES = 3
_BACKWARD_SAMPLES = 7


class _Timing(NamedTuple):
    start: float
    whole: float
    backward: float


class Track:
    """Runs a workload's steps, on copies of one model."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload = workload
        self._device = device
        torch.manual_seed(0)
        self._model = workload.build().to(device)
        trainable = [p for p in self._model.parameters() if p.requires_grad]
        self._gradient_count = sum(p.numel() for p in trainable)
        self._bare_backwards: list[float] = []
        self.raced: list[Step] = []

    def enter(self, wrap: Wrap) -> nn.Module:
        """The weights' values do not change a step's time, so all copies share them."""
        shared = {id(p): nn.Parameter(p.data, p.requires_grad) for p in self._model.parameters()}
        return wrap(copy.deepcopy(self._model, shared))

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _slowest_rank(self, seconds: float) -> float:
        value = torch.tensor(seconds, dtype=torch.float64, device=self._device)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return value.item()

    def _step(self, net: nn.Module, index: int) -> _Timing:
        # gradplan looks at every backward pass in the process, which must not slow the others.
        torch.autograd._enable_record_function(isinstance(net, PlannedDataParallel))
        torch.manual_seed(index * dist.get_world_size() + dist.get_rank())
        dist.barrier()
        start = self._now()
        loss = self._workload.loss(net, self._device)
        before = self._now()
        if isinstance(net, Bracket):
            net.start()
        loss.backward()
        after = self._now()
        if isinstance(net, Bracket):
            net.finish()
        del loss
        if optimizer := vars(net).get("optimizer"):
            optimizer.step()
        net.zero_grad()
        whole = self._slowest_rank(self._now() - start)
        return _Timing(start, whole, self._slowest_rank(after - before))

    def _gradients(self) -> torch.Tensor:
        return torch.zeros(self._gradient_count, device=self._device)

    def all_reduce_cpu_seconds(self) -> float:
        """What moving all gradients costs the host. On a rank with one core, no plan hides it."""
        gradients = self._gradients()
        start = time.process_time()
        for _ in range(_SAMPLES):
            dist.all_reduce(gradients)
        return (time.process_time() - start) / _SAMPLES

    def _all_reduce_seconds(self) -> float:
        gradients, samples = self._gradients(), []
        for _ in range(_SAMPLES):
            dist.barrier()
            start = self._now()
            dist.all_reduce(gradients)
            samples.append(self._slowest_rank(self._now() - start))
        return statistics.median(samples)

    def set_link(self, share: float, bare: nn.Module) -> None:
        """Makes one all-reduce of all gradients take `share` of the bare model's backward."""
        backward = statistics.median(self._step(bare, i).backward for i in range(_BACKWARD_SAMPLES))
        rate = self._gradients().nbytes / (share * backward)
        link.shape(rate)
        link.shape(rate * self._all_reduce_seconds() / (share * backward))

    def achieved_link(self) -> float:
        """The share of backward that the link came to in the races. A machine's pace drifts."""
        return self._all_reduce_seconds() / statistics.median(self._bare_backwards)

    def warm_up(self, *nets: nn.Module, rounds: int = WARM_UP_ROUNDS) -> None:
        for net in nets:
            for index in range(rounds):
                self._step(net, index)

    def race(self, nets: dict[str, nn.Module], rounds: range) -> dict[str, list[float]]:
        """Each round gives every contender a step, in a new order, so drift hits all alike."""
        gc.collect()
        gc.freeze()  # Or a collection would charge one contender for the objects of all.
        seconds: dict[str, list[float]] = {name: [] for name in nets}
        for index in rounds:
            for name in random.Random(index).sample(list(nets), len(nets)):
                start, whole, backward = self._step(nets[name], WARM_UP_ROUNDS + index)
                seconds[name].append(whole)
                self.raced.append(Step(start, whole, name))
                if name == LIMIT:
                    self._bare_backwards.append(backward)
        gc.unfreeze()
        return seconds

    def weigh(self, wrap: Wrap, warm_up_rounds: int) -> int:
        """The peak beyond the weights, from wrapping to the end of the first steady step."""

        def train() -> None:
            self.warm_up(self.enter(wrap), rounds=warm_up_rounds + 1)

        return peak_bytes(train, self._device)
