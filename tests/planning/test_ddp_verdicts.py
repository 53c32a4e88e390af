"""What a plan says of stock DDP is what stock DDP does."""

import json
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradplan._models import Recipe
from gradplan._models.step import trace_step
from gradplan._planner import Schedule
from support.jobs import JOBS
from support.patterns import PATTERNS
from support.ranks import from_all_ranks, on_ranks

SETTINGS = {
    "default": {},
    "find-unused": {"find_unused_parameters": True},
    "static-graph": {"static_graph": True},
}


def build(name):
    torch.manual_seed(0)
    if name in PATTERNS:
        return PATTERNS[name]()
    return JOBS[name].model().train(), lambda net: JOBS[name].loss(net, 0, 0).backward()


class AsWrapped(torch.nn.Module):
    """The jobs reach for `net.module`."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.forward = module.__call__


def predict(name):
    model, step = build(name)
    graph = trace_step(model, lambda: step(AsWrapped(model)), Recipe())
    verdicts = json.loads(Schedule.open(graph).json())["stock_ddp"]
    return {verdict["setting"]: verdict["outcome"] for verdict in verdicts}


def observe(name, options):
    model, step = build(name)
    net = DistributedDataParallel(model, process_group=dist.new_group(), **options)
    torch.manual_seed(dist.get_rank())
    try:
        for _ in range(4):
            net.zero_grad()
            step(net)
    except RuntimeError as error:
        print(options, str(error)[:200])
        return "raises"
    first, second = from_all_ranks([p.grad for p in net.parameters() if p.grad is not None])
    return "works" if all(map(torch.equal, first, second)) else "diverges"


@pytest.mark.parametrize("name", [*PATTERNS, *JOBS])
@on_ranks(device="cpu")
def test_the_verdict_is_what_happens(rank, name):
    warnings.simplefilter("ignore")
    predicted = predict(name)
    observed = {key: observe(name, options) for key, options in SETTINGS.items()}
    assert predicted == observed, f"predicted {predicted}, observed {observed}"
