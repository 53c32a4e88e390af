"""The same runtime over NCCL. Two ranks share one GPU if that is all there is."""

import os

import pytest
import torch
import torch.distributed as dist

from support.models import Chain, cost, data, in_backward
from support.ranks import on_ranks
from support.reference import check_step, wrap_with_twin

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def wrap_on_gpu(rank, **options):
    os.environ["NCCL_HOSTID"] = f"rank{rank}"  # NCCL refuses two ranks of one host on one GPU.
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    return wrap_with_twin(
        Chain(reentrant=True).cuda(), device_ids=[torch.cuda.current_device()], **options
    )


@on_ranks(backend="nccl")
def test_planned_skipped_and_late_gradients(rank):
    def step(net, rank, index):
        route = [range(6), range(6), range(3 + rank), [5, *range(6)]][index]
        cost(net(data().cuda(), route)).backward()

    net, solo = wrap_on_gpu(rank)
    for index in range(4):
        check_step(net, solo, step, index)
    assert net.counts().buckets_overlapped > 0 and net.counts().repairs == 1


@on_ranks(backend="nccl")
def test_layers_on_a_side_stream(rank):
    net, solo = wrap_on_gpu(rank)
    side = torch.cuda.Stream()

    def step(net, rank, index):
        hidden = net(data().cuda(), range(3))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            output = net(hidden, range(3, 6))
        torch.cuda.current_stream().wait_stream(side)
        cost(output).backward()

    for index in range(4):
        check_step(net, solo, step, index)


@on_ranks(backend="nccl")
def test_the_models_collectives_on_another_communicator(rank):
    net, solo = wrap_on_gpu(rank)
    group = dist.new_group()
    collective = in_backward(lambda: dist.all_reduce(torch.ones(3).cuda(), group=group), at={1, 4})
    for index in range(8):
        check_step(
            net, solo, lambda n, *_: cost(n(data().cuda(), None, collective)).backward(), index
        )
    assert net.counts().buckets_overlapped > 0


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(backend="nccl")
def test_a_planned_step_makes_no_device_sync(rank, as_view):
    net, solo = wrap_on_gpu(rank, gradient_as_bucket_view=as_view)
    for index in range(3):
        check_step(net, solo, lambda net, *_: cost(net(data().cuda())).backward(), index)
    x = data().cuda()
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(5):  # One of these takes up the measured times.
        cost(net(x)).backward()
    assert net.counts().repairs == 0


@on_ranks(backend="nccl")
def test_graph_capture_is_refused(rank):
    net, _ = wrap_on_gpu(rank)
    x = data().cuda()
    with (
        pytest.raises(NotImplementedError, match="CUDA graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        net(x)
