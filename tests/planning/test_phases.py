"""Rounds that go in a cycle get a plan for each phase."""

import random

import pytest

from support.models import Chain, cost, data
from support.ranks import on_ranks
from support.reference import check_step, wrap_with_twin

LAYER_BYTES = (8 * 8 + 8) * 4


def train(routes, steps, **options):
    """Returns the wrapper, and its counts after each step."""

    def step(net, rank, index):
        cost(net(data(), routes(rank, index))).backward()

    net, solo = wrap_with_twin(Chain(reentrant=True), **options)
    history = []
    for index in range(steps):
        check_step(net, solo, step, index)
        history.append(net.counts())
    return net, history


@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize(
    "cycle",
    [
        [[0, 1, 4], [0, 1, 5]],
        [[0, 1, 2], [2, 1, 0, 0]],
        [[3, 4, 5, 3, 4, 5]] * 5 + [[0, 1, 2]],
    ],
    ids=["two heads", "same layers", "five to one"],
)
@on_ranks(3)
def test_each_phase_sends_only_its_own_gradients_and_overlaps(rank, cycle, as_view):
    _, history = train(
        lambda _, index: cycle[index % len(cycle)], 42, gradient_as_bucket_view=as_view
    )
    before, after = history[-1 - len(cycle)], history[-1]
    assert after.bytes - before.bytes == LAYER_BYTES * sum(len(set(route)) for route in cycle)
    assert (after.repairs, after.plans) == (before.repairs, before.plans)
    launched = after.buckets_launched - before.buckets_launched
    assert after.buckets_overlapped - before.buckets_overlapped == launched > 0


@on_ranks()
def test_a_cycle_that_breaks_falls_back_on_the_general_plan(rank, tmp_path):
    def routes(rank, index):
        return [0, 1, 4 + (index + (index > 24) * rank) % 2]

    net, history = train(routes, 34)
    assert history[-1].repairs == history[26].repairs
    net.save_plan(tmp_path / str(rank))
    plan = (tmp_path / str(rank)).read_text()
    assert all(f"contributions=1 @layers.{layer}.weight" in plan for layer in (4, 5))


@on_ranks()
def test_a_cast_of_an_idle_phases_layer_on_one_rank_raises_on_all(rank):
    net, _ = train(lambda _, index: [0, 4 + index % 2], 20)
    net.zero_grad()  # A gradient that the cast rewrote would have to be averaged at once.
    if rank:
        net.module.layers[5].double()
    cost(net(data(), [0, 4])).backward()
    with pytest.raises(RuntimeError, match=r"the ranks differ.*layers\.5"):
        cost(net(data().double() if rank else data(), [5])).backward()


@on_ranks()
def test_random_branches_are_not_taken_for_a_cycle(rank):
    _, history = train(lambda r, index: [0, random.Random(2 * index + r).choice([4, 5])], 60)
    assert history[-1].repairs == history[20].repairs and history[-1].plans <= 4
