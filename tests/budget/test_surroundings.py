"""What trainers and libraries do around a block changes nothing under a budget."""

import copy
import pickle

import accelerate
import numpy as np
import pytest
import torch

import gradplan
from support.budgets import KINDS, TIGHT, WIDTH, Block, Stack, compare, peak_of, stack_of, tokens
from support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be met")


class OwnState(Block):
    def __getstate__(self):
        return dict(vars(self))


def assert_runs_alone(twin, model, batch):
    before = twin(batch)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(1)
        assert twin(batch) == before != model(batch)


def test_a_copy_never_runs_the_original():
    blocks = [OwnState(), OwnState()]
    model, batch = Stack("added", blocks).eval(), tokens()
    gradplan.set_memory_budget(model, TIGHT)
    model(batch).backward()
    for copy_of in copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)):
        assert_runs_alone(copy_of(model), model, batch)
    for module in model, blocks[0]:
        replica = module._replicate_for_data_parallel()
        assert replica.forward.__self__ is replica and replica._compiled_call_impl is None


@on_ranks(1, device="cpu")
def test_accelerate_wraps_and_unwraps_the_forward(rank):
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    model, batch = Stack("reentrant").eval(), tokens()
    budget = gradplan.set_memory_budget(model, TIGHT)
    accelerator.prepare_model(model, evaluation_mode=True)(batch).backward()
    assert len(budget.choices()) == 6
    assert_runs_alone(copy.deepcopy(model), model, batch)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)(batch).backward()


class Drawing(Block):
    def forward(self, x):
        return super().forward(x * (torch.rand(x.shape) + torch.arange(WIDTH) / 7).float())


@pytest.mark.parametrize("kind", KINDS)
def test_a_default_type_that_only_the_forward_has(kind):
    def step(model, index):
        torch.set_default_dtype(torch.float64)
        try:
            loss = model(tokens())
        finally:
            torch.set_default_dtype(torch.float32)
        loss.backward()

    compare(stack_of(kind, Drawing), step)


class Binarizing(Block):
    def forward(self, x):
        h = self.up(x).tanh()
        square = h.square()
        h.data = h.data.sign()
        return x + self.down(h + square)


class WritesMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, weight.main_grad + (gradient * x).sum((0, 1))


class Megatron(Block):
    def forward(self, x):
        self.norm.weight.main_grad = torch.ones(WIDTH)
        return WritesMainGrad.apply(super().forward(x), self.norm.weight)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("block", [Binarizing, Megatron])
def test_a_saved_tensor_is_the_one_that_the_block_had(kind, block):
    compare(stack_of(kind, block))


def test_a_weight_is_clamped_after_a_penalty_and_another_models_backward():
    other = stack_of("added", Block)()
    gradplan.set_memory_budget(other, TIGHT)

    def step(model, index):
        loss = model(tokens())
        (slope,) = torch.autograd.grad(loss, model.table.weight, create_graph=True)
        other(tokens()).backward()
        model.blocks[0].up.weight.data.clamp_(-0.1, 0.1)
        (loss + slope.square().sum()).backward()

    compare(stack_of("added", lambda: Block(1024)), step)


def test_batched_gradients_through_dropout():
    def step(model, index):
        weight = model.table.weight
        rows = torch.autograd.grad(model(tokens()), weight, torch.ones(3), is_grads_batched=True)
        weight.grad = rows[0].sum(0)

    compare(stack_of("added", Block), step)


class Masked(Block):
    def forward(self, x):
        return super().forward(x + (self.mask + 1).mean() + self.mask.mean())


@pytest.mark.parametrize("case", ["a mask from numpy", "two forwards under one autocast"])
def test_it_holds_little_more_than_the_scripts_checkpoints(case):
    def run(size):
        model = Stack("non-reentrant", [Masked(2048) for _ in range(8)])
        mask = torch.from_numpy(np.ones(2**16 if "mask" in case else 1, np.float32))
        for block in model.blocks:
            block.mask = mask
        if size:
            gradplan.set_memory_budget(model, size)
        with torch.autocast("cpu", enabled="autocast" in case):
            loss = model(tokens(8)) + model(tokens(8))
        torch.empty(2**23)  # As a large loss would.
        loss.backward()

    assert peak_of(lambda: run(TIGHT)) <= peak_of(lambda: run(None)) + 300_000
