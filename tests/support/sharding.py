"""Trains a model with sharded optimizer state beside its twin under stock DDP."""

import copy
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from support.devices import checking

WIDTH = 64


def layers(count=5, width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(count) for m in (nn.Linear(width, width), nn.Tanh())))


class Run:
    def __init__(self, net, make_optimizer):
        self.net, self.model, self.optimizer = net, net.module, make_optimizer(net.module)
        self.steps = 0

    def backward(self):
        torch.manual_seed(100 * self.steps + dist.get_rank())
        self.steps += 1
        self.optimizer.zero_grad()
        loss = self.net(torch.randn(4, self.model[0].in_features)).square().mean()
        loss.backward()
        return loss

    def train(self, steps=1):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()

    def held(self):
        """How many parameters have their state on this rank's device."""
        state = self.optimizer.state
        return sum(bool(entry) for entry in getattr(state, "entries", state).values())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def pair(make_optimizer=adamw, make_model=layers, **options):
    """Ours, and then stock DDP's."""
    warnings.filterwarnings("ignore", ".*cannot be met")
    model = make_model()
    stock = Run(DistributedDataParallel(copy.deepcopy(model)), make_optimizer)
    net = PlannedDataParallel(model, **options or {"shard_optimizer": True})
    return Run(net, make_optimizer), stock


def assert_equal(ours, theirs):
    """With two ranks a mean has the same bits in any order."""
    tolerance = {"rtol": 0, "atol": 0} if dist.get_world_size() == 2 else {}
    with checking():
        torch.testing.assert_close(ours, theirs, check_device=False, **tolerance)


def assert_alike(ours, stock):
    assert_equal(ours.model.state_dict(), stock.model.state_dict())
    saved, wanted = ours.optimizer.state_dict(), stock.optimizer.state_dict()
    assert saved["param_groups"] == wanted["param_groups"]
    assert_equal(saved["state"], wanted["state"])


def assert_sharded(run):
    counts = torch.tensor([run.held(), 1 if run.held() else 0])
    dist.all_reduce(counts)
    stateful = sum(p.grad is not None for g in run.optimizer.param_groups for p in g["params"])
    assert counts.tolist() == [stateful, dist.get_world_size()]
