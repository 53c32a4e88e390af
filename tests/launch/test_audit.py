"""`--check` passes sound rounds of every kind, and fails on wrong means and on drift."""

import contextlib
import ctypes
import gc

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from gradplan import PlannedDataParallel
from gradplan._cli.launch import CheckError, require_passed_check
from support.launches import act_as_if_launched_with
from support.models import WIDTH, Chain, Parts, cost, data, in_backward, plain_step
from support.ranks import on_ranks
from support.reference import TINY_MB, check_step, check_training, run_step
from support.tables import wrap_split


def verdict(net):
    return net._runtime.native.audit().words


def uneven_step(net, rank, index):
    """Later steps leave the plan, each rank in its own way, and the last layer is often unused."""
    with net.no_sync():
        cost(net(data(), range(3))).backward()
    route = [*range(5), *range(rank + index)]
    cost(net(data(), route) * net(data(), route[:2])).backward()


@pytest.mark.parametrize("views", [False, True])
@on_ranks(3)
def test_rounds_that_leave_the_plan_pass(rank, tmp_path, views):
    act_as_if_launched_with(tmp_path, check=4)
    model = Chain(7, reentrant=True)
    net = check_training(model, uneven_step, steps=5, gradient_as_bucket_view=views)
    assert net.counts().repairs > 0
    assert verdict(net).startswith("gradplan: checked 4 rounds. Each gradient equals")


@on_ranks()
def test_a_split_table_passes(rank, tmp_path):
    act_as_if_launched_with(tmp_path, check=3)
    net, solo = wrap_split(tmp_path, tied=True)
    for index in range(3):
        check_step(
            net, solo, lambda n, *_: cost(n(torch.randint(99, (4,)), True)).backward(), index
        )
    assert "checked 3 rounds" in verdict(net)


@on_ranks(3, device="cpu")
def test_rounding_and_overflow_are_no_failures(rank, tmp_path):
    act_as_if_launched_with(tmp_path, check=5)

    def forward(m, scale):
        terms = [(p * torch.randn_like(p)).abs().sum() for p in m.weights]
        return scale * sum(term.double() for term in terms) + m.bag(torch.tensor([rank])).sum()

    kinds = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64
    for hook in None, default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook:
        weights = nn.ParameterList(torch.randn(999, dtype=kind) for kind in kinds)
        net = PlannedDataParallel(
            Parts(forward, weights=weights, bag=nn.Embedding(5, 2, sparse=True))
        )
        if hook:
            net.register_comm_hook(None, hook)
        for index, scale in enumerate([1, 1e-6, 3e4, 1e6, float("nan")]):
            net.zero_grad()
            run_step(lambda n, *_, s=scale: n(s * (rank - 0.9)).backward(), net, rank, index)
        assert "checked 5 rounds. Each gradient" in verdict(net)


@on_ranks()
def test_a_hook_of_the_trainers_own_leaves_only_the_weights_to_check(rank, tmp_path):
    act_as_if_launched_with(tmp_path, check=2)
    net = PlannedDataParallel(Chain())
    net.register_comm_hook(
        None, lambda _, b: default_hooks.allreduce_hook(None, b).then(lambda f: f.value() * 2)
    )
    for index in range(2):
        run_step(plain_step, net, rank, index)
    assert "gradients were not checked" in verdict(net)


@on_ranks()
def test_rounds_in_which_a_rank_is_out_of_inputs_do_not_count(rank, tmp_path):
    act_as_if_launched_with(tmp_path, check=9)
    net = PlannedDataParallel(Chain())
    with net.join():
        for index in range(2 + 2 * rank):
            run_step(plain_step, net, rank, index)
    assert "checked 2 rounds" in verdict(net)


@on_ranks(device="cpu")
def test_a_wrong_mean_fails_on_all_ranks(rank, tmp_path):
    """A late write to an address that was taken before the bucket went is lost, as under DDP, in
    a round whose values are not sampled."""
    act_as_if_launched_with(tmp_path, check=9)
    net = PlannedDataParallel(Chain(), bucket_cap_mb=TINY_MB)

    def plant():
        ctypes.c_float.from_address(address).value += 1e-3 * rank

    for index in range(3):
        run_step(plain_step, net, rank, index)
    address = net.module.layers[5].bias.grad.data_ptr()
    with pytest.raises(
        RuntimeError, match=r"round 4 at 'layers\.5\.bias'.* by up to [45]\.\d+e-0?4"
    ):
        cost(net(data(), after_layer=in_backward(plant, at=[0]))).backward()


@on_ranks()
def test_one_bit_of_drift_fails_in_the_next_round(rank, tmp_path):
    launch = act_as_if_launched_with(tmp_path, check=9)
    net = PlannedDataParallel(Chain())
    for index in range(5):
        run_step(plain_step, net, rank, index)
    net.module.layers[2].weight.data.view(torch.int32)[1, WIDTH - 1] += rank
    with pytest.raises(RuntimeError, match=r"round 6 at 'layers\.2\.weight': .*different values"):
        run_step(plain_step, net, rank, 5)
    net(data())
    with pytest.raises(CheckError, match="failed"):
        require_passed_check(launch)


@pytest.mark.parametrize(("rounds", "complaint"), [(0, "checked nothing"), (1, None)])
@on_ranks(1, device="cpu")
def test_the_launcher_needs_a_verdict_on_some_round(rank, tmp_path, rounds, complaint):
    launch = act_as_if_launched_with(tmp_path, check=2)
    net = PlannedDataParallel(Chain())
    for index in range(rounds):
        plain_step(net, rank, index)
    with pytest.raises(CheckError, match="ended abruptly"):  # As if by `os._exit`.
        require_passed_check(launch)
    del net
    gc.collect()
    with pytest.raises(CheckError, match=complaint) if complaint else contextlib.nullcontext():
        require_passed_check(launch)
