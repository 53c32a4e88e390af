"""All ranks issue the same collectives in the same order, across communicators and wrappers."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradplan import PlannedDataParallel
from support.collectives import logged_collectives
from support.models import Chain, Parts, cost, data, in_backward, plain_step
from support.ranks import from_all_ranks, on_ranks
from support.reference import (
    TINY_MB,
    Solo,
    assert_gradients,
    check_step,
    mean_gradients,
    run_step,
    wrap_with_twin,
)

MARK = [[3]]


def mark(group=None):
    """A collective of the model's own, with a shape that no bucket has."""
    ones = torch.ones(3)
    dist.all_reduce(ones, group=group)
    assert ones.tolist() == [dist.get_world_size(group)] * 3


def check_order(net, solo, step, index):
    expected = mean_gradients(solo, step, index)
    net.zero_grad()
    with logged_collectives() as log:
        run_step(step, net, dist.get_rank(), index)
    assert_gradients(net, expected)
    # A device's collectives are not logged. There, a wrong order is a race or a wrong sum.
    assert log or torch.get_default_device().type != "cpu"
    assert all(theirs == log for theirs in from_all_ranks(log))
    return [shapes for _, shapes, _ in log]


@pytest.mark.parametrize("own_group", [False, True])
@on_ranks(device="cpu")
def test_buckets_keep_their_place_among_the_models_collectives(rank, own_group):
    group = dist.new_group() if own_group else None
    # Two collectives are planned. Then come skipped layers, a third collective, and none.
    steps = [
        ({1, 4}, range(7)),
        ({1, 4}, range(7)),
        ({1, 4}, [1, 4] if rank else range(7)),
        ({1, 4, 6}, [0, 1, 4, 6] if rank else range(7)),
        (set(), [2] if rank else range(7)),
    ]
    routes = from_all_ranks([list(route) for _, route in steps])

    def step(net, rank, index):
        collective = in_backward(lambda: mark(group), at=steps[index][0])
        cost(net(data(), routes[rank][index], collective)).backward()

    net, solo = wrap_with_twin(Chain(7, reentrant=True), bucket_cap_mb=300 / 2**20)
    logs = [check_order(net, solo, step, index) for index in range(len(steps))]
    assert [i for i, shapes in enumerate(logs[1]) if shapes == MARK] == [2, 6]
    assert logs[2] == logs[1]


def pipeline(m, x, routes):
    return m.second(m.first(x, routes[0]), routes[1])


def wrap_halves(groups=(None, None)):
    model = Parts(pipeline, first=Chain(4, reentrant=True), second=Chain(5, reentrant=True))
    wrappers = [
        PlannedDataParallel(half, process_group=group, bucket_cap_mb=TINY_MB)
        for half, group in zip((model.first, model.second), groups, strict=True)
    ]
    solo = Solo(copy.deepcopy(model))
    model.first, model.second = wrappers
    return Solo(model), solo, wrappers


@pytest.mark.parametrize("separate_groups", [False, True])
@on_ranks()
def test_two_wrappers_in_one_backward(rank, separate_groups):
    def step(net, rank, index):
        skipping = [(None, None), (None, None), (None, [0]), ([3], None), ([0, 0], [4, 4, 1])]
        cost(net(data(), skipping[index] if rank else (None, None))).backward()

    net, solo, wrappers = wrap_halves((None, dist.new_group() if separate_groups else None))
    for index in range(5):
        check_order(net, solo, step, index)
    assert [wrapper.counts().rounds for wrapper in wrappers] == [5, 5]


@on_ranks()
def test_two_wrappers_overlap_in_the_order_of_backward(rank):
    net, _, (first, second) = wrap_halves()
    for _ in range(3):
        launched = []
        note = in_backward(lambda out=launched: (mark(), out.append(second.counts())), at={3})
        net.zero_grad()
        cost(second(first(data(), after_layer=note))).backward()
    assert launched[0].buckets_launched == second.counts().buckets_launched > 0
    assert first.counts().buckets_overlapped == first.counts().buckets_launched > 0


