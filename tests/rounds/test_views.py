"""With `gradient_as_bucket_view=True`, gradients live in their buckets and are still right."""

import contextlib
import copy
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from support.models import Chain, cost, data, in_backward, plain_step
from support.ranks import assert_same_on_all_ranks, on_ranks
from support.reference import (
    assert_gradients,
    check_step,
    check_training,
    mean_gradients,
    run_step,
    wrap_with_twin,
)
from tools.bench.memory import peak_bytes, return_freed_memory

VIEWS = {"gradient_as_bucket_view": True}


def random_step(net, rank, index):
    choose = random.Random(100 * index + rank)
    for syncs in [False] * choose.randrange(2) + [True]:
        route = choose.choices(range(6), k=choose.randrange(1, 9)) if index else None
        with contextlib.nullcontext() if syncs else net.no_sync():
            cost(net(data(), route)).backward()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("clearing", ["none", "zero", "never"])
@on_ranks(3)
def test_any_route_on_any_rank(rank, clearing, hooked):
    net, solo = wrap_with_twin(Chain(reentrant=True), **VIEWS)
    totals = [0] * 12
    for index in range(25):
        if hooked and rank == index % 3:  # Pins one gradient, on one rank, for one round.
            hook = net.module.layers[index % 6].weight.register_hook(lambda _: None)
        if clearing != "never":
            net.zero_grad(set_to_none=clearing == "none")
            totals = [0] * 12
        means = mean_gradients(solo, random_step, index)
        totals = [t if m is None else t + m for t, m in zip(totals, means, strict=True)]
        run_step(random_step, net, rank, index)
        for parameter, total in zip(net.parameters(), totals, strict=True):
            if clearing == "none" and isinstance(total, int):
                assert parameter.grad is None
            else:
                torch.testing.assert_close(parameter.grad, torch.zeros_like(parameter) + total)
        assert_same_on_all_ranks(parameter.grad for parameter in net.parameters())
        if hooked and rank == index % 3:
            hook.remove()
    assert net.counts().repairs > 0


@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks()
def test_a_steady_job_keeps_its_buckets_and_needs_no_repair(rank, set_to_none):
    net, solo = wrap_with_twin(Chain(reentrant=True), strict=True, **VIEWS)
    places = []
    for index in range(5):
        check_step(net, solo, plain_step, index, set_to_none)
        places.append([parameter.grad.data_ptr() for parameter in net.parameters()])
    counts = net.counts()
    assert (counts.repairs, counts.buckets_overlapped) == (0, counts.buckets_launched)
    assert places[1] == places[-1]


@on_ranks(3)
def test_a_gradient_that_no_rank_added_to_is_not_rewritten(rank):
    net = check_training(Chain(), plain_step, **VIEWS)
    kept = net.module.layers[2].weight.grad
    before, version = kept.clone(), kept._version
    cost(net(data(), [0, 1, 3])).backward()
    assert net.module.layers[2].weight.grad is kept
    assert torch.equal(kept, before) and kept._version == version


@on_ranks()
def test_hooks_see_the_local_gradient_and_cost_one_repair(rank):
    def step(net, rank, index):
        cost(net(data(), [5, *range(6)])).backward()

    net, solo = wrap_with_twin(Chain(reentrant=True), strict=True, **VIEWS)
    check_step(net, solo, step, 0)
    seen = {net: [], solo: []}
    for model, log in seen.items():
        weight = model.module.layers[5].weight
        weight.register_post_accumulate_grad_hook(lambda p, log=log: log.append(p.grad.clone()))
    for index in range(1, 4):
        check_step(net, solo, step, index)
        torch.testing.assert_close(seen[net][-2:], seen[solo][-4:][2 * rank : 2 * rank + 2])
    assert net.counts().repairs == 1


@on_ranks()
def test_a_final_callback_finds_the_gradients(rank):
    def step(net, rank, index):
        def scale():
            for parameter in net.parameters():
                parameter.grad.mul_(2 + rank)

        queue = partial(torch.autograd.Variable._execution_engine.queue_callback, scale)
        cost(net(data(), after_layer=in_backward(queue, at={5}))).backward()

    check_training(Chain(), step, **VIEWS)


@on_ranks()
def test_assigned_gradients_keep_their_memory(rank):
    net, solo = wrap_with_twin(Chain(), **VIEWS)
    check_step(net, solo, plain_step, 0)
    buffer = torch.zeros(8, 8)
    net.module.layers[1].weight.grad = buffer
    address = buffer.data_ptr()
    for index in range(1, 4):
        check_step(net, solo, plain_step, index, set_to_none=False)
    assert net.module.layers[1].weight.grad is buffer and buffer.data_ptr() == address


@on_ranks()
def test_two_wrappers_of_one_model(rank):
    net, solo = wrap_with_twin(Chain(), **VIEWS)
    other = PlannedDataParallel(net.module, **VIEWS)
    for index in range(4):
        expected = mean_gradients(solo, lambda m, *_: cost(m(m(data()))).backward(), index)
        net.zero_grad()
        run_step(lambda *_: cost(net(other(data()))).backward(), net, rank, index)
        assert_gradients(net, expected)


@on_ranks()
def test_the_round_after_an_error_is_right(rank):
    net, solo = wrap_with_twin(Chain(), **VIEWS)
    for index in range(3):
        check_step(net, solo, plain_step, index, set_to_none=False)
    with pytest.raises(ZeroDivisionError):
        cost(net(data(), after_layer=in_backward(lambda: 1 / 0, at={1}))).backward()
    for index in range(3, 5):
        check_step(net, solo, plain_step, index, set_to_none=False)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(device="cpu")
def test_peak_memory_is_within_a_bucket_of_ddps(rank, as_view, set_to_none):
    def train(wrapper):
        options = {"bucket_cap_mb": cap_mb, "gradient_as_bucket_view": as_view}
        net = wrapper(copy.deepcopy(model), init_sync=False, **options)
        for _ in range(4):
            net(torch.randn(2, 512)).sum().backward()
            net.zero_grad(set_to_none)
            dist.barrier()

    return_freed_memory()
    cap_mb = 8
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(48)))
    wrappers = [PlannedDataParallel, DistributedDataParallel]
    # The first of each also pages its code in.
    *_, ours, stock = (peak_bytes(partial(train, w), torch.device("cpu")) for w in 2 * wrappers)
    assert ours <= stock + cap_mb * 2**20, f"{ours / 2**20} MiB against {stock / 2**20}"
