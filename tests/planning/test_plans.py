"""Saving, loading, agreeing on and enforcing a plan."""

import pytest
import torch.distributed as dist
from torch import nn

from gradplan import Counts, MismatchError, PlannedDataParallel
from support.models import Chain, cost, data, plain_step
from support.programs import gradplan_opt
from support.ranks import from_all_ranks, on_ranks
from support.reference import (
    assert_gradients,
    check_step,
    check_training,
    mean_gradients,
    wrap_with_twin,
)


def saved_plan(folder, step=plain_step, **options):
    check_training(Chain(reentrant=True), step, steps=1, **options).save_plan(folder / "plan")
    dist.barrier()
    return folder / "plan"


@on_ranks(3)
def test_ranks_with_different_traces_agree_on_one_plan(rank, tmp_path):
    def step(net, rank, index):
        cost(net(data(), [[0, 1], [1, 1, 1, 2], [3]][rank])).backward()

    net = check_training(Chain(reentrant=True), step)
    net.save_plan(tmp_path / f"{rank}.plan")
    net.save_trace(tmp_path / f"{rank}.trace")
    (plan,) = set(from_all_ranks((tmp_path / f"{rank}.plan").read_text()))
    assert "contributions=3 @layers.1.weight" in plan
    assert "unused unread @layers.4.weight" in plan and "unused unread @layers.3" not in plan
    assert net.counts().repairs == 0
    traces = [tmp_path / f"{r}.trace" for r in range(3)]
    assert gradplan_opt("--bucket-cap-bytes=600", *traces) == plan


@on_ranks()
def test_a_loaded_plan_overlaps_from_the_first_round(rank, tmp_path):
    path = saved_plan(tmp_path)
    net = check_training(Chain(reentrant=True), plain_step, steps=1, plan=str(path), strict=True)
    assert net.counts() == Counts(
        rounds=1, buckets_launched=3, buckets_overlapped=3, repairs=0, bytes=6 * 288
    )
    net.save_plan(tmp_path / "again")
    assert (tmp_path / "again").read_text() == path.read_text()
    with pytest.raises(RuntimeError, match="the plan came from a file"):
        net.save_trace(tmp_path / "trace")


@on_ranks()
def test_a_wrong_plan_costs_only_repairs(rank, tmp_path):
    path = saved_plan(tmp_path, lambda net, *_: cost(net(data(), [5, 3, 3, 1])).backward())
    assert check_training(Chain(reentrant=True), plain_step, plan=path).counts().repairs > 0


@on_ranks()
def test_the_cap_bounds_a_loaded_plan_too(rank, tmp_path):
    path = saved_plan(tmp_path, bucket_cap_mb=None)
    assert path.read_text().count(" all-reduce ") == 1
    assert check_training(Chain(), plain_step, steps=1, plan=path).counts().buckets_launched == 3


@on_ranks()
def test_a_plan_for_another_model_is_refused(rank, tmp_path):
    path = saved_plan(tmp_path)
    wider = Chain()
    wider.layers[2] = nn.Linear(8, 9)
    for model, difference in [
        (wider, "4 is 'layers.2.weight' f32[8,8] in the plan, but 'layers.2.weight' f32[9,8] in"),
        (Chain().double(), "but 'layers.0.weight' f64[8,8] in the model"),
        (Chain(5), "10 is 'layers.5.weight' f32[8,8] in the plan, but missing in the model"),
        (Chain(7), "12 is missing in the plan, but 'layers.6.weight'"),
    ]:
        with pytest.raises(MismatchError, match="the plan is for another model") as caught:
            PlannedDataParallel(model, plan=path)
        assert difference in str(caught.value) and str(path) in str(caught.value)


