"""What a step costs on a device: waits of the host, passes over memory, and memory itself."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradplan import PlannedDataParallel
from support.devices import ACCELERATOR, NO_WORKSPACE, fill_memory, forbidding_syncs
from support.models import Chain, cost, data, in_backward, plain_step
from support.ranks import on_ranks
from support.reference import Solo, check_step, check_training, wrap_with_twin

both_ways = pytest.mark.parametrize("as_view", [False, True])
on_cuda = on_ranks(device="cuda", environment=NO_WORKSPACE)
WIDE = 256
WARM_STEPS = 6
"""The traced one, and those whose times the plan takes up."""


def wide_layers(depth=4):
    return nn.Sequential(*(nn.Linear(WIDE, WIDE, bias=False) for _ in range(depth)))


def wide_step(net, rank, index):
    cost(net(torch.randn(2, WIDE))).backward()


@both_ways
@pytest.mark.parametrize("hooked", [False, True])
@on_ranks(device=ACCELERATOR)
def test_a_steady_step_never_waits_for_the_device(rank, hooked, as_view):
    model = Chain(reentrant=True)
    for parameter in model.parameters() if hooked else []:
        parameter.register_post_accumulate_grad_hook(lambda _: None)
    net = check_training(model, plain_step, WARM_STEPS + 1, gradient_as_bucket_view=as_view)
    with forbidding_syncs():
        for index in range(40):  # The weights are compared across ranks in some of these.
            net.zero_grad(set_to_none=index % 2 == 0)
            plain_step(net, rank, index)


@on_ranks(device=ACCELERATOR)
def test_neither_does_a_repair_or_a_second_wrapper(rank):
    first, second = (PlannedDataParallel(Chain(reentrant=True)) for _ in range(2))
    for _ in range(WARM_STEPS + 1):
        cost(second(first(data()), range(5))).backward()
    # Layer 4 is late only if the other rank is in time for its launch. Layer 5 is always unplanned.
    with forbidding_syncs():
        cost(second(first(data()), [4, *range(6)] if rank else range(5))).backward()
    assert second.counts().repairs == 1


@on_ranks(device="emu")
def test_watching_the_weights_of_hooked_parameters_takes_one_wait(rank):
    import emulator

    def waits(hooked):
        net = check_training(Chain(), plain_step, WARM_STEPS)
        for parameter in net.parameters() if hooked else []:
            parameter.register_post_accumulate_grad_hook(lambda _: None)
        emulator.sleep(1)
        emulator.take_syncs()
        plain_step(net, rank, 0)
        return sum(emulator.take_syncs().values())

    assert (waits(hooked=False), waits(hooked=True)) == (0, 1)


class Traffic(TorchDispatchMode):
    """Counts the bytes that kernels write."""

    written = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        name = op.name()
        if op.namespace == "aten" and not op.is_view and "empty" not in name:
            outputs = args[0] if result is None and "_foreach" in name else result
            self.written += sum(t.nbytes for t in tree_leaves(outputs) if torch.is_tensor(t))
        return result


@on_cuda
def test_large_gradients_are_packed_in_one_pass_and_copied_back_in_another(rank):
    def written(net):
        net.zero_grad()
        with Traffic() as traffic:
            wide_step(net, rank, 0)
        return traffic.written

    # Round 8 also takes a checksum of the weights.
    net = check_training(wide_layers(), wide_step, 8, bucket_cap_mb=None)
    gradient_bytes = sum(parameter.nbytes for parameter in net.parameters())
    assert written(net) - written(copy.deepcopy(net.module)) == 2 * gradient_bytes


@both_ways
@pytest.mark.parametrize("set_to_none", [False, True])
@on_cuda
def test_peak_memory_is_within_a_bucket_of_ddps(rank, set_to_none, as_view):
    def peak(wrapper):
        gc.collect()
        net = wrapper(wide_layers(16), bucket_cap_mb=0.5, gradient_as_bucket_view=as_view)
        torch.cuda.reset_peak_memory_stats()
        for index in range(WARM_STEPS + 2):
            wide_step(net, rank, index)
            net.zero_grad(set_to_none)
        return torch.cuda.max_memory_allocated()

    assert peak(PlannedDataParallel) <= peak(DistributedDataParallel) + 2**19


@on_cuda
def test_buckets_take_their_memory_in_forward(rank):
    net, solo = wrap_with_twin(wide_layers(), bucket_cap_mb=None)
    check_step(net, solo, wide_step, 0)
    undo = fill_memory(spare=WIDE * WIDE)
    solo(torch.randn(2, WIDE))
    with pytest.raises(torch.OutOfMemoryError):
        net(torch.randn(2, WIDE))
    undo()
    check_step(net, solo, wide_step, 1)
    assert net.counts().rounds == 2


@both_ways
@pytest.mark.parametrize("at", [0, 3, 5])
@on_cuda
def test_training_goes_on_after_backward_ran_out_of_memory(rank, at, as_view):
    net, solo = wrap_with_twin(Chain(), gradient_as_bucket_view=as_view)
    for index in range(2):
        check_step(net, solo, plain_step, index)
    net.zero_grad()
    undo = []
    fill = in_backward(lambda: undo.append(fill_memory()), at={at})
    with pytest.raises(torch.OutOfMemoryError):
        cost(net(data(), None, fill)).backward()
    undo.pop()()
    for index in range(2, 4):
        check_step(net, solo, plain_step, index)


@on_cuda
def test_a_repair_that_runs_out_of_memory_keeps_the_errors_type(rank):
    def last_of_all():
        undo.append(fill_memory(spare=WIDE * WIDE))

    undo, x = [], torch.randn(2, WIDE, requires_grad=True)
    x.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(last_of_all))
    # Each wrapper goes while the other rank's news of its failure is on the way.
    for _ in range(20):
        net = PlannedDataParallel(wide_layers())
        with pytest.raises(torch.OutOfMemoryError):
            cost(net(x)).backward()
        del net
        undo.pop()()


@both_ways
@on_cuda
def test_lazy_buckets_take_no_memory_between_rounds(rank, as_view):
    def held(**options):
        before = settled_bytes()
        net = PlannedDataParallel(model, gradient_as_bucket_view=as_view, **options)
        for index in range(WARM_STEPS + 2):
            check_step(net, solo, wide_step, index, set_to_none=index % 3 > 0)
        net.zero_grad(), solo.zero_grad()
        net(torch.randn(2, WIDE))
        return settled_bytes() - before

    def settled_bytes():
        gc.collect()
        return torch.cuda.memory_allocated()

    model = PlannedDataParallel(wide_layers()).module
    solo = Solo(copy.deepcopy(model))
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())
    assert held() >= gradient_bytes > 10 * held(lazy_bucket_allocation=True)
