"""DDP's communication hooks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from support.models import Chain, cost, data, plain_step
from support.ranks import assert_same_on_all_ranks, on_ranks
from support.reference import (
    assert_gradients,
    check_step,
    mean_gradients,
    run_step,
    wrap_with_twin,
)


def wandering_step(net, rank, index):
    """Leaves the plan for good, and on some ranks only."""
    route = [0, 1, 2] if index < 2 else [[3, 0, 1, 3], [5, 5, 0]][(rank + index // 6) % 2]
    cost(net(data(), route)).backward()


@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize("kind", ["fp16", "bf16"])
@on_ranks()
def test_compression_halves_the_bytes_and_still_overlaps(rank, kind, as_view):
    net, solo = wrap_with_twin(Chain(reentrant=True), gradient_as_bucket_view=as_view)
    net.register_comm_hook(None, getattr(default_hooks, f"{kind}_compress_hook"))
    narrow = {"fp16": torch.float16, "bf16": torch.bfloat16}[kind]
    tolerance = {"rtol": torch.finfo(narrow).eps, "atol": 8 * torch.finfo(narrow).eps}
    for index in range(3):
        check_step(net, solo, plain_step, index, **tolerance)
        assert all(torch.equal(p.grad, p.grad.to(narrow).float()) for p in net.parameters())
    counts = net.counts()
    assert counts.bytes == 3 * sum(p.nbytes for p in net.parameters()) // 2
    assert counts.buckets_overlapped == counts.buckets_launched > 0
    for index in range(2, 5):
        check_step(net, solo, wandering_step, index, **tolerance)


@on_ranks(3)
def test_a_hook_gets_each_local_gradient_once_in_buckets_that_never_change(rank):
    def add_up(layouts, bucket):
        layout = [id(parameter) for parameter in bucket.parameters()]
        assert layouts.setdefault(bucket.index(), layout) == layout
        lasts.append(bucket.is_last())
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    net, solo = wrap_with_twin(Chain(reentrant=True))
    net.register_comm_hook({}, add_up)
    for index in range(9):
        lasts = []
        sums = [m if m is None else 3 * m for m in mean_gradients(solo, wandering_step, index)]
        net.zero_grad()
        run_step(wandering_step, net, rank, index)
        assert_gradients(net, sums)
        assert lasts == [False] * (len(lasts) - 1) + [True] and len(lasts) > 1


def power_sgd():
    return powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=2)


@on_ranks()
def test_power_sgd_matches_stock_ddp(rank):
    # One matrix, so that its random start does not depend on the order within a bucket.
    model = nn.Linear(8, 8)
    nets = [DistributedDataParallel(model), PlannedDataParallel(copy.deepcopy(model))]
    states = [power_sgd(), power_sgd()]
    for net, state in zip(nets, states, strict=True):
        net.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for index in range(6):
        for net in nets:
            net.zero_grad()
            run_step(plain_step, net, rank, index)
        assert_gradients(nets[1], [parameter.grad for parameter in nets[0].parameters()])
    assert torch.linalg.matrix_rank(nets[1].module.weight.grad, rtol=1e-4) == 1
    assert states[1].iter == 6


@on_ranks()
def test_power_sgd_survives_steps_that_leave_the_plan(rank):
    net, _ = wrap_with_twin(Chain(reentrant=True))
    net.register_comm_hook(state := power_sgd(), powerSGD_hook.powerSGD_hook)
    for index in range(10):
        net.zero_grad()
        run_step(wandering_step, net, rank, index)
        assert_same_on_all_ranks(parameter.grad for parameter in net.parameters())
    assert state.iter == 10 and net.counts().plans > 1


@on_ranks(1)
def test_bad_hooks_say_so(rank):
    def give_nothing(state, bucket):
        future = torch.futures.Future()
        future.set_result(None)
        return future

    net = PlannedDataParallel(Chain())
    with pytest.raises(TypeError, match="must be callable"):
        net.register_comm_hook(None, "fp16")
    net.register_comm_hook(None, give_nothing)
    with pytest.raises(RuntimeError, match="only once"):
        net.register_comm_hook(None, give_nothing)
    with pytest.raises(RuntimeError, match="must hold one tensor like its buffer"):
        plain_step(net, rank, 0)


@pytest.mark.parametrize("starts_at_once", [False, True])
@on_ranks(device="cpu")
def test_a_hook_may_answer_at_the_last_bucket(rank, starts_at_once):
    def hook(_, bucket):
        def start():
            return dist.all_reduce(buffer, async_op=True)

        buffer, future = bucket.buffer().div_(2), torch.futures.Future()
        waiting.append((future, buffer, start() if starts_at_once else None, start))
        if bucket.is_last():
            assert len(waiting) > 1
            for earlier, result, work, start_late in waiting:
                (work or start_late()).wait()
                earlier.set_result(result)
            waiting.clear()
        return future

    waiting = []
    net, solo = wrap_with_twin(Chain())
    net.register_comm_hook(None, hook)
    for index in range(3):
        check_step(net, solo, plain_step, index)


@on_ranks(device="cpu")
def test_a_hook_sees_complex_gradients_as_pairs_of_reals(rank):
    def hook(state, bucket):
        assert bucket.buffer().dtype == torch.float32
        shapes = [(*parameter.shape, 2) for parameter in bucket.parameters()]
        assert [gradient.shape for gradient in bucket.gradients()] == shapes
        return default_hooks.allreduce_hook(state, bucket)

    def step(net, rank, index):
        net(torch.randn(3, 4, dtype=torch.cfloat)).abs().sum().backward()

    net, solo = wrap_with_twin(nn.Linear(4, 5, dtype=torch.cfloat))
    net.register_comm_hook(None, hook)
    for index in range(2):
        check_step(net, solo, step, index)
