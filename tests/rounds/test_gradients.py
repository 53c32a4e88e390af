"""What `.grad` holds after a round, whatever the step did."""

import copy
import random

import pytest
import torch
from torch import nn

from gradplan import PlannedDataParallel
from support.models import WIDTH, Chain, Parts, cost, data, in_backward, plain_step
from support.ranks import assert_same_on_all_ranks, on_ranks
from support.reference import (
    assert_gradients,
    check_step,
    check_training,
    mean_gradients,
    run_step,
    wrap_with_twin,
)


@pytest.mark.parametrize("reentrant", [None, True, False])
@on_ranks(3)
def test_any_route_on_any_rank(rank, reentrant):
    def step(net, rank, index):
        choose = random.Random(100 * index + rank)

        def loss():
            return cost(net(data(), choose.choices(range(6), k=choose.randrange(8))))

        for _ in range(choose.randrange(3)):
            with net.no_sync():
                loss().backward()
        sum(loss() for _ in range(choose.randint(1, 3))).backward()

    net = check_training(Chain(reentrant=reentrant), step, steps=25)
    assert net.counts().rounds == 25


@on_ranks()
def test_more_contributions_than_planned_are_repaired(rank):
    def step(net, rank, index):
        extra = [5] if (index, rank) == (2, 1) else []
        cost(net(data(), [*extra, *range(6)])).backward()

    assert check_training(Chain(reentrant=True), step).counts().repairs == 1


@on_ranks(3)
def test_a_gradient_that_no_rank_added_to_is_not_rewritten(rank):
    net, _ = wrap_with_twin(Chain())
    run_step(plain_step, net, rank, 0)
    idle = net.module.layers[5].weight.grad
    value, version = idle.clone(), idle._version
    for _ in range(2):
        cost(net(data(), range(5))).backward()
    assert net.module.layers[5].weight.grad is idle
    assert torch.equal(idle, value) and idle._version == version


@on_ranks()
def test_rounds_accumulate_without_zero_grad(rank):
    def step(net, rank, index):
        for _ in range(3):
            plain_step(net, rank, index)

    check_training(Chain(reentrant=True), step)


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks()
def test_gradients_zeroed_in_place_keep_their_identity(rank, as_view):
    net, solo = wrap_with_twin(Chain(reentrant=True), gradient_as_bucket_view=as_view)
    check_step(net, solo, plain_step, 0)
    gradients = [parameter.grad for parameter in net.parameters()]

    def deeper(net, rank, index):
        cost(net(data(), [*[5] * (index + rank), *range(6)])).backward()

    for index in range(1, 4):
        check_step(net, solo, deeper, index, set_to_none=False)
        assert all(p.grad is g for p, g in zip(net.parameters(), gradients, strict=True))


@on_ranks()
def test_a_gradient_that_the_trainer_wrote_is_averaged(rank):
    def step(net, rank, index):
        if index >= 2:
            net.module.layers[5].bias.grad = torch.full((WIDTH,), float(rank + index))
        cost(net(data(), range(5))).backward()

    check_training(Chain(), step)


@on_ranks()
def test_hooks_see_the_local_gradient_even_when_late(rank):
    def step(net, rank, index):
        seen.append([])
        weight = net.module.layers[5].weight
        hook = weight.register_post_accumulate_grad_hook(lambda p: seen[-1].append(p.grad.clone()))
        cost(net(data(), [*[5] * index, *range(6)])).backward()
        hook.remove()

    seen = []
    net, solo = wrap_with_twin(Chain(reentrant=True))
    for index in range(3):
        check_step(net, solo, step, index)
        alone, wrapped = seen[-3 + rank], seen[-1]
        torch.testing.assert_close(wrapped, alone, rtol=0, atol=0)
    assert net.counts().repairs > 0


@on_ranks()
def test_a_gradient_edited_after_its_bucket_left_is_repaired(rank):
    def step(net, rank, index):
        def clip():
            net.module.layers[5].weight.grad.clamp_(-0.1, 0.1)

        cost(net(data(), after_layer=in_backward(clip, at={0}))).backward()

    assert check_training(Chain(), step).counts().repairs == 3


@on_ranks(3)
def test_types_and_layouts(rank):
    weights = {
        "half": torch.randn(4, 3).half(),
        "brain": torch.randn(4, 3).bfloat16(),
        "double": torch.randn(4, 3).double(),
        "complex": torch.randn(4, 3, dtype=torch.complex64),
        "transposed": torch.randn(3, 4).t(),
        "channels_last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "one_row": torch.randn(4, 1).t(),
        "scalar": torch.randn(()),
        "empty": torch.randn(0, 3),
        "larger_than_the_cap": torch.randn(31, 17),
    }
    held = nn.ParameterDict({f"{k}_weight": nn.Parameter(w) for k, w in weights.items()})

    def forward(m):
        return sum((w * torch.randn(w.shape)).abs().sum() for w in m.held.values())

    def step(net, rank, index):
        net().backward()

    net, solo = wrap_with_twin(Parts(forward, held=held))
    for index in range(4):
        check_step(net, solo, step, index, set_to_none=index < 3, rtol=2e-2, atol=2e-2)
        assert [w.grad.stride() for w in held.values()] == [w.stride() for w in held.values()]


