"""A plan from a trace takes up the times of the steady rounds that follow it."""

import re
import time

import pytest
import torch
from torch import nn

from gradplan import PlannedDataParallel
from support.models import Chain, Parts, cost, data, in_backward, plain_step
from support.ranks import from_all_ranks, on_ranks
from support.reference import check_step, check_training, wrap_with_twin


def plan_of(net, path):
    net.save_plan(path)
    return path.read_text()


def duration(part, plan):
    return int(re.search(rf"^{part} .*duration=(\d+)", plan, re.MULTILINE)[1])


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(device="cpu")
def test_all_ranks_take_the_slowest_ranks_steady_times_once(rank, as_view, tmp_path):
    # Sleeping gives only a least time, so the steady rounds are the slow ones here.
    def step(stepped, _, index):
        seconds = 0.1 if rank == 1 and index > 0 and stepped is net else 0
        pause = in_backward(lambda: time.sleep(seconds), at={2})

        def after_layer(layer, x):
            time.sleep(seconds / 2 if layer == 2 else 0)
            return pause(layer, x)

        cost(stepped(data(), None, after_layer)).backward()

    net, solo = wrap_with_twin(Chain(), gradient_as_bucket_view=as_view)
    plans = []
    for index in range(12):
        check_step(net, solo, step, index)
        plans.append(plan_of(net, tmp_path / f"{rank}.plan"))
    assert plans == [plans[0]] * 5 + [plans[5]] * 7 and plans[5] != plans[0]
    assert duration("forward", plans[5]) >= 50_000 and duration("backward", plans[5]) >= 50_000
    assert len(set(from_all_ranks(plans[5]))) == 1
    assert (net.counts().plans, net.counts().repairs) == (1, 0)


@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
@on_ranks(device="emu")
def test_gradients_stay_right_in_the_buckets_of_the_new_times(rank, as_view, set_to_none, tmp_path):
    import emulator

    def forward(m, pause):
        x = m.first(torch.randn(2, 128))
        x.register_hook(lambda _: time.sleep(pause))
        return m.rest(x)

    # The traced step has time to hide a first bucket, and the steady ones have not.
    def step(stepped, _, index):
        cost(stepped(0.2 if index == 0 else 0)).backward()

    emulator.set_speeds(link=6.5e6, latency=0.01)
    first, *rest = (nn.Linear(128, 128, bias=False) for _ in range(6))
    model = Parts(forward, first=first, rest=nn.Sequential(*rest))
    net, solo = wrap_with_twin(model, bucket_cap_mb=None, gradient_as_bucket_view=as_view)
    buckets = []
    for index in range(9):
        check_step(net, solo, step, index, set_to_none)
        buckets.append(plan_of(net, tmp_path / f"{rank}.plan").count(" all-reduce "))
    assert buckets == [2] * 5 + [1] * 4
    assert (net.counts().plans, net.counts().repairs) == (1, 0)


@on_ranks(device="cpu")
def test_a_rank_that_is_out_of_inputs_takes_the_others_times(rank, tmp_path):
    net, _ = wrap_with_twin(Chain())
    with net.join():
        for index in range(8 if rank else 1):
            pause = in_backward(lambda: time.sleep(0.1), at={2} if index else ())
            cost(net(data(), None, pause)).backward()
    (plan,) = set(from_all_ranks(plan_of(net, tmp_path / f"{rank}.plan")))
    assert duration("backward", plan) >= 50_000


@on_ranks()
def test_a_round_that_leaves_the_plan_is_not_timed(rank, tmp_path):
    def step(net, rank, index):
        cost(net(data(), [0, 1] if (rank, index) == (1, 2) else None)).backward()

    net, solo = wrap_with_twin(Chain())
    plans = []
    for index in range(7):
        check_step(net, solo, step, index)
        plans.append(plan_of(net, tmp_path / f"{rank}.plan"))
    assert plans[0] == plans[5] != plans[6]


@on_ranks()
def test_a_strict_or_loaded_plan_keeps_its_times(rank, tmp_path):
    net, solo = wrap_with_twin(Chain(), strict=True)
    check_step(net, solo, plain_step, 0)
    first = plan_of(net, tmp_path / f"{rank}.plan")
    for index in range(1, 8):
        check_step(net, solo, plain_step, index)
    assert plan_of(net, tmp_path / f"{rank}.again") == first

    loaded = check_training(Chain(), plain_step, steps=8, plan=tmp_path / f"{rank}.plan")
    assert plan_of(loaded, tmp_path / f"{rank}.again") == first


def completions(plan):
    """Each as a share of backward, in order."""
    times = re.findall(r"^complete .*at=(\d+)", plan, re.MULTILINE)
    return sorted(int(at) / duration("backward", plan) for at in times)


def train_on_a_slow_device(path, first_stall, drains):
    """Each layer's backward takes 10 ms on the device, and next to nothing on the host."""
    import emulator

    def forward(m, stall):
        x = torch.randn(2, 256)
        for layer in m.layers:
            x = layer(x)
            x.register_hook(lambda _: emulator.sleep(0.01))
        x.register_hook(lambda _: emulator.sleep(stall))
        return x

    layers = nn.ModuleList(nn.Linear(256, 256, bias=False) for _ in range(8))
    net = PlannedDataParallel(Parts(forward, layers=layers))
    emulator.set_speeds(link=5e7)
    for index in range(6):
        net.zero_grad()
        cost(net(0 if index else first_stall)).backward()
        if drains:
            torch.accelerator.synchronize()
    return plan_of(net, path)


@pytest.mark.parametrize("drains", [False, True])
@pytest.mark.parametrize("first_stall", [0, 3])
@on_ranks(device="emu")
def test_the_plan_has_a_warm_steps_device_times(rank, first_stall, drains, tmp_path):
    plan = train_on_a_slow_device(tmp_path / f"{rank}.plan", first_stall, drains)
    assert duration("backward", plan) == pytest.approx(80_000, rel=0.05)
    assert completions(plan) == pytest.approx([i / 8 for i in range(1, 9)], abs=0.03)
    assert plan.count(" all-reduce ") >= 4
