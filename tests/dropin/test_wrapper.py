"""The class, as trainers that expect DDP use it."""

import collections
import copy
import gc
import inspect
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from support.models import WIDTH, Chain, Parts, cost, data, plain_step
from support.ranks import assert_same_on_all_ranks, from_all_ranks, on_ranks
from support.reference import Solo, check_step, check_training, wrap_with_twin


def test_it_takes_ddps_arguments_in_ddps_order():
    stock = list(inspect.signature(DistributedDataParallel).parameters)
    assert list(inspect.signature(PlannedDataParallel).parameters)[: len(stock)] == stock


@on_ranks()
def test_ddps_flags_change_nothing(rank):
    flags = ["find_unused_parameters", "static_graph", "gradient_as_bucket_view"]
    flags += ["skip_all_reduce_unused_params", "batched_grad_copy"]

    def step(net, rank, index):
        cost(net(data(), range(rank + index))).backward()

    mesh = init_device_mesh("cpu", (2,))
    check_training(Chain(reentrant=True), step, device_mesh=mesh, **dict.fromkeys(flags, True))


@on_ranks(1)
def test_it_looks_like_ddp(rank):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    net = PlannedDataParallel(model)
    assert isinstance(net, DistributedDataParallel)
    assert dict(net.named_children()) == {"module": model}
    assert list(net.state_dict()) == list(
        DistributedDataParallel(copy.deepcopy(model)).state_dict()
    )
    assert net.process_group is dist.group.WORLD
    assert net.reducer._rebuild_buckets() is False
    assert net._get_ddp_logging_data()["world_size"] == 1
    assert not net.eval().module.training


@on_ranks(1)
def test_it_calls_the_current_forward_and_keeps_its_output(rank):
    net = PlannedDataParallel(Chain())
    output = collections.namedtuple("Output", "value active")
    results = []

    def forward(x):
        results.append(output(x, DistributedDataParallel._get_active_ddp_module()))
        return results[-1]

    net.module.forward = forward
    assert net(data()) is results[0] and results[0].active is net


@on_ranks(1, device="cpu")
def test_bad_arguments_and_unsupported_features_say_so(rank):
    for cap in (-1, float("nan"), "25"):
        with pytest.raises(ValueError, match="must be a positive number"):
            PlannedDataParallel(Chain(), bucket_cap_mb=cap)
    for error, message, model, options in [
        (TypeError, "expected an nn.Module", print, {}),
        (RuntimeError, "no trainable parameter", Chain().requires_grad_(False), {}),
        (RuntimeError, "'weight' is not initialized", nn.LazyLinear(2), {}),
        (ValueError, "meta device", Chain().to("meta"), {}),
        (ValueError, "device_ids", Chain(), {"device_ids": [0]}),
        (NotImplementedError, "torch.autocast", Chain(), {"mixed_precision": object()}),
        (ValueError, "'w'", Parts(None, w=nn.Parameter(torch.eye(2).to_sparse())), {}),
    ]:
        with pytest.raises(error, match=message):
            PlannedDataParallel(model, **options)
    with pytest.raises(NotImplementedError, match="buffer hooks"):
        PlannedDataParallel(Chain())._register_buffer_comm_hook(None, print)


@on_ranks()
def test_ignored_names_stay_local(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(WIDTH, 2), nn.BatchNorm1d(2))
    model._ddp_params_and_buffers_to_ignore = ["0.weight", "1.running_mean"]
    net = PlannedDataParallel(model)
    plain_step(net, rank, 0)
    with torch.no_grad():
        net.eval()(data())
    assert_same_on_all_ranks([model[0].bias, model[1].weight.grad, model[1].running_var])
    for local in (model[0].weight.detach(), model[0].weight.grad, model[1].running_mean):
        assert not torch.equal(*from_all_ranks(local))


class Counter(nn.Module):
    """Assigns a new tensor to its buffer in each forward."""

    def __init__(self, start):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.register_buffer("total", torch.tensor(start))

    def forward(self, amount):
        self.total = self.total + amount
        return self.weight * self.total


