"""Under `torch.use_deterministic_algorithms`, no clock decides anything."""

import time

import pytest
import torch

from support.devices import checking
from support.models import Chain, cost, data, in_backward
from support.ranks import on_ranks
from support.reference import run_step, wrap_with_twin


def train(rank, path, stalls_at, is_deterministic):
    """Three ranks' sums round by the layout of the buckets. Returns the plan and the weights."""

    def step(net, rank, index):
        stall = in_backward(lambda: time.sleep(0.02), at=stalls_at)
        cost(net(data(), None, stall)).backward()

    torch.manual_seed(0)
    net, _ = wrap_with_twin(Chain(12), bucket_cap_mb=None)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    torch.use_deterministic_algorithms(is_deterministic)
    for index in range(9):
        optimizer.zero_grad()
        run_step(step, net, rank, index)
        optimizer.step()
    net.save_plan(path)
    with checking():
        return path.read_text(), [parameter.tolist() for parameter in net.parameters()]


@pytest.mark.parametrize("asking_ranks", [[0, 1, 2], [1]])
@on_ranks(3)
def test_a_rerun_with_other_times_gives_the_same_plan_and_bits(rank, asking_ranks, tmp_path):
    first, second = (
        train(rank, tmp_path / f"{rank}.plan", stalls_at, rank in asking_ranks)
        for stalls_at in [(), {2, 9}]
    )
    assert first == second


@on_ranks()
def test_otherwise_the_times_do_change_the_plan(rank, tmp_path):
    first, second = (train(rank, tmp_path / f"{rank}.plan", at, False) for at in [(), {2, 9}])
    assert first[0] != second[0]
