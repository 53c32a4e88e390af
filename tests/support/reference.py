"""The single-process answer that a wrapper's gradients are checked against."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn

from gradplan import PlannedDataParallel
from support.devices import checking
from support.ranks import assert_same_on_all_ranks

TINY_MB = 600 / 2**20
"""A cap that gives each Linear(8, 8) or two a bucket of its own."""


class Solo(nn.Module):
    """Has a wrapper's interface, and communicates nothing."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.no_sync = contextlib.nullcontext

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)


def run_step(step, net, rank, index):
    """Each rank and step draws its own data."""
    torch.manual_seed(7919 * index + rank + 1)
    step(net, rank, index)


def mean_gradients(solo, step, index, ranks=None):
    """Plays every rank's step in this process. A gradient that none of them has is None."""
    ranks = ranks or range(dist.get_world_size())
    sums = [None for _ in solo.parameters()]
    for rank in ranks:
        solo.zero_grad()
        run_step(step, solo, rank, index)
        for i, parameter in enumerate(solo.parameters()):
            if parameter.grad is not None:
                gradient = parameter.grad.to_dense()
                sums[i] = gradient if sums[i] is None else sums[i] + gradient
    return [None if total is None else total / len(ranks) for total in sums]


def assert_gradients(net, expected, **tolerance):
    for (name, parameter), wanted in zip(net.named_parameters(), expected, strict=True):
        with checking():
            actual = None if parameter.grad is None else parameter.grad.to_dense()
            torch.testing.assert_close(
                actual, wanted, msg=lambda m, n=name: f"{n}: {m}", **tolerance
            )


def check_step(net, solo, step, index, set_to_none=True, **tolerance):
    expected = mean_gradients(solo, step, index)
    net.zero_grad(set_to_none=set_to_none)
    run_step(step, net, dist.get_rank(), index)
    assert_gradients(net, expected, **tolerance)
    assert_same_on_all_ranks(parameter.grad for parameter in net.parameters())


def wrap_with_twin(model, **options):
    """Returns the wrapper, and an unwrapped copy of the weights that it started from."""
    net = PlannedDataParallel(model, **{"bucket_cap_mb": TINY_MB} | options)
    return net, Solo(copy.deepcopy(model))


def check_training(model, step, steps=4, **options):
    """Checks each step's gradients, and returns the wrapper."""
    net, solo = wrap_with_twin(model, **options)
    for index in range(steps):
        check_step(net, solo, step, index)
    return net
