"""Gradients, random numbers and buffers are those of the model with no checkpoints."""

import functools
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from support.budgets import (
    KEPT,
    KINDS,
    LOOSE,
    TIGHT,
    WIDTH,
    Block,
    Stack,
    checkpoint,
    compare,
    in_use,
    plain_step,
    recomputed,
    stack_of,
    tokens,
    two_forwards,
)
from support.ranks import on_ranks
from support.reference import check_step, wrap_with_twin


def backward_twice(model, index):
    loss = model(tokens())
    loss.backward(retain_graph=True)
    loss.backward()


def backward_in_turn(model, index):
    first, second = model(tokens(10)), model(tokens(20))
    first.backward()
    model(tokens(5))
    second.backward()


def under_autocast(model, index):
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        loss = model(tokens()) + model(tokens())
    loss.backward()


def after_an_error(model, index):
    def fail(*_):
        raise KeyError

    with model.blocks[2].up.register_forward_hook(fail), pytest.raises(KeyError):
        model(tokens())
    plain_step(model, index)


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1)
def test_under_each_training_loop(rank, kind):
    for step in plain_step, two_forwards, backward_twice, backward_in_turn, after_an_error:
        assert compare(lambda: Stack(kind), step) == KEPT, step
    assert compare(lambda: Stack(kind), under_autocast) == KEPT


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1)
def test_a_gradient_penalty(rank, kind):
    def step(model, index):
        loss = model(tokens())
        (gradient,) = torch.autograd.grad(loss, model.table.weight, create_graph=True)
        (loss + gradient.square().sum()).backward()

    assert compare(lambda: Stack(kind), step) == KEPT


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.batch = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return super().forward(self.batch(x.mT).mT)


