"""DDP's attributes and private steps, against those of the installed torch."""

import ast
import copy
import inspect
import textwrap

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gradplan
from gradplan import PlannedDataParallel
from support.devices import ACCELERATOR, checking
from support.models import WIDTH, Chain, cost, data, plain_step
from support.ranks import assert_same_on_all_ranks, from_all_ranks, on_ranks
from support.reference import TINY_MB, Solo, check_step, check_training, run_step


def normalized():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))


@pytest.mark.parametrize("options", [{}, {"static_graph": True, "bucket_cap_mb_list": [2, 3]}])
@on_ranks(device="cpu")
def test_every_attribute_of_ddp_can_be_read_and_set(rank, options):
    options = options | {"device_mesh": init_device_mesh("cpu", (2,))}
    stock = DistributedDataParallel(normalized(), **options)
    net = PlannedDataParallel(normalized(), **options)
    assert [name for name in dir(stock) if not hasattr(net, name)] == []
    for name, wanted in vars(stock).items():
        if name[0] != "_" and isinstance(wanted, bool | int | str | None):
            assert getattr(net, name) == wanted, name
    assert net.bucket_bytes_cap_list == stock.bucket_bytes_cap_list
    assert net.named_module_buffers.keys() == stock.named_module_buffers.keys()

    for name in vars(stock):
        setattr(net, name, getattr(net, name))
    check_step(net, Solo(normalized()), plain_step, 0)


def attributes_read_from(owner, method):
    tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    reads = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in reads if ast.unparse(node.value) == owner}


@on_ranks(1, device="cpu")
def test_inherited_methods_find_what_they_read(rank):
    stock, net = DistributedDataParallel(Chain()), PlannedDataParallel(Chain())
    inherited = [
        method
        for name, method in vars(DistributedDataParallel).items()
        if inspect.isfunction(method) and getattr(PlannedDataParallel, name) is method
    ]
    assert len(inherited) > 20
    for method in inherited:
        for name in attributes_read_from("self", method):
            assert hasattr(net, name) or not hasattr(stock, name), (method, name)
        for name in attributes_read_from("self.logger", method):
            assert hasattr(net.logger, name), (method, name)
    assert net.logger._get_ddp_logging_data().strs_map["module_name"] == "Chain"
    with pytest.raises(AttributeError, match="gradplan has no DDP reducer"):
        net._match_all_reduce_for_bwd_pass()
    with pytest.raises(NotImplementedError, match="changing the process group"):
        net.process_group = dist.new_group([0])
    with pytest.raises(NotImplementedError, match="replacing DDP's reducer"):
        net.reducer = stock.reducer


@pytest.mark.parametrize("wrapper", [DistributedDataParallel, PlannedDataParallel])
@on_ranks()
def test_emptying_the_list_of_buffers_stops_their_sync(rank, wrapper):
    net = wrapper(normalized())
    net.modules_buffers = []
    run_step(plain_step, net, rank, 0)
    net.eval()(data())
    assert not torch.equal(*from_all_ranks(net.module[1].running_mean))


@on_ranks()
def test_caps_that_ddp_accepts(rank):
    for cap_mb, cap_bytes in (0, None), (np.float32(0.5), 2**19), (np.int64(1), 2**20):
        net = check_training(Chain(), plain_step, bucket_cap_mb=cap_mb)
        assert net._runtime.settings.bucket_cap_bytes == cap_bytes
    net = check_training(Chain(), plain_step, bucket_cap_mb_list=np.array([2, 3], np.uint8))
    assert net.bucket_bytes_cap == 3 * 2**20


class ScalesTheInnerCall(DistributedDataParallel):
    def _run_ddp_forward(self, x):
        return self.module(2 * x)


class ScalesAroundTheForward(DistributedDataParallel):
    def _pre_forward(self, x):
        return super()._pre_forward(2 * x)

    def _post_forward(self, output):
        return super()._post_forward(output + 1)


class KeepsItsBuffers(DistributedDataParallel):
    def _sync_buffers(self):
        self.module[1].running_var.mul_(2)


class CallsTheSteps(DistributedDataParallel):
    def forward(self, x):
        (x,), _ = self._pre_forward(x)
        return self._post_forward(self.module(x).tanh())


class DrivesTheReducer(DistributedDataParallel):
    def forward(self, x):
        if self.require_backward_grad_sync:
            self.logger.set_runtime_stats_and_log()
            self.reducer.prepare_for_forward()
        self.reducer._rebuild_buckets()
        if self._check_sync_bufs_pre_fwd():
            self._sync_buffers()
        output = self.module(x)
        if self.require_backward_grad_sync:
            self.reducer.prepare_for_backward([])
        return output


