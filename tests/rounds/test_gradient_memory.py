"""`.grad` and its memory belong to the trainer, unless it has asked for views."""

import ctypes
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch import nn

from support.devices import checking
from support.models import Chain, Parts, cost, data, in_backward, plain_step
from support.ranks import on_ranks
from support.reference import check_step, check_training, mean_gradients, run_step, wrap_with_twin


def assert_flat_mean(flat, solo, step, index):
    expected = torch.cat([g.flatten() for g in mean_gradients(solo, step, index)])
    with checking():
        torch.testing.assert_close(flat, expected)


@pytest.mark.parametrize("through_data", [False, True])
@on_ranks()
def test_gradients_stay_in_the_trainers_flat_buffer(rank, through_data):
    net, solo = wrap_with_twin(Chain())
    check_step(net, solo, plain_step, 0)
    check_step(net, solo, plain_step, 1)
    sizes = [parameter.numel() for parameter in net.parameters()]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(net.parameters(), flat.split(sizes), strict=True):
        if through_data:
            parameter.grad.data = part.view_as(parameter)
        else:
            parameter.grad = part.view_as(parameter)
    for index in range(2, 9):
        flat.zero_()
        run_step(plain_step, net, rank, index)
        assert_flat_mean(flat, solo, plain_step, index)


@on_ranks()
def test_aliases_taken_during_backward_see_the_mean(rank):
    def take_aliases():
        gradient = net.module.layers[5].weight.grad
        aliases[:] = [gradient.detach(), gradient.data, gradient.view(-1).view(8, 8)]

    def step(stepped, rank, index):
        note = in_backward(take_aliases, at={0} if stepped is net else ())
        cost(stepped(data(), after_layer=note)).backward()

    aliases = []
    net, solo = wrap_with_twin(Chain())
    for index in range(3):
        check_step(net, solo, step, index)
        assert [torch.equal(a, net.module.layers[5].weight.grad) for a in aliases] == [True] * 3


@on_ranks()
def test_a_held_gradient_is_not_overwritten(rank):
    net, solo = wrap_with_twin(Chain())
    held = []
    for index, hold in enumerate([lambda g: g, lambda g: g, torch.detach, lambda g: g[1:]]):
        check_step(net, solo, plain_step, index)
        gradient = hold(net.module.layers[2].weight.grad)
        held.append((gradient, gradient.clone()))
    check_step(net, solo, plain_step, 9)
    assert all(torch.equal(gradient, snapshot) for gradient, snapshot in held)


@on_ranks()
def test_each_gradient_has_a_storage_of_its_own(rank):
    net, solo = wrap_with_twin(Chain(), bucket_cap_mb=None)

    def step(net, rank, index):
        cost(net(data(), range(6 - rank))).backward()

    for index in range(3):
        check_step(net, solo, step, index)
        assert all(p.grad.untyped_storage().nbytes() == p.nbytes for p in net.parameters())


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(device="cpu")
def test_a_gradients_storage_can_be_freed(rank, as_view):
    net, solo = wrap_with_twin(Chain(), gradient_as_bucket_view=as_view)
    for index in range(4):
        check_step(net, solo, plain_step, index)
        for parameter in net.parameters():
            parameter.grad.untyped_storage().resize_(0)


@on_ranks()
def test_views_of_odd_sizes_are_aligned(rank):
    weights = nn.ParameterList(torch.randn(size).bfloat16() for size in [1, 3, 7, 129, 5])
    model = Parts(lambda m: sum((w * torch.randn(w.shape)).sum() for w in m.all), all=weights)
    net, solo = wrap_with_twin(model, gradient_as_bucket_view=True, bucket_cap_mb=None)
    for index in range(3):
        check_step(net, solo, lambda net, *_: net().backward(), index, rtol=2e-2, atol=2e-2)
    assert any(w.grad.storage_offset() > 0 for w in weights)
    assert [w.grad.data_ptr() % 16 for w in weights] == [0] * 5


@on_ranks()
def test_views_of_one_flat_buffer_need_no_repair_unless_a_hook_edits_another(rank):
    def step(net, rank, index):
        def edit(_):
            net.module.layers[5].bias.grad.mul_(2 + rank)

        sizes = [parameter.numel() for parameter in net.parameters()]
        parts = torch.zeros(sum(sizes)).split(sizes)
        for parameter, part in zip(net.parameters(), parts, strict=True):
            parameter.grad = part.view_as(parameter)
        with net.module.layers[0].bias.register_post_accumulate_grad_hook(edit) as handle:
            if index < 4:
                handle.remove()
            plain_step(net, rank, index)

    net, solo = wrap_with_twin(Chain())
    for index in range(5):
        assert net.counts().repairs == 0
        check_step(net, solo, step, index)
    assert net.counts().repairs == 1


class AddsIntoGrad(torch.autograd.Function):
    """As a fused kernel does, with or without the weight as an input of the graph."""

    @staticmethod
    def forward(ctx, x, holder, weight):
        ctx.x, ctx.weight = x, holder.weight
        return x @ holder.weight.T

    @staticmethod
    def backward(ctx, gradient):
        ctx.weight.grad.data.addmm_(gradient.T, ctx.x)
        return gradient @ ctx.weight, None, None


