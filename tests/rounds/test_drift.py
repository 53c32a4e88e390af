"""Backstops for ranks that train apart."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from gradplan import PlannedDataParallel
from support.models import Chain, Parts, cost, data, plain_step
from support.ranks import assert_same_on_all_ranks, on_ranks
from support.reference import run_step
from support.warned import warnings_with


def train(net, rank, steps, step=plain_step, after=lambda index: None):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for index in range(steps):
        optimizer.zero_grad()
        run_step(step, net, rank, index)
        optimizer.step()
        with torch.no_grad():
            after(index)
        if torch.get_default_device().type != "cpu":
            torch.accelerator.synchronize()  # Or a checksum could be late by any number of rounds.


def assigning_step(net, rank, index):
    gradients = torch.autograd.grad(cost(net(data())), list(net.parameters()))
    for parameter, gradient in zip(net.parameters(), gradients, strict=True):
        parameter.grad = gradient


CHANGES = {
    "one bit": lambda weight: weight[5, 7].copy_(weight[5, 7].nextafter(weight[5, 7] + 1)),
    "signs": lambda weight: weight.neg_(),
    "order": lambda weight: weight.copy_(weight.roll(1, 0)),
}


@pytest.mark.parametrize("change", CHANGES)
@on_ranks(3)
def test_weights_that_differ_are_named_once(rank, change):
    def after(index):
        if (index, rank) == (2, 2):
            CHANGES[change](model.wide.weight)

    model = Parts(
        lambda m, x: m.chain(x) + 0 * m.wide(x).sum(), chain=Chain(), wide=nn.Linear(8, 512)
    )
    with warnings_with("gradplan") as said:
        train(PlannedDataParallel(model), rank, 10, after=after)
    assert (
        len(said) == 1 and "round 5, the ranks have different values of 'wide.weight'." in said[0]
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@on_ranks()
def test_under_strict_a_skipped_step_is_an_error_on_all_ranks(rank, dtype):
    net = PlannedDataParallel(Chain().to(dtype), strict=True)
    net.module.layers[2].bias.data += rank
    with pytest.raises(RuntimeError, match=r"different values of 'layers\.2\.bias'"):
        train(net, rank, 3, lambda net, *_: cost(net(data().to(dtype))).backward())


@on_ranks()
def test_steps_with_no_round_between_them_are_named_once(rank):
    with warnings_with("gradplan") as said:
        train(PlannedDataParallel(Chain()), rank, 4, assigning_step)
    assert len(said) == 1 and "stepped 'layers.0.weight' twice with no averaging" in said[0]
    with pytest.raises(RuntimeError, match="twice with no averaging"):
        train(PlannedDataParallel(Chain(), strict=True), rank, 2, assigning_step)


@on_ranks()
def test_sound_training_gets_no_complaint(rank):
    net, bystander = PlannedDataParallel(Chain(), strict=True), Chain(1)
    halves = [torch.optim.SGD(net.module.layers[i::2].parameters(), 0.01) for i in range(2)]
    with warnings_with("gradplan") as said:
        for index in range(9):
            net.zero_grad()
            run_step(plain_step, net, rank, index)
            for optimizer in halves * 2:
                optimizer.step()
            train(bystander, rank, 2)
        with net.join():
            train(net, rank, 1 + 12 * rank)
        train(net, rank, 12)
    assert not said


@on_ranks()
def test_one_optimizer_may_span_wrappers_and_call_its_base(rank):
    class Derived(torch.optim.SGD):
        def step(self):
            super().step()

    torch.optim.SGD(Chain(1).parameters())  # This gives the base class its hooks.
    nets = [PlannedDataParallel(Chain(), strict=True) for _ in range(2)]
    nets.append(PlannedDataParallel(nets[0].module, strict=True))
    optimizer = Derived([*nets[0].parameters(), *nets[1].parameters()], 0.01)
    for index in range(6):
        optimizer.zero_grad(set_to_none=False)
        run_step(plain_step, nets[1 + index % 2], rank, index)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
        optimizer.step()
    assert_same_on_all_ranks(optimizer.param_groups[0]["params"])


@pytest.mark.parametrize("how", ["no_sync", "hook"])
@on_ranks(device="cpu")
def test_local_sgd_goes_on(rank, how):
    def step(net, rank, index):
        with net.no_sync() if how == "no_sync" else contextlib.nullcontext():
            plain_step(net, rank, index)

    net, averager = PlannedDataParallel(Chain()), PeriodicModelAverager(period=3)
    if how == "hook":
        state = local_sgd.PostLocalSGDState(None, None, 1, post_local_gradient_allreduce=False)
        net.register_comm_hook(state, local_sgd.post_localSGD_hook)
    with warnings_with("gradplan") as said:
        train(net, rank, 10, step, lambda _: averager.average_parameters(net.parameters()))
    assert len(said) <= (how == "hook")
    assert_same_on_all_ranks(net.parameters())
