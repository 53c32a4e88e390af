"""On a steady job, buckets go while backward runs, and nothing needs a repair."""

import json

import pytest
import torch

from support.collectives import all_collectives, logged_collectives
from support.models import Chain, Parts, cost, data, in_backward, plain_step
from support.ranks import on_ranks
from support.reference import check_step, check_training, wrap_with_twin

LAYER_BYTES = (8 * 8 + 8) * 4
ONE_LAYER_MB = LAYER_BYTES / 2**20


def launches_seen_by_each_layer(net, loss):
    """How many buckets of the next round had gone as backward came to each layer."""
    before, seen = net.counts().buckets_launched, []
    note = in_backward(lambda: seen.append(net.counts().buckets_launched - before), at=range(6))
    loss(note).backward()
    return seen


@pytest.mark.parametrize("reentrant", [None, True, False])
@on_ranks()
def test_each_bucket_goes_as_soon_as_it_is_complete(rank, reentrant):
    net = check_training(Chain(reentrant=reentrant), plain_step, bucket_cap_mb=ONE_LAYER_MB)
    seen = launches_seen_by_each_layer(net, lambda note: cost(net(data(), after_layer=note)))
    assert seen == [0, 1, 2, 3, 4, 5]
    counts = net.counts()
    assert (counts.rounds, counts.repairs) == (5, 0)
    assert counts.buckets_overlapped == counts.buckets_launched == 4 * 6
    assert counts.bytes == 5 * 6 * LAYER_BYTES


@on_ranks()
def test_with_two_forwards_buckets_wait_for_the_last_contribution(rank):
    def loss(net, note=None):
        return cost(net(data(), after_layer=note) - net(data(), after_layer=note))

    def step(net, rank, index):
        with net.no_sync():
            loss(net).backward()
        loss(net).backward()

    net = check_training(Chain(reentrant=True), step, bucket_cap_mb=ONE_LAYER_MB)
    seen = launches_seen_by_each_layer(net, lambda note: loss(net, note))
    assert seen == [0] * 6 + [0, 1, 2, 3, 4, 5]
    assert net.counts().repairs == 0


@on_ranks()
def test_a_skipped_layer_does_not_hold_up_later_buckets(rank):
    net = check_training(Chain(reentrant=True), plain_step, bucket_cap_mb=ONE_LAYER_MB)
    seen = launches_seen_by_each_layer(net, lambda note: cost(net(data(), [0, 1, 2, 5], note)))
    assert seen == [0, 1, 4, 5]
    assert net.counts().repairs == 0


@on_ranks()
def test_ranks_that_steadily_differ_need_no_repair(rank):
    def step(net, rank, index):
        cost(net(data(), [5, 4, 3, 3, 2] if rank else [0, 1, 2, 3, 4])).backward()

    assert check_training(Chain(reentrant=True), step, steps=5).counts().repairs == 0


@on_ranks()
def test_a_branch_of_earlier_micro_batches_is_planned_too(rank):
    def step(net, rank, index):
        with net.no_sync():
            cost(net(data(), [4, 5] if rank else [4])).backward()
        cost(net(data(), range(4))).backward()

    counts = check_training(Chain(), step, strict=True).counts()
    assert counts.repairs == 0 and counts.buckets_overlapped == counts.buckets_launched


@on_ranks()
def test_nothing_is_sent_for_a_parameter_that_no_rank_uses(rank):
    net = check_training(Chain(), lambda net, *_: cost(net(data(), [1, 2])).backward(), steps=2)
    assert net.counts().bytes == 2 * 2 * LAYER_BYTES


@on_ranks(device="cpu")
def test_a_tiny_cap_does_not_cut_a_gradient_into_hundreds_of_pieces(rank):
    def step(net, rank, index):
        cost(net(torch.randn(2, 256))).backward()

    model = torch.nn.Linear(256, 256, bias=False)
    net = check_training(model, step, steps=2, bucket_cap_mb=64 / 2**20)
    with logged_collectives() as log:
        step(net, rank, 0)
    assert [sizes for name, sizes, _ in log if "all_reduce" in name] == [[[4096]]] * 16


@on_ranks(device="cpu")
def test_the_cap_bounds_every_all_reduce(rank):
    def step(net, rank, index):
        cost(net(data())).backward()

    big = torch.nn.Linear(8, 301)
    net, solo = wrap_with_twin(Parts(lambda m, x: m.big(m.chain(x)), chain=Chain(), big=big))
    for index in range(2):
        check_step(net, solo, step, index)
        with all_collectives() as found:
            step(net, rank, index)
        sizes = [4 * shapes[0][0] for _, shapes, types in found if types == ["float"]]
        assert max(sizes) <= 600
        assert sum(sizes) == sum(parameter.nbytes for parameter in net.parameters())


@on_ranks()
def test_each_bucket_is_a_range_in_the_profiler(rank):
    net = check_training(Chain(), plain_step, steps=1, bucket_cap_mb=ONE_LAYER_MB)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        plain_step(net, rank, 1)
    assert [event.name for event in profile.events()].count("gradplan::bucket") == 6


@on_ranks()
def test_a_timeline_shows_each_bucket_inside_its_round(rank, tmp_path):
    net = check_training(Chain(), plain_step, steps=1)
    with net.record_timeline(tmp_path / f"{rank}.json"):
        plain_step(net, rank, 1)
    plain_step(net, rank, 2)
    events = json.loads((tmp_path / f"{rank}.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {rank}
    forward, backward, finishing = (event for event in events if event.get("cat") == "step")
    assert (forward["name"], backward["name"]) == ("forward", "backward")
    starts = [event["ts"] for event in events if event.get("cat") == "link"]
    assert len(starts) == net.counts().buckets_launched // 2 > 1
    assert backward["ts"] <= min(starts) <= max(starts) <= finishing["ts"]