@pytest.mark.parametrize(
    "subclass",
    [ScalesTheInnerCall, ScalesAroundTheForward, KeepsItsBuffers, CallsTheSteps, DrivesTheReducer],
)
@pytest.mark.parametrize("sync_unwrapped", [True, False])
@on_ranks()
def test_a_subclass_trains_as_it_does_on_ddp(rank, subclass, sync_unwrapped):
    def accumulate(net, rank, index):
        with net.no_sync():
            plain_step(net, rank, index)
        cost(net(data()) * data()).backward()

    def train(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        for index in range(4):
            optimizer.zero_grad()
            run_step(accumulate, net, rank, index)
            optimizer.step()
        return net.state_dict()

    wanted = train(subclass(normalized()))
    with gradplan.patch(sync_unwrapped=sync_unwrapped):
        net = subclass(normalized())
    actual = train(net)
    with checking():
        torch.testing.assert_close(actual, wanted)
    assert net.counts().rounds == 4


@on_ranks()
def test_a_subclasss_own_forward_is_tied_to_its_backward(rank):
    with gradplan.patch(sync_unwrapped=False, strict=True):
        first, second = CallsTheSteps(Chain()), CallsTheSteps(Chain())
    torch.manual_seed(rank)
    for _ in range(3):
        losses = cost(first(data())), cost(second(data()))
        if rank == 0:
            data().sum().backward()
        for loss in losses:
            loss.backward()
        assert_same_on_all_ranks(p.grad for net in (first, second) for p in net.parameters())
    assert [(net.counts().rounds, net.counts().repairs) for net in (first, second)] == [(3, 0)] * 2


class NeverSyncs(DistributedDataParallel):
    def _post_forward(self, output):
        with self.no_sync():
            return super()._post_forward(output)


@on_ranks()
def test_a_subclass_can_turn_syncing_off_after_the_forward(rank):
    with gradplan.patch():
        net = NeverSyncs(Chain())
    run_step(plain_step, net, rank, 0)
    assert net.counts().rounds == 0
    assert not torch.equal(*from_all_ranks(net.module.layers[0].weight.grad))


# Its interleaved variant races with its own set-up, under DDP too.
@pytest.mark.parametrize("static_graph", [False, True])
@on_ranks(device=ACCELERATOR)  # The hook refuses Gloo.
def test_a_sharded_optimizer_steps_in_its_hook_as_under_ddp(rank, static_graph):
    def history(wrapper):
        torch.manual_seed(0)
        net = wrapper(Chain(), bucket_cap_mb=TINY_MB, static_graph=static_graph)
        zero = ZeroRedundancyOptimizer(
            net.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.05
        )
        net.register_comm_hook(None, hook_with_zero_step(allreduce_hook, net, zero))
        states = []
        for index in range(6):
            net.zero_grad()
            run_step(plain_step, net, rank, index)
            states.append(copy.deepcopy(net.state_dict()))
        assert_same_on_all_ranks(net.parameters())
        return states

    wanted, actual = history(DistributedDataParallel), history(PlannedDataParallel)
    with checking():
        assert not torch.equal(*(wanted[at]["module.layers.0.weight"] for at in (0, -1)))
        torch.testing.assert_close(actual, wanted)


@on_ranks(3, device="cpu")
def test_the_group_can_be_updated_as_under_ddp(rank):
    pair = dist.new_group([0, 1])

    def history(wrapper):
        torch.manual_seed(0)
        net, gradients = wrapper(Chain(2)), []
        for group in (dist.group.WORLD, pair, dist.group.WORLD):
            net._update_process_group(group)
            for index in range(0 if group is pair and rank == 2 else 2):
                net.zero_grad()
                run_step(plain_step, net, rank, index)
                gradients.append([parameter.grad.clone() for parameter in net.parameters()])
        return gradients

    torch.testing.assert_close(history(PlannedDataParallel), history(DistributedDataParallel))


@pytest.mark.parametrize("wrapper", [DistributedDataParallel, PlannedDataParallel])
@on_ranks()
def test_a_wrapper_without_its_hooks_makes_way_for_another(rank, wrapper):
    old = wrapper(Chain())
    solo = Solo(copy.deepcopy(old.module))
    check_step(old, solo, plain_step, 0)
    old._remove_autograd_hooks()
    run_step(plain_step, old, rank, 1)
    assert not torch.equal(*from_all_ranks(old.module.layers[0].weight.grad))
    check_step(wrapper(old.module), solo, plain_step, 2)


@pytest.mark.parametrize("names", [[".bias"], [".bias", "bias"]])
@on_ranks()
def test_a_leading_dot_ignores_a_parameter_of_the_outermost_module(rank, names):
    def result(wrapper):
        torch.manual_seed(rank)
        model = nn.Linear(WIDTH, WIDTH)
        model._ddp_params_and_buffers_to_ignore = names
        net = wrapper(model)
        run_step(plain_step, net, rank, 0)
        return [(parameter, parameter.grad) for parameter in net.parameters()]

    actual, wanted = result(PlannedDataParallel), result(DistributedDataParallel)
    with checking():
        torch.testing.assert_close(actual, wanted)


@on_ranks(device="cpu", environment={"PYTORCH_DDP_USE_SIDE_STREAM": "0"})
def test_it_describes_its_construction_as_ddp_does(rank):
    stock, net = DistributedDataParallel(normalized()), PlannedDataParallel(normalized())
    for wrapper in (stock, net):
        wrapper.register_comm_hook(None, allreduce_hook)
    wanted, actual = stock._get_ddp_logging_data(), net._get_ddp_logging_data()
    assert {"backend_name", "comm_hook", "total_parameter_size_bytes"} < actual.keys()
    assert actual == {name: wanted.get(name, 0) for name in actual}
    assert net.reducer._ddp_graph_static() == actual["can_set_static_graph"]
    assert not net.use_side_stream_for_tensor_copies
