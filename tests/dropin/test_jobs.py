"""Each job fails under stock DDP, and under gradplan trains as a single process would."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from support import devices
from support.jobs import JOBS
from support.ranks import assert_same_on_all_ranks, from_all_ranks, on_ranks
from support.reference import Solo, assert_gradients, mean_gradients, run_step

STEPS = 6
NEEDS_KERNELS = pytest.mark.skipif(
    devices.resolve() == "emu" or devices.IS_MOCK, reason="bitsandbytes needs a CPU or a real GPU"
)
NAMES = [pytest.param(name, marks=NEEDS_KERNELS if name == "qlora-vla" else ()) for name in JOBS]


def build(job, seed):
    torch.manual_seed(seed)
    return job.model().train()


def trainable(net):
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def backward_step(job, scale=lambda loss: loss):
    return lambda net, rank, index: scale(job.loss(net, rank, index)).backward()


@pytest.mark.parametrize("name", NAMES)
@on_ranks()
def test_stock_ddp_fails(rank, name):
    job = JOBS[name]
    net = DistributedDataParallel(build(job, 0), **job.ddp_options)
    with pytest.raises(RuntimeError, match="Expected to mark a variable ready only once"):
        run_step(backward_step(job), net, rank, 0)


@on_ranks()
def test_stock_ddp_diverges_in_silence_when_only_adapters_train(rank):
    job = JOBS["dpo-lora"]
    net = DistributedDataParallel(build(job, 0))

    def two_forwards(net, rank, index):
        first, second = (net(input_ids=ids, labels=ids).loss for ids in torch.randint(9, (2, 2, 8)))
        (first + second).backward()

    run_step(two_forwards, net, rank, 0)
    first, second = from_all_ranks(trainable(net)[0].grad)
    assert not torch.allclose(first, second)


@pytest.mark.parametrize("cap_mb", [None, 0.004])
@pytest.mark.parametrize("name", NAMES)
@on_ranks()
def test_gradplan_matches_a_single_process(rank, name, cap_mb):
    job = JOBS[name]
    solo = Solo(build(job, 0))
    # A 4-bit weight's scales are neither parameters nor buffers, so no wrapper can copy them.
    model = build(job, 0 if name == "qlora-vla" else rank)
    net = PlannedDataParallel(model, bucket_cap_mb=cap_mb)
    optimizer, solo_optimizer = (torch.optim.SGD(trainable(m), lr=0.01) for m in (net, solo))
    scaler = torch.amp.GradScaler("cpu", enabled=job.scales_loss)

    for index in range(STEPS):
        expected = mean_gradients(solo, backward_step(job), index)
        for parameter, gradient in zip(solo.parameters(), expected, strict=True):
            parameter.grad = gradient
        solo_optimizer.step()

        optimizer.zero_grad()
        run_step(backward_step(job, scaler.scale), net, rank, index)
        scaler.unscale_(optimizer)
        assert_gradients(net, expected, rtol=1e-3, atol=1e-5)
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(trainable(net), trainable(solo))
        assert_same_on_all_ranks(trainable(net))

    counts = net.counts()
    assert (counts.rounds, counts.repairs) == (STEPS, 0)
    assert counts.buckets_launched > 0
    if name != "speech":  # A batch without audio leaves the encoder's buckets to the end.
        assert counts.buckets_overlapped == counts.buckets_launched


@on_ranks()
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank):
    job = JOBS["q-learning"]
    net = PlannedDataParallel(build(job, rank))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for index in range(3):
        before = net.module.q.weight.clone()
        optimizer.zero_grad()
        factor = torch.inf if (index, rank) == (1, 1) else 1
        run_step(
            backward_step(job, lambda loss, f=factor: scaler.scale(loss * f)), net, rank, index
        )
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(net.module.q.weight, before) == (index == 1)
    assert scaler.get_scale() == 512
    assert_same_on_all_ranks(net.parameters())