@on_ranks()
def test_half_precision_does_not_overflow_in_the_sum(rank):
    weight = nn.Parameter(torch.ones(3, dtype=torch.half))
    net = PlannedDataParallel(Parts(lambda m: (m.weight * 60000).float().sum(), weight=weight))
    for _ in range(2):
        net.zero_grad()
        net().backward()
        assert weight.grad.tolist() == [60000] * 3


def lookup(m, ids, dense=False):
    rows = m.table(ids) if ids is not None else data()
    return m.head(rows).sum() + (m.table.weight.square().sum() if dense else 0)


@on_ranks(3)
def test_sparse_gradients_stay_sparse_unless_a_rank_has_a_dense_one(rank):
    def step(net, rank, index):
        ids = None if (index, rank) == (1, 0) or index == 4 else torch.randint(20, (2 + 3 * rank,))
        net(ids, dense=(index, rank) == (3, 2)).backward()

    model = Parts(lookup, table=nn.Embedding(20, WIDTH, sparse=True), head=nn.Linear(WIDTH, 1))
    net, solo = wrap_with_twin(model)
    layouts = []
    for index in range(6):
        check_step(net, solo, step, index)
        layouts.append(getattr(model.table.weight.grad, "layout", None))
    sparse = torch.sparse_coo
    assert layouts == [sparse, sparse, sparse, torch.strided, None, sparse]


@on_ranks()
def test_a_gradient_planned_as_dense_can_turn_sparse(rank):
    def step(net, rank, index):
        net(torch.randint(20, (4,)), dense=index == 0 or (index, rank) == (2, 0)).backward()

    model = Parts(lookup, table=nn.Embedding(20, WIDTH, sparse=True), head=nn.Linear(WIDTH, 1))
    check_training(model, step)
    assert model.table.weight.grad.is_sparse


@on_ranks()
def test_freezing_and_unfreezing(rank):
    def step(net, rank, index):
        net.module.layers[0].requires_grad_(index >= 2)
        net.module.layers[3].requires_grad_(index % 2 == rank)
        plain_step(net, rank, index)

    model = Chain(reentrant=True)
    model.layers[0].requires_grad_(False)
    check_training(model, step, steps=6)


@on_ranks()
def test_a_cast_after_wrapping_leads_to_a_new_plan(rank, tmp_path):
    net, solo = wrap_with_twin(Chain())
    check_step(net, solo, plain_step, 0)
    net.double()
    solo.double()
    for index in range(1, 5):
        check_step(net, solo, lambda net, *_: cost(net(data().double())).backward(), index)
    assert net.counts().repairs == 1
    net.save_plan(tmp_path / "plan")
    assert "f64[8,8]" in (tmp_path / "plan").read_text()


@on_ranks()
def test_construction_copies_rank_zero(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2))
    model[1].running_mean.fill_(rank + 5)
    original = copy.deepcopy(model.state_dict())
    PlannedDataParallel(model)
    assert_same_on_all_ranks(model.state_dict().values())
    if rank == 0:
        torch.testing.assert_close(model.state_dict(), original, rtol=0, atol=0)


@on_ranks(1)
def test_one_rank_keeps_its_gradients(rank):
    net, solo = wrap_with_twin(Chain(reentrant=True))
    for index in range(2):
        net.zero_grad()
        run_step(plain_step, net, rank, index)
        assert_gradients(net, mean_gradients(solo, plain_step, index), rtol=0, atol=0)


@on_ranks()
def test_two_gradients_that_autograd_gave_one_buffer(rank):
    def forward(m, x, both):
        return x + m.a.unsqueeze(0) + (m.b.unsqueeze(0) if both else 0)

    def step(net, rank, index):
        cost(net(data(1), both=rank == 0)).backward()

    a, b = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
    check_training(Parts(forward, a=a, b=b), step)


@on_ranks()
def test_what_a_final_callback_adds_is_averaged(rank):
    def step(net, rank, index):
        def add():
            net.module.layers[0].bias.grad += rank + 1

        queue = torch.autograd.Variable._execution_engine.queue_callback
        cost(net(data(), after_layer=in_backward(lambda: queue(add), at={3}))).backward()

    check_training(Chain(), step)


@on_ranks()
def test_sparse_gradients_with_different_sparse_dimensions(rank):
    def forward(m, by_element):
        ids = torch.randint(20, (3, WIDTH))
        return m.table.weight.gather(0, ids, sparse_grad=True) if by_element else m.table(ids)

    model = Parts(forward, table=nn.Embedding(20, WIDTH, sparse=True))
    check_training(model, lambda net, rank, _: cost(net(rank == 1)).backward())
    assert model.table.weight.grad.is_sparse
