"""Backward passes, and copies of a wrapper, that only some ranks run."""

import copy
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

from gradplan import PlannedDataParallel, _native
from support.models import Chain, cost, data, plain_step
from support.ranks import on_ranks
from support.reference import (
    Solo,
    assert_gradients,
    check_step,
    check_training,
    mean_gradients,
    run_step,
    wrap_with_twin,
)

NOT_AVERAGED = "its gradients were not averaged"


def inner_step(net, rank, index):
    cost(net.module(data())).backward()


def check_stays_local(net, solo, rank, index):
    net.zero_grad()
    run_step(inner_step, net, rank, index)
    assert_gradients(net, mean_gradients(solo, inner_step, index, [rank]))


@pytest.mark.parametrize(
    "evidence", ["round", "barrier", "other group", "new wrapper", "no side channel"]
)
@on_ranks(3)
def test_a_pass_that_others_have_gone_past_stays_local_with_one_warning(rank, evidence):
    with mock.patch.object(dist, "is_gloo_available", lambda: evidence != "no side channel"):
        net, solo = wrap_with_twin(Chain())
    other = dist.new_group(backend="gloo")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index, lone in enumerate([[0], [2], [1, 2]]):
            for _ in range(2 if rank in lone else 0):
                check_stays_local(net, solo, rank, index)
            if evidence in ("barrier", "other group"):
                dist.barrier(other if evidence == "other group" else None)
            elif evidence == "new wrapper":
                PlannedDataParallel(Chain(1))
            check_step(net, solo, plain_step, index)
            check_step(net, solo, inner_step, index)
    assert net.counts().rounds == 6
    if evidence != "new wrapper":
        assert sum(NOT_AVERAGED in str(warning.message) for warning in caught) == 1


@on_ranks(3)
def test_a_slow_rank_is_waited_for_whatever_its_subgroup_does(rank):
    def step(net, rank, index):
        if rank == dist.get_rank() > 0:
            dist.barrier(pair)
            time.sleep(0.2 * rank)
        inner_step(net, rank, index)

    pair = dist.new_group([1, 2], backend="gloo")
    assert check_training(Chain(), step, steps=2).counts().rounds == 2


@on_ranks()
def test_a_round_on_another_group_is_evidence(rank):
    net, solo = wrap_with_twin(Chain())
    other, other_solo = wrap_with_twin(Chain(), process_group=dist.new_group())
    if rank == 0:
        check_stays_local(net, solo, rank, 0)
    check_step(other, other_solo, plain_step, 0)
    check_step(net, solo, inner_step, 1)


KEPT = []


@pytest.mark.parametrize("how", ["drops its wrapper", "exits"])
@on_ranks()
def test_a_rank_that_has_finished_is_not_waited_for(rank, how):
    net, solo = wrap_with_twin(Chain())
    check_step(net, solo, plain_step, 0)
    if rank == 0:
        time.sleep(0.5)
        with pytest.warns(UserWarning, match=NOT_AVERAGED):
            check_stays_local(net, solo, rank, 1)
    elif how == "exits":
        KEPT.append(net)
        _native.say_goodbye()


@on_ranks(3)
def test_inside_join(rank):
    net, solo = wrap_with_twin(Chain())
    with net.join():
        for index in range([3, 3, 1][rank]):
            if rank == 0:
                check_stays_local(net, solo, rank, index)
            plain_step(net, rank, index)
    assert net.counts().rounds == 3
    check_step(net, solo, inner_step, 0)


@on_ranks()
def test_right_after_join(rank):
    model = Chain()
    # Copying it keeps a rank inside the context while another has left.
    model.ballast = torch.nn.Parameter(torch.zeros(4_000_000), requires_grad=False)
    net, solo = wrap_with_twin(model)
    for index in range(8):
        with net.join():
            for _ in range(2 - rank):
                plain_step(net, rank, index)
        if rank == 0:
            check_stays_local(net, solo, rank, index)
        dist.barrier()


@on_ranks(device="cpu")
def test_inside_a_join_with_a_sharded_optimizer(rank):
    net, solo = wrap_with_twin(Chain())
    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.0)
    with Join([net, optimizer]):
        for index in range(4 - 2 * rank):
            plain_step(net, rank, index)
            optimizer.step()
            if rank == 0:
                check_stays_local(net, solo, rank, index)
    assert net.counts().rounds == 4


@on_ranks(4)
def test_one_rank_that_has_gone_past_is_enough(rank):
    pair, _ = dist.new_subgroups(2, backend="gloo")
    net, solo = wrap_with_twin(Chain())
    for index in range(2):
        if rank == 0:
            check_stays_local(net, solo, rank, index)
        dist.barrier(pair)
        check_step(net, solo, plain_step, index)


@on_ranks()
def test_one_rank_freezes_the_model_to_differentiate_by_its_input(rank):
    net, solo = wrap_with_twin(Chain())
    for index in range(3):
        check_step(net, solo, plain_step, index)
        if rank == 0:
            net.requires_grad_(False)
            cost(net(data().requires_grad_())).backward()
            net.requires_grad_(True)
    assert net.counts().rounds == 3


@on_ranks()
def test_a_lone_pass_may_create_a_graph(rank):
    net, solo = wrap_with_twin(Chain())
    if rank == 0:
        cost(net.module(data())).backward(create_graph=True)
    check_step(net, solo, plain_step, 0)


@pytest.mark.parametrize("reentrant", [None, True])
@on_ranks()
def test_a_rank_keeps_in_step_with_a_loss_of_its_parameters(rank, reentrant):
    def step(net, rank, index):
        loss = cost(net(data()))
        if index % 3 == rank:
            loss = 0 * sum(parameter.sum() for parameter in net.parameters())
        loss.backward()

    warnings.filterwarnings("error", "gradplan")
    assert check_training(Chain(reentrant=reentrant), step, 6).counts().rounds == 6


@on_ranks()
def test_one_rank_evaluates_a_copy_that_all_train_later(rank):
    net, solo = wrap_with_twin(Chain(reentrant=True))
    check_step(net, solo, plain_step, 0)
    twin = copy.deepcopy(net)
    if rank == 0:
        assert twin(data()).requires_grad
    check_step(net, solo, plain_step, 1)
    for index in range(3):
        check_step(twin, solo, plain_step, index)
        check_step(net, solo, plain_step, index)
    assert (twin.counts().rounds, net.counts().rounds) == (3, 5)
    assert twin.counts().buckets_launched > 0


@on_ranks()
def test_copies_first_train_in_one_pass_with_their_original(rank):
    net, _ = wrap_with_twin(Chain(2))
    together = torch.nn.Sequential(copy.deepcopy(net), net, copy.deepcopy(net))
    solo = Solo(torch.nn.Sequential(*(copy.deepcopy(part.module) for part in together)))
    for index in range(3):
        check_step(Solo(together), solo, plain_step, index)
    assert [part.counts().rounds for part in together] == [3, 3, 3]


@pytest.mark.parametrize("side_channel", [True, False])
@on_ranks(3)
def test_a_pass_that_follows_a_refused_one_is_a_round(rank, side_channel):
    with mock.patch.object(dist, "is_gloo_available", lambda: side_channel):
        net, solo = wrap_with_twin(Chain())
    with pytest.raises(RuntimeError, match="create_graph=True"):
        cost(net.module(data())).backward(create_graph=True)
    time.sleep(0.2 * rank)
    check_step(net, solo, inner_step, 0)