@pytest.mark.parametrize("options", [{}, {"broadcast_buffers": False}, {"init_sync": False}])
@on_ranks()
def test_buffers_follow_ddp_step_for_step(rank, options):
    def history(wrapper):
        net = wrapper(Counter(100.0 * rank), **options)
        totals = [net.module.total.item()]
        for mode in [net.no_sync, torch.enable_grad, torch.enable_grad, torch.no_grad] * 2:
            with mode():
                output = net(rank + 1)
                if output.requires_grad:
                    output.backward()
            totals.append(output.item())
        return totals

    assert history(PlannedDataParallel) == history(DistributedDataParallel)


@on_ranks()
def test_forward_sync_buffers_off_still_syncs_at_construction(rank):
    net = PlannedDataParallel(Counter(100.0 * rank), forward_sync_buffers=False)
    assert [net(rank).item() for _ in range(2)] == [rank, 2 * rank]


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
@on_ranks()
def test_a_copy_trains_on_its_own(rank, how):
    net = check_training(Chain(reentrant=True), plain_step, steps=2)
    if rank == 0:  # Copying communicates nothing, so one rank may keep an averaged model.
        with torch.no_grad():
            copy.deepcopy(net)(data())
    twin = copy.deepcopy(net) if how == "deepcopy" else pickle.loads(pickle.dumps(net))
    solo = Solo(copy.deepcopy(net.module))
    for index in range(2):
        check_step(twin, solo, plain_step, index)
        check_step(net, solo, plain_step, index)
    assert (twin.counts().rounds, net.counts().rounds) == (2, 4)


@on_ranks()
def test_a_shallow_clone_shares_the_runtime(rank):
    net, solo = wrap_with_twin(Chain())
    clone = object.__new__(type(net))
    clone.__dict__.update(net.__dict__)
    with net.no_sync():
        assert not clone.require_backward_grad_sync
    check_step(clone, solo, plain_step, 0)
    assert net.counts().rounds == 1


@on_ranks()
def test_a_dropped_wrapper_lets_go(rank):
    net = check_training(Chain(), plain_step, steps=2)
    model, pending = net.module, net(data())
    del net
    model.zero_grad()
    cost(pending * (rank + 1)).backward()
    assert not torch.equal(*from_all_ranks(model.layers[0].bias.grad))

    weight = weakref.ref(model.layers[0].weight)
    del model, pending
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("where", ["inside", "outside"])
@on_ranks()
def test_torch_compile(rank, where):
    net, solo = wrap_with_twin(Chain(3))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    if where == "inside":
        net.module.compile(backend=backend)
    compiled = net if where == "inside" else torch.compile(net, backend=backend)
    for index in range(3):
        check_step(compiled, solo, plain_step, index)
    assert graphs and (net.counts().rounds, net.counts().repairs) == (3, 0)


@on_ranks()
def test_a_dropped_wrapper_closes_its_connections(rank):
    def sockets():
        return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())

    before = sockets()
    net = check_training(Chain(), plain_step, steps=2)
    assert sockets() > before
    del net
    assert sockets() == before


@on_ranks(device="cpu")
def test_a_group_can_be_destroyed_and_made_again(rank, tmp_path):
    for job in range(2):
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{tmp_path}/{job}", rank=rank, world_size=2)
        check_training(Chain(), plain_step, steps=2)


@on_ranks()
def test_state_moves_both_ways_with_stock_ddp(rank):
    stock, net = DistributedDataParallel(Chain()), PlannedDataParallel(Chain())
    for source, target in [(stock, net), (net, stock)]:
        nn.init.normal_(source.module.layers[0].weight)
        target.load_state_dict(source.state_dict())
        torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


@on_ranks()
def test_all_ranks_skip_a_step_that_overflowed_on_one(rank):
    net = PlannedDataParallel(Chain(reentrant=True))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    device = torch.get_default_device().type
    scaler = torch.amp.GradScaler(device, init_scale=8)
    moved = []
    for index in range(4):
        before = net.module.layers[0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = net(data()).float().sum() + net(data()).float().sum()
        scaler.scale(loss * (1e30 if (index, rank) == (2, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, net.module.layers[0].weight))
    assert moved == [True, True, False, True] and scaler.get_scale() == 4
    assert_same_on_all_ranks(net.parameters())