@on_ranks()
def test_a_rank_may_skip_a_wrapper_altogether(rank):
    def step(net, rank, index):
        hidden = net.module.first(data())
        cost(hidden if index % 3 == rank else net.module.second(hidden)).backward()

    net, solo, _ = wrap_halves()
    for index in range(4):
        check_order(net, solo, step, index)


@on_ranks()
def test_a_generator_and_a_discriminator_take_turns(rank):
    def step(net, rank, index):
        fake = net.module.first(data())
        cost(net.module.second(data() + fake.detach() if index % 2 else fake)).backward()

    net, solo, (generator, discriminator) = wrap_halves()
    for index in range(6):
        check_order(net, solo, step, index)
    assert (generator.counts().rounds, discriminator.counts().rounds) == (3, 6)
    assert generator.counts().repairs == discriminator.counts().repairs == 0


@on_ranks(3)
def test_two_wrappers_share_an_encoder(rank):
    encoder = Chain(reentrant=True)
    model = Parts(
        lambda m, x: m.q(x) * m.v(x),
        q=nn.Sequential(encoder, Chain(1)),
        v=nn.Sequential(encoder, Chain(1)),
    )
    wrappers = [PlannedDataParallel(head, bucket_cap_mb=TINY_MB) for head in (model.q, model.v)]
    solo = Solo(copy.deepcopy(model))
    model.q, model.v = wrappers
    for index in range(3):
        check_step(Solo(model), solo, plain_step, index)


@on_ranks(3)
def test_a_subgroup_needs_no_other_rank(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="that this rank belongs to"):
            PlannedDataParallel(Chain(), process_group=group)
        return
    net, solo = wrap_with_twin(Chain(reentrant=True), process_group=group)
    for index in range(3):
        net.zero_grad()
        run_step(plain_step, net, rank, index)
        assert_gradients(net, mean_gradients(solo, plain_step, index, ranks=[1, 2]))


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="torch is too old"
)
@pytest.mark.parametrize(("ours", "theirs"), [([1, 0], [0, 1]), ([0, 1], [1, 0])])
@on_ranks(3, device="cpu")
def test_groups_whose_ranks_are_not_in_order(rank, ours, theirs):
    ours, theirs = (dist.new_group(ranks, sort_ranks=False) for ranks in (ours, theirs))
    if rank == 2:
        return
    net, _ = wrap_with_twin(Chain(), process_group=ours)
    for _ in range(2):
        with logged_collectives() as log:
            cost(net(data(), None, in_backward(lambda: mark(theirs), at={1}))).backward()
    # Only a collective that takes all of our ranks may come after some of the buckets.
    assert [shapes for _, shapes, _ in log].index(MARK) > 0


@on_ranks()
def test_a_wrapper_that_only_one_rank_checkpoints(rank):
    def step(net, rank, index):
        x = in_backward(mark, at={0})(0, data() * 2)
        cost(checkpoint(net, x, use_reentrant=True) if rank else net(x)).backward()

    net, solo = wrap_with_twin(Chain())
    for index in range(3):
        check_order(net, solo, step, index)


@on_ranks(3, device="cpu")
def test_collectives_on_overlapping_subgroups_come_before_all_buckets(rank):
    pairs = {4: ([0, 1], dist.new_group([0, 1])), 2: ([1, 2], dist.new_group([1, 2]))}

    def after_layer(index, x):
        members, group = pairs.get(index, ([], None))
        return in_backward(lambda: mark(group), at={index} if rank in members else ())(index, x)

    net, _ = wrap_with_twin(Chain())
    for _ in range(2):
        with logged_collectives() as log:
            cost(net(data(), None, after_layer)).backward()
    marks = [i for i, (_, shapes, _) in enumerate(log) if shapes == MARK]
    assert marks == ([0, 1] if rank == 1 else [0])
