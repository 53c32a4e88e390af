"""Ranks with uneven inputs, under `join()`."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from support.collectives import all_collectives
from support.models import WIDTH, Chain, Parts, cost, data, plain_step
from support.ranks import assert_same_on_all_ranks, on_ranks
from support.reference import assert_gradients, check_step, mean_gradients, run_step, wrap_with_twin


def tangled_step(net, rank, index):
    for _ in range(rank):
        with net.no_sync():
            plain_step(net, rank, index)
    cost(net(data()) * net(data(), [1, 1, index % 6])).backward()


def unwrapped_step(net, rank, index):
    cost(net.module(data())).backward()


def train_alone(solo, step, batches, counts_idle_ranks=True):
    optimizer = torch.optim.SGD(solo.parameters(), lr=0.05)
    for index in range(max(batches)):
        active = [rank for rank, count in enumerate(batches) if index < count]
        share = len(active) / len(batches) if counts_idle_ranks else 1
        means = mean_gradients(solo, step, index, active)
        for parameter, mean in zip(solo.parameters(), means, strict=True):
            parameter.grad = mean * share
        optimizer.step()


def train(net, optimizer, step, batches):
    for index in range(batches[dist.get_rank()]):
        optimizer.zero_grad()
        run_step(step, net, dist.get_rank(), index)
        optimizer.step()


def assert_trained_like(net, solo):
    torch.testing.assert_close(list(net.parameters()), list(solo.parameters()))
    assert_same_on_all_ranks(net.parameters())


@pytest.mark.parametrize(
    ("step", "batches", "counts_idle_ranks", "options"),
    [
        (tangled_step, [2, 7, 4], True, {}),
        (tangled_step, [0, 3, 6], False, {"gradient_as_bucket_view": True}),
        (plain_step, [5, 1, 5], False, {"strict": True}),
        (unwrapped_step, [1, 2, 3], True, {}),
    ],
)
@on_ranks(3)
def test_all_ranks_end_with_the_last_ones_weights(rank, step, batches, counts_idle_ranks, options):
    net, solo = wrap_with_twin(Chain(reentrant=True), **options)
    context = net.join(divide_by_initial_world_size=counts_idle_ranks)
    for _ in range(2):
        with context:
            train(net, torch.optim.SGD(net.parameters(), lr=0.05), step, batches)
        train_alone(solo, step, batches, counts_idle_ranks)
        assert_trained_like(net, solo)
    check_step(net, solo, plain_step, 0)


@pytest.mark.parametrize("batches", [[4, 4], [1, 4]])
@on_ranks()
def test_a_sharded_optimizer(rank, batches):
    net, solo = wrap_with_twin(Chain(reentrant=True))
    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.05)
    with Join([net, optimizer], enable=batches[0] != batches[1]):
        train(net, optimizer, tangled_step, batches)
    train_alone(solo, tangled_step, batches)
    assert_trained_like(net, solo)


@on_ranks()
def test_buffers_come_from_a_rank_that_has_inputs(rank):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    net = PlannedDataParallel(model)
    with net.join():
        train(net, torch.optim.SGD(net.parameters(), lr=0.05), plain_step, [2, 5])
    assert model[1].num_batches_tracked == 5
    assert_same_on_all_ranks(model.state_dict().values())


@on_ranks()
def test_two_wrappers(rank):
    model = Chain(2)
    lower, upper = (PlannedDataParallel(layer) for layer in model.layers)
    solo = copy.deepcopy(model)
    with Join([lower, upper]):
        train(
            lambda x: upper(lower(x).tanh()).tanh(),
            torch.optim.SGD(model.parameters(), lr=0.05),
            plain_step,
            [4, 2],
        )
    train_alone(solo, plain_step, [4, 2])
    assert_trained_like(model, solo)


@on_ranks()
def test_a_wrapper_that_join_was_not_given_is_refused(rank):
    listed, other = PlannedDataParallel(Chain(1)), PlannedDataParallel(Chain(1))
    with pytest.raises(RuntimeError, match="a wrapper that Join was not given"), listed.join():
        for _ in range(1 + rank):
            cost(listed(other(data()))).backward()


@on_ranks()
def test_all_ranks_can_throw_instead(rank):
    net = PlannedDataParallel(Chain())
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        net.join(throw_on_early_termination=True),
    ):
        train(net, torch.optim.SGD(net.parameters(), lr=0.05), plain_step, [2, 5])
    assert net.counts().rounds == 2


@on_ranks(device="cpu")
def test_the_context_leaves_nothing_behind(rank):
    net = PlannedDataParallel(Chain())
    plain_step(net, rank, 0)
    with all_collectives() as before:
        plain_step(net, rank, 0)
    with pytest.raises(ZeroDivisionError), net.join():
        plain_step(net, rank, 0)
        raise ZeroDivisionError
    with all_collectives() as after:
        plain_step(net, rank, 0)
    assert before and after == before
    gone = weakref.ref(net)
    del net
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks()
def test_an_idle_rank_gets_its_own_gradients_back(rank, as_view):
    net, solo = wrap_with_twin(Chain(), gradient_as_bucket_view=as_view)
    assigned = net.module.layers[0].bias.grad = torch.zeros(WIDTH)
    for epoch in range(2):
        with net.join():
            for index in range(1 + 2 * rank):
                plain_step(net, rank, index)
                net.module.layers[1:].zero_grad()
                net.module.layers[0].zero_grad(set_to_none=False)
        assert net.module.layers[0].bias.grad is assigned and not assigned.any()
        assert net.module.layers[1].bias.grad is None
        run_step(plain_step, net, rank, epoch)
        assert_gradients(net, mean_gradients(solo, plain_step, epoch))
        net.zero_grad(set_to_none=False)


@on_ranks()
def test_a_buffer_that_the_module_assigns_anew_is_synced(rank):
    def forward(m, x):
        m.total = m.total + x.detach().sum()
        return m.chain(x)

    model = Parts(forward, chain=Chain(1))
    model.register_buffer("total", torch.zeros(()))
    net = PlannedDataParallel(model)
    with net.join():
        train(net, torch.optim.SGD(net.parameters(), lr=0.05), plain_step, [2, 4])
    assert model.total != 0
    assert_same_on_all_ranks([model.total])


@on_ranks()
def test_what_a_kernel_adds_to_a_gradient_is_averaged_with_an_idle_rank(rank):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x, ctx.weight = x, weight
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            ctx.weight.grad.data.add_((gradient * ctx.x).sum(0))
            return None, None

    def trained_under(wrapper):
        model = Parts(lambda m, x: Scale.apply(x, m.weight))
        weight = model.weight = nn.Parameter(torch.ones(WIDTH))
        weight.grad = torch.zeros(WIDTH)
        net, optimizer = wrapper(model), torch.optim.SGD([weight], lr=0.05)
        with net.join():
            for index in range(3 + 2 * rank):
                weight.grad.data.zero_()
                run_step(plain_step, net, rank, index)
                optimizer.step()
        return weight

    torch.testing.assert_close(*map(trained_under, [PlannedDataParallel, DistributedDataParallel]))