@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize("is_input", [False, True])
@on_ranks(3)
def test_a_kernel_adds_into_the_gradient(rank, is_input, as_view):
    def forward(m, x):
        return AddsIntoGrad.apply(m.chain(x), m.last, m.last.weight if is_input else None)

    def step(net, rank, index):
        net.module.last.weight.grad = torch.zeros(8, 8)
        for _ in range(3):
            plain_step(net, rank, index)

    model = Parts(forward, chain=Chain(3), last=nn.Linear(8, 8, bias=False))
    check_training(model, step, 6, gradient_as_bucket_view=as_view)


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks()
def test_a_write_through_data_between_rounds_is_averaged(rank, as_view):
    def step(net, rank, index):
        plain_step(net, rank, index)
        net.module.layers[5].weight.grad.data[rank] += 1
        cost(net(data(), range(5))).backward()

    check_training(Chain(), step, gradient_as_bucket_view=as_view)


def flatten_gradients(net):
    sizes = [parameter.numel() for parameter in net.parameters()]
    for parameter, part in zip(net.parameters(), torch.zeros(sum(sizes)).split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)


@pytest.mark.parametrize("is_flat", [False, True])
@on_ranks(3)
def test_a_write_through_data_after_the_bucket_has_gone_is_repaired(rank, is_flat):
    def assign(parameter):
        parameter.grad.data = parameter.grad * 2

    def step(write, net, rank, index):
        if is_flat:
            flatten_gradients(net)
        last = net.module.layers[5].weight
        is_due = index in (4, 5) and rank == index % 2  # Long after the trace, and on one rank.
        late = in_backward(lambda: write(last), at=[0] if is_due else [])
        cost(net(data(), after_layer=late)).backward()

    for write in (lambda p: p.grad.data.add_(1), lambda p: p.grad.data[2, 3].zero_(), assign):
        counts = check_training(Chain(), partial(step, write), 7, strict=True).counts()
        assert counts.repairs == 2 and counts.buckets_overlapped > 0


@on_ranks()
def test_a_hook_may_write_through_data_to_another_view_of_one_flat_buffer(rank):
    def step(net, rank, index):
        def edit(_):
            net.module.layers[5].bias.grad.data.mul_(2 + rank)

        flatten_gradients(net)
        with net.module.layers[0].bias.register_post_accumulate_grad_hook(edit):
            plain_step(net, rank, index)

    assert check_training(Chain(), step, 3).counts().repairs == 2


@on_ranks(device="cpu")
def test_a_write_through_a_numpy_array_from_before_backward_is_repaired(rank):
    def step(net, rank, index):
        last = net.module.layers[5].weight
        last.grad = torch.zeros_like(last)
        array = last.grad.numpy()
        late = in_backward(lambda: array.fill(rank), at=[0] if index == 2 else [])
        cost(net(data(), after_layer=late)).backward()

    assert check_training(Chain(), step).counts().repairs == 1


@pytest.mark.parametrize("kept", ["flat", "between_steps", "by_a_hook"])
@on_ranks(device="cpu")
def test_a_job_that_writes_through_old_addresses_is_repaired(rank, kept):
    def step(net, rank, index):
        def note(parameter):
            addresses[:] = [parameter.grad.data_ptr()]

        def write():
            if addresses and rank == 1:
                ctypes.c_float.from_address(addresses[0]).value += 1

        addresses, last = [], net.module.layers[5].bias
        if kept == "flat":
            flatten_gradients(net)
        if kept == "between_steps" and index > 0 and net is solo:
            last.grad = torch.zeros_like(last)
        if kept != "by_a_hook" and last.grad is not None:
            note(last)
        with last.register_post_accumulate_grad_hook(note) if kept == "by_a_hook" else ExitStack():
            cost(net(data(), after_layer=in_backward(write, at=[0]))).backward()

    net, solo = wrap_with_twin(Chain())
    for index in range(8):
        check_step(net, solo, step, index, set_to_none=kept != "between_steps")
    assert net.counts().repairs == 7


@on_ranks()
def test_a_write_through_data_that_keeps_the_checksum_is_repaired(rank):
    def forward(model, x, after_layer):
        return after_layer(0, model.first(x)).sum() + model.last.bias @ x.new_tensor([1, 2, -3])

    def step(net, rank, index):
        last = net.module.last.bias
        last.grad = torch.zeros_like(last)
        net(data(), in_backward(lambda: last.grad.data.neg_(), at=[0])).backward()

    model = Parts(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 3))
    model.last.weight.requires_grad_(False)
    assert check_training(model, step, bucket_cap_mb=12 / 2**20).counts().repairs == 3


@on_ranks()
def test_reading_a_gradient_after_its_bucket_has_gone_costs_no_repair(rank):
    def step(net, rank, index):
        read = in_backward(lambda: net.module.layers[5].weight.grad.data.norm(), at=[0])
        cost(net(data(), after_layer=read)).backward()

    assert check_training(Chain(), step).counts().repairs == 0