@on_ranks(1)
def test_files_that_are_not_plans_are_refused(rank, tmp_path):
    plan = saved_plan(tmp_path).read_bytes()
    for content, error in [
        (plan[: plan.rindex(b"all-reduce")], r"line \d+: the file is cut short"),
        (plan.replace(b"schedule 3", b"schedule 99"), "upgrade gradplan"),
        (b"gradplan graph 1\nend\n", "this is a graph file"),
        (bytes(range(128, 256)), "not a gradplan file"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(MismatchError, match=error):
            PlannedDataParallel(Chain(), plan=tmp_path / "bad")
    with pytest.raises(FileNotFoundError):
        PlannedDataParallel(Chain(), plan=tmp_path / "missing")


@on_ranks()
def test_ranks_with_different_plans_all_raise(rank, tmp_path):
    path = saved_plan(tmp_path)
    with pytest.raises(MismatchError, match="rank 0 has a plan, but rank 1 has no plan"):
        PlannedDataParallel(Chain(), plan=None if rank else path)


@pytest.mark.parametrize(
    ("route", "complaint"),
    [
        ([5, 0, 1, 2, 3, 4, 5], "'layers.5.weight' changed after its bucket had gone"),
        ([1, 2, 3, 4, 5], "'layers.0.weight' did not go as planned"),
    ],
)
@on_ranks(3)
def test_strict_raises_on_all_ranks(rank, route, complaint):
    def odd_step(net, rank, index):
        cost(net(data(), route if rank == 1 else None)).backward()

    net, solo = wrap_with_twin(Chain(reentrant=True), strict=True)
    for index in range(2):
        check_step(net, solo, plain_step, index)
    with pytest.raises(RuntimeError, match=f"round 3 left the plan on rank 1: {complaint}"):
        check_step(net, solo, odd_step, 2)
    assert_gradients(net, mean_gradients(solo, odd_step, 2))
    check_step(net, solo, plain_step, 3)


@on_ranks(1)
def test_there_is_nothing_to_save_before_the_first_round(rank, tmp_path):
    net = PlannedDataParallel(Chain())
    assert net.counts() == Counts()
    (tmp_path / "kept").write_text("kept")
    for save in (net.save_plan, net.save_trace, lambda _: net.explain()):
        with pytest.raises(RuntimeError, match="until a backward pass has synced"):
            save(tmp_path / "kept")
    assert (tmp_path / "kept").read_text() == "kept"

    plain_step(net, rank, 0)
    assert "12 of 12 parameters get a gradient: 1.7 KiB in 1 bucket" in net.explain()
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        net.save_plan(tmp_path / "nowhere" / "plan")


@on_ranks()
def test_a_lasting_change_leads_to_a_new_plan_on_all_ranks(rank, tmp_path):
    def step(net, rank, index):
        forwards = 2 if index > 0 and rank == 1 else 1
        sum(cost(net(data())) for _ in range(forwards)).backward()

    net = check_training(Chain(reentrant=True), step, steps=10)
    assert (net.counts().plans, net.counts().repairs) == (2, 4)
    net.save_plan(tmp_path / str(rank))
    (plan,) = set(from_all_ranks((tmp_path / str(rank)).read_text()))
    assert "contributions=2 @layers.0.weight" in plan


@on_ranks()
def test_alternating_tasks_settle_on_a_plan_for_both(rank):
    def step(net, rank, index):
        cost(net(data(), [0, 1, 4 + index % 2])).backward()

    net, solo = wrap_with_twin(Chain())
    repairs = []
    for index in range(30):
        check_step(net, solo, step, index)
        repairs.append(net.counts().repairs)
    assert repairs[7] == repairs[-1] > 0


@on_ranks()
def test_a_layer_that_stops_training_stops_being_sent(rank):
    net, solo = wrap_with_twin(Chain())
    sent = []
    for index in range(22):
        check_step(net, solo, plain_step, index)
        sent.append(net.counts().bytes)
        for model in (net, solo):
            model.module.layers[3].requires_grad_(False)
    assert (sent[1] - sent[0], sent[-1] - sent[-2]) == (6 * 288, 5 * 288)


@on_ranks()
def test_ranks_may_differ_in_a_layer_that_does_not_train(rank):
    def step(net, rank, index):
        cost(net(data(), range(3 if index == 0 else 5))).backward()

    model = Chain()
    model.layers[5].requires_grad_(False)
    net, solo = wrap_with_twin(model)
    if rank == 0:
        model.layers[5].half()
    for index in range(7):
        check_step(net, solo, step, index)
    assert (net.counts().plans, net.counts().repairs) == (2, 4)
