"""Backward takes the chains of several forwards side by side, where the plan says so."""

import pytest
import torch
import torch.distributed as dist

from gradplan import PlannedDataParallel
from support.models import Chain, cost, data, in_backward
from support.programs import gradplan_opt
from support.ranks import on_ranks
from support.reference import check_step, wrap_with_twin

DEPTH = 4


def wrap_interleaved(folder, reentrant=True, forwards=2):
    """Loads a plan that interleaves, so that no test depends on a clock."""
    model = Chain(DEPTH, reentrant)
    tracer = PlannedDataParallel(model)
    sum(cost(tracer(data())) for _ in range(forwards)).backward()
    if dist.get_rank() == 0:
        tracer.save_trace(folder / "trace")
        plan = gradplan_opt(folder / "trace", "--passes=completion,chains")
        plan = plan.replace("\nchains ", "\nchains interleaved ")
        gradplan_opt("-", "--passes=buckets", "-o", folder / "plan", input=plan)
    dist.barrier()
    del tracer
    return wrap_with_twin(model, plan=folder / "plan")


def order_of_step(net, solo, index, forwards=2, route=lambda rank: None, **backward):
    """Checks a step, and returns which forward each layer's backward was of, in order."""

    def step(net, rank, index):
        order.clear()
        losses = []
        for forward in range(forwards):
            note = in_backward(lambda f=forward: order.append(f), at=range(DEPTH))
            losses.append(cost(net(data(), route(rank), note)))
        sum(losses).backward(**backward)

    order = []
    check_step(net, solo, step, index)
    return order


@pytest.mark.parametrize(("reentrant", "forwards"), [(None, 2), (True, 2), (False, 2), (True, 3)])
@on_ranks()
def test_chains_go_layer_by_layer(rank, reentrant, forwards, tmp_path):
    net, solo = wrap_interleaved(tmp_path, reentrant, forwards)
    latest_first = list(reversed(range(forwards)))
    # A first round shows whether the model has collectives of its own.
    assert order_of_step(net, solo, 0, forwards) == sorted(latest_first * DEPTH, reverse=True)
    for index in range(1, 3):
        assert order_of_step(net, solo, index, forwards) == latest_first * DEPTH
    assert net.counts().repairs == 0
    assert "side by side" in net.explain()


@on_ranks()
def test_the_order_stays_where_ranks_differ_or_the_graph_is_retained(rank, tmp_path):
    net, solo = wrap_interleaved(tmp_path)
    order_of_step(net, solo, 0)
    for order in [
        order_of_step(net, solo, 1, route=lambda rank: range(DEPTH - rank)),
        order_of_step(net, solo, 2, retain_graph=True),
    ]:
        assert order == sorted(order, reverse=True)
    assert order_of_step(net, solo, 3) == [1, 0] * DEPTH


@on_ranks()
def test_steps_that_leave_an_interleaved_plan_are_right(rank, tmp_path):
    def step(net, rank, index):
        match index % 4:
            case 0:  # One forward feeds the next.
                cost(net(net(data()))).backward()
            case 1:
                sum(cost(net(data())) for _ in range(1 + rank)).backward()
            case 2:
                cost(net(data(), [0, 1]) * net(data(), [3, 2, 1, 0, 0])).backward()
            case 3:
                cost(net.module(data()) - net.module(data())).backward()

    net, solo = wrap_interleaved(tmp_path)
    order_of_step(net, solo, 0)
    for index in range(4):
        check_step(net, solo, step, index)


@on_ranks()
def test_a_custom_function_that_the_plan_never_saw_keeps_its_order(rank, tmp_path):
    stack = []

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            stack.append(x.detach())
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * stack.pop() * gradient

    def step(net, rank, index):
        outputs = [net(data(), after_layer=lambda _, x: Square.apply(x)) for _ in range(2)]
        cost(sum(outputs)).backward()

    net, solo = wrap_interleaved(tmp_path)
    order_of_step(net, solo, 0)
    check_step(net, solo, step, 1)


@on_ranks()
def test_a_model_that_has_shown_a_collective_keeps_its_order(rank, tmp_path):
    net, solo = wrap_interleaved(tmp_path)
    order_of_step(net, solo, 0)
    cost(Chain()(data(), after_layer=in_backward(dist.barrier, at={0}))).backward()
    assert order_of_step(net, solo, 1) == [1, 0] * DEPTH, "another model's do not count"
    cost(net(data(), after_layer=in_backward(dist.barrier, at={0}))).backward()
    assert order_of_step(net, solo, 1) == [1] * DEPTH + [0] * DEPTH