class NormedByHand(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("statistics", torch.ones(2, WIDTH))

    def forward(self, x):
        flat = nn.functional.batch_norm(x.flatten(0, 1), *self.statistics, training=True)
        return super().forward(flat.view_as(x))


class Averaging(Block):
    """It assigns a new buffer, and its result depends on that."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.detach().mean((0, 1))
        return super().forward(x - self.mean)


class Spectral(Block):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.up)


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1)
def test_buffers_change_once_in_each_forward(rank, kind):
    for block in Normed, NormedByHand, Averaging, Spectral:
        assert compare(stack_of(kind, block), two_forwards) == KEPT, block


class CountsLate(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        if x.size(1) > 10:
            self.count += 1
        return super().forward(x)


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1)
def test_a_buffer_that_only_a_later_step_changes(rank, kind):
    compare(stack_of(kind, CountsLate), lambda m, index: m(tokens(8 + index)).backward())


class Stashing(Block):
    def forward(self, x):
        self.penalty = self.up(x).square().mean()
        return super().forward(x)


@on_ranks(1)
def test_a_penalty_that_a_reentrant_segment_leaves_behind_has_its_gradient(rank):
    def step(model, index):
        (model(tokens()) + sum(block.penalty for block in model.blocks)).backward()

    for kind in KINDS:
        assert compare(stack_of(kind, Stashing), step) == KEPT


class Shaped(nn.Module):
    """Its one segment is `function`."""

    def __init__(self, function, reentrant, after=lambda m, out: out[0], **options):
        super().__init__()
        self.function, self.after = function, after
        self.options = {"use_reentrant": reentrant, **options}
        self.table, self.block = nn.Embedding(200, WIDTH), Block()

    def forward(self, ids):
        x = self.table(ids)
        output = checkpoint(functools.partial(self.function, self), x, 2, x, **self.options)
        return self.after(self, output).sin().sum()


@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(1)
def test_unusual_inputs_and_outputs(rank, reentrant):
    def several(m, x, power, same):
        y = m.block(x) + same**power
        return y.transpose(0, 1), "text", x, y.argmax(), y.tanh(), None

    def use_all(m, out):
        return out[0].transpose(0, 1) * out[2] + out[4]

    def records(m, x, *_):
        m.seen = x, m.block(x)
        return m.seen[1:]

    def nests(m, x, *_):
        return (checkpoint(m.block, m.block(x), use_reentrant=reentrant),)

    def differentiates(m, x, *_):
        (y,) = nests(m, x)
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)

    assert compare(lambda: Shaped(differentiates, reentrant)) == KEPT
    assert compare(lambda: Shaped(several, reentrant, use_all)) == KEPT
    assert compare(lambda: Shaped(several, reentrant)) == KEPT
    assert compare(lambda: Shaped(records, reentrant, lambda m, _: m.seen[0] * m.seen[1])) == KEPT
    assert compare(lambda: Shaped(nests, reentrant)) == KEPT


@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(1)
def test_a_saved_tensor_that_is_changed_in_place(rank, reentrant):
    def saves_its_output(m, x, *_):
        return (m.block(x).tanh(),)

    def clamps_unseen(m, out):
        out[0].data.clamp_(-0.5, 0.5)
        return out[0] * 2

    def raises(model, index):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            plain_step(model, index)

    compare(lambda: Shaped(saves_its_output, reentrant, clamps_unseen))
    compare(lambda: Shaped(saves_its_output, reentrant, lambda m, out: out[0].mul_(2)), raises)


class Rematerialize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(gradient)
        return None, ctx.x.grad


@on_ranks(1)
def test_what_it_leaves_alone_is_named(rank):
    def frozen_table():
        model = Stack("reentrant")
        model.table.requires_grad_(False)
        return model

    def offloading(model, index):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
            plain_step(model, index)

    class Foreign(Stack):
        def forward(self, ids):
            x = self.table(ids)
            for block in self.blocks.eval():
                x = Rematerialize.apply(block, x)
            return x.sin().sum()

    selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    assert compare(frozen_table, as_written=True) == {"detached"}
    assert compare(lambda: Stack("reentrant"), offloading) == {"custom"}
    own = compare(lambda: Shaped(lambda m, x, *_: (m.block(x),), False, context_fn=selective))
    assert own == {"custom"}
    assert compare(lambda: Foreign(None)) == {"foreign"}


class Communicates(Block):
    def __init__(self, elements):
        super().__init__()
        self.elements = elements

    def forward(self, x):
        total = x.detach().mean().repeat(self.elements)
        dist.all_reduce(total)
        return super().forward(x + total[0] + dist.get_rank())


@pytest.mark.parametrize("kind", KINDS)
@on_ranks()
def test_ranks_with_different_budgets_issue_the_same_collectives(rank, kind):
    sizes, expected = [(TIGHT, LOOSE)[rank]], {("no-room", "fits")[rank]}
    assert compare(stack_of(kind, lambda: Communicates(1)), sizes=sizes) == expected
    large = compare(stack_of(kind, lambda: Communicates(2**15)), sizes=sizes)
    assert large == (expected if kind == "added" else {"collectives"})


@pytest.mark.parametrize("kind", KINDS)
@on_ranks()
def test_changing_choices_need_no_repair(rank, kind):
    def step(net, rank, index):
        length = random.Random(10 * index + rank).choice([8, 128])
        (net(tokens(length)) + net(tokens(16))).backward()

    warnings.filterwarnings("ignore", ".*cannot be met")
    torch.nn.Linear(2, 2)(torch.ones(2, 2)).sum().backward()  # cuBLAS takes its workspaces.
    size = in_use() + 5 * 2**20
    net, solo = wrap_with_twin(Stack(kind), memory_budget=size, bucket_cap_mb=0.02)
    counts = set()
    for index in range(12):
        check_step(net, solo, step, index, rtol=1e-4, atol=1e-5)
        counts.add(recomputed(net))
    assert len(counts) > 1
    assert (net.counts().repairs, net.counts().plans) == (0, 1)
    assert "A memory budget of" in net.explain()
