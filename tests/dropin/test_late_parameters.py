"""Parameters that a model gains after it has been wrapped."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from gradplan import PlannedDataParallel
from support.devices import checking
from support.models import WIDTH, Chain, Parts, cost, data, plain_step
from support.ranks import assert_same_on_all_ranks, from_all_ranks, on_ranks
from support.reference import run_step
from support.warned import warnings_with


def run_parts(model, x):
    return model.head(model.body(x))


def headless():
    torch.manual_seed(0)
    return Parts(run_parts, body=Chain(2), head=nn.Identity())


def train(net, rank, step=plain_step, before=None):
    for index in range(4):
        if before:
            before(net.module)
        net.zero_grad()
        run_step(step, net, rank, index)
        with torch.no_grad():
            for parameter in net.parameters():
                if parameter.grad is not None:
                    parameter -= 0.1 * parameter.grad
    return net.state_dict()


def assert_same_state(actual, wanted):
    with checking():
        torch.testing.assert_close(actual, wanted)


@pytest.mark.parametrize("known_at_wrapping", [False, True])
@pytest.mark.parametrize("teaches", [False, True])
@on_ranks()
def test_an_averaged_copy_may_be_attached_and_rebuilt(rank, known_at_wrapping, teaches):
    def rebuild(model):
        model.average = AveragedModel(model.body)

    def with_teacher(model, x):
        with torch.no_grad():
            target = model.average(x)
        return model.body(x) - target / 2

    def result(wrapper, **options):
        model = headless()
        if teaches:
            model.function = with_teacher
        if known_at_wrapping:
            rebuild(model)
        return train(wrapper(model, find_unused_parameters=True, **options), rank, before=rebuild)

    with warnings_with("added or replaced") as found:
        actual = result(PlannedDataParallel, strict=True)
    assert found == []
    assert_same_state(actual, result(DistributedDataParallel))


@pytest.mark.parametrize("place", ["inside", "after", "checkpoint"])
@on_ranks()
def test_one_that_is_reduced_by_hand_trains_as_under_ddp_with_one_warning(rank, place):
    def step(net, rank, index):
        output = net(data())
        cost(net.module.late(output) if place == "after" else output).backward()
        for parameter in net.module.late.parameters():
            dist.all_reduce(parameter.grad.div_(2))

    def result(wrapper):
        net = wrapper(headless())
        net.module.late = Chain(1, reentrant=True if place == "checkpoint" else None)
        if place != "after":
            net.module.function = lambda model, x: model.late(model.body(x))
        return train(net, rank, step)

    with warnings_with("added or replaced") as found:
        actual = result(PlannedDataParallel)
    assert len(found) == 1 and "not averaged" in found[0]
    assert "'late.layers.0.weight'" in found[0] and "'late.layers.0.bias'" in found[0]
    assert_same_state(actual, result(DistributedDataParallel))
    assert_same_on_all_ranks(actual.values())


@on_ranks()
def test_strict_raises_only_for_a_gradient_in_a_synced_backward(rank):
    net = PlannedDataParallel(headless(), strict=True)
    probe = net.module.probe = nn.Linear(WIDTH, 1)
    torch.manual_seed(rank)
    for _ in range(2):  # The probe has a backward of its own, and keeps its gradient.
        output = net(data())
        cost(output).backward()
        cost(probe(output.detach())).backward()
    torch.autograd.grad(cost(probe(net(data()))), [probe.bias, net.module.body.layers[0].bias])
    with net.no_sync():
        cost(probe(net(data()))).backward()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"'probe\.weight' was added or replaced"):
            cost(probe(net(data()))).backward()
    net.zero_grad()
    plain_step(net, rank, 0)
    assert_same_on_all_ranks(parameter.grad for parameter in net.module.body.parameters())


@on_ranks()
def test_one_that_the_forward_creates_is_reported(rank):
    def grow(model, x):
        if isinstance(model.head, nn.Identity):
            model.head = Chain(4)
        return run_parts(model, x)

    net = PlannedDataParallel(Parts(grow, body=Chain(1), head=nn.Identity()))
    with warnings_with("added or replaced") as found:
        run_step(plain_step, net, rank, 0)
    assert len(found) == 1 and "'head.layers.0.weight'" in found[0] and "3 more" in found[0]


@on_ranks()
def test_a_replacement_is_refused_by_the_forward_that_uses_it(rank):
    net = PlannedDataParallel(Chain(3))
    spare = net.module.layers[2] = nn.Linear(WIDTH, WIDTH)
    torch.manual_seed(rank)
    with warnings_with("added or replaced") as found:
        cost(net(spare(data()), route=[0, 1])).backward()
    assert len(found) == 1
    with torch.no_grad():
        net(data())
    with pytest.raises(RuntimeError, match=r"'layers\.2\.weight' was added or replaced"):
        net(data())


@on_ranks()
def test_a_replacement_that_a_reentrant_checkpoint_hides_is_reported_by_backward(rank):
    net = PlannedDataParallel(Chain(3, reentrant=True))
    net.module.layers[1].bias = nn.Parameter(torch.zeros(WIDTH))
    with warnings_with("added or replaced") as found:
        run_step(plain_step, net, rank, 0)
    assert len(found) == 1 and "'layers.1.bias'" in found[0]


@on_ranks()
def test_an_ignored_one_or_one_with_its_own_wrapper_is_not_reported(rank):
    model = headless()
    model._ddp_params_and_buffers_to_ignore = ["head.0.weight"]
    net = PlannedDataParallel(model, strict=True)
    inner = PlannedDataParallel(Chain(1))
    model.head = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), inner)
    run_step(plain_step, net, rank, 0)
    assert_same_on_all_ranks(parameter.grad for parameter in inner.parameters())
    assert not torch.equal(*from_all_ranks(model.head[0].weight.grad))


@on_ranks(device="cpu")
def test_copies_and_a_new_wrapper_average_it(rank):
    net = PlannedDataParallel(headless(), strict=True)
    model = net.module
    model.head = nn.Linear(WIDTH, WIDTH)
    pending = net(data())
    assert not model.head.weight._backward_hooks
    assert not model.head.weight._post_accumulate_grad_hooks
    torch.save(net, file := io.BytesIO())
    file.seek(0)
    copies = [copy.deepcopy(net), torch.load(file, weights_only=False)]
    del net
    cost(pending).backward()
    for wrapper in [*copies, PlannedDataParallel(model, strict=True)]:
        assert_same_on_all_ranks(train(wrapper, rank).values())
