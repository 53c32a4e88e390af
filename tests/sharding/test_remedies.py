"""A budget takes as few remedies as it needs, and is met from the first step on."""

import copy
import gc
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradplan
from support.budgets import peak_of
from support.devices import NO_WORKSPACE, resolve
from support.ranks import on_ranks
from support.sharding import Run, assert_alike, assert_equal, layers, pair

WIDTH, COUNT = 256, 24
WEIGHTS = COUNT * (WIDTH + 1) * WIDTH * 4


def fused(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def accumulate(run, steps=4):
    for _ in range(steps):
        run.optimizer.zero_grad()
        with run.net.no_sync():
            run.net(torch.randn(4, WIDTH)).sum().backward()
        run.net(torch.randn(4, WIDTH)).sum().backward()
        run.optimizer.step()


@pytest.mark.parametrize(
    ("times", "views", "late", "sharded"),
    [
        (5.3, False, False, False),
        (4.6, False, True, False),
        (4.2, True, False, False),
        (3.2, False, True, True),
        (3.3, True, False, True),
    ],
)
@on_ranks(device="cuda", environment=NO_WORKSPACE)
def test_remedies_in_order(rank, times, views, late, sharded):
    warnings.filterwarnings("error", ".*cannot be met")
    options = {"gradient_as_bucket_view": views, "bucket_cap_mb": 1}
    net = gradplan.PlannedDataParallel(
        layers(COUNT, WIDTH), memory_budget=int(times * WEIGHTS), **options
    )
    run = Run(net, fused)
    assert peak_of(lambda: accumulate(run)) <= times * WEIGHTS
    assert (run.held() < 2 * COUNT) == sharded
    before = net.counts()
    accumulate(run, 1)
    sent_early = net.counts().buckets_launched - before.buckets_launched
    assert (sent_early < COUNT // 3) == late
    assert sent_early > 0 or times < 4
    assert net.counts().repairs == 0


@on_ranks(device="cuda", environment=NO_WORKSPACE)
def test_a_loaded_state_is_not_whole_on_the_device_in_the_first_step(rank):
    stock = Run(DistributedDataParallel(layers(COUNT, WIDTH)), fused)
    accumulate(stock, 1)
    saved = stock.optimizer.state_dict()
    saved["state"] = {i: {k: v.cpu() for k, v in e.items()} for i, e in saved["state"].items()}
    del stock
    gc.collect()
    net = gradplan.PlannedDataParallel(layers(COUNT, WIDTH), memory_budget=int(3.3 * WEIGHTS))
    run = Run(net, fused)
    run.optimizer.load_state_dict(saved)
    assert peak_of(lambda: accumulate(run, 2)) <= 3.3 * WEIGHTS
    assert all(entry["step"] == 3 for entry in run.optimizer.state_dict()["state"].values())


@on_ranks(device="cuda", environment=NO_WORKSPACE)
def test_the_rank_with_least_room_decides_and_may_do_so_later(rank):
    budget = int((5.5 if rank else 9) * WEIGHTS)
    net = gradplan.PlannedDataParallel(layers(COUNT, WIDTH), memory_budget=budget)
    run = Run(net, fused)
    warnings.filterwarnings("ignore", ".*cannot be met")
    accumulate(run, 3)
    assert run.held() == 2 * COUNT
    ballast = torch.empty(2 * WEIGHTS, dtype=torch.uint8)
    accumulate(run, 2)
    assert run.held() < 2 * COUNT
    assert peak_of(lambda: accumulate(run, 2)) <= budget
    del ballast


@on_ranks()
def test_gradients_that_have_no_bucket_stay_the_trainers(rank):
    runs, seen = pair(memory_budget=1, shard_optimizer=False), ([], [])
    for run, notes in zip(runs, seen, strict=True):
        first, last = run.model[0].weight, run.model[-2].weight
        run.train(2)
        kept = last.grad
        notes.append(kept.clone())
        run.backward()
        notes.append(kept)
        alias = last.grad.view(-1)
        local = []
        if run is runs[0]:
            first.register_hook(lambda _, p=last, local=local: local.append(p.grad.clone()))
        before = last.grad.clone()
        run.net(x := torch.randn(4, 64)).sum().backward()
        notes.append(alias.clone())
        if local:
            twin = copy.deepcopy(run.model)
            (own,) = torch.autograd.grad(twin(x).sum(), twin[-2].weight)
            assert_equal(local[0], before + own)
        run.optimizer.step()
    assert_equal(*seen)
    assert_alike(*runs)
    assert runs[0].net.counts().buckets_launched == 0 or resolve() == "emu"  # It counts no memory.


@on_ranks(device="cpu")
def test_patch_asks_for_views_and_sharding(rank):
    with gradplan.patch(gradient_as_bucket_view=True, shard_optimizer=True):
        run = Run(DistributedDataParallel(layers()), fused)
    run.train(3)
    storages = {p.grad.untyped_storage().data_ptr() for p in run.model.parameters()}
    assert run.net.gradient_as_bucket_view and len(storages) < 10 and run.held() < 10
    dist.barrier()
