"""What cannot be replayed is kept and named, and the script's own checkpoints still fit."""

import ctypes
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import gradplan
from support.budgets import (
    KEPT,
    KINDS,
    LOOSE,
    TIGHT,
    WIDTH,
    Block,
    Stack,
    compare,
    peak_of,
    stack_of,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be met")


def raw(tensor):
    """Its memory by its address, as a Triton kernel has it."""
    size = tensor.numel() * tensor.element_size()
    memory = (ctypes.c_byte * size).from_address(tensor.data_ptr())
    return np.frombuffer(memory, np.float32)


class FillsEmpty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x := x.contiguous())
        np.sin(raw(x), out=raw(result := torch.empty_like(x)))
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class RewritesInput(torch.autograd.Function):
    """As Liger's rotary embedding does, with no `mark_dirty`."""

    @staticmethod
    def forward(ctx, x):
        raw(x).__imul__(0.5)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5


class Fused(Block):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        h = self.up(self.norm(x))
        earlier = (h + 1).tanh()
        return x + self.down(self.function(h).sigmoid() * earlier)


def outside_any_function(h):
    raw(h).clip(-0.5, 0.5, out=raw(h))
    return h


def through_a_sparse_product(h):
    return torch.sparse.mm(torch.eye(h.size(1)).to_sparse(), h[0]) + h


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "function",
    [FillsEmpty.apply, RewritesInput.apply, outside_any_function, through_a_sparse_product],
)
def test_a_kernel_that_is_no_operator(kind, function):
    make = stack_of(kind, lambda: Fused(function))
    assert compare(make, sizes=[TIGHT]) == {"no-room"}  # A few bytes are worth no rerun.
    reasons = compare(make, lambda model, _: model(tokens(160)).backward(), [TIGHT], steps=2)
    assert reasons == {"no-room" if kind == "added" else "rerun"}
    assert compare(make, sizes=[LOOSE]) == KEPT


def test_a_kernel_that_rewrites_a_blocks_input_during_it_or_afterwards():
    class Shifts(Block):
        def forward(self, x):
            h = self.up(x + 1).tanh()
            raw(x).__iadd__(1)
            return self.down(h * self.up(x + 1))

    class Afterwards(Stack):
        def forward(self, ids):
            x = self.table(ids)
            for block in self.blocks:
                y = block(x)
                raw(x).fill(7)
                x = y
            return x.square().mean()

    compare(lambda: Afterwards(None, [Shifts(), Shifts()]))


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_it_is_named_and_takes_no_more_than_the_scripts_checkpoints(kind):
    def run(size):
        model = Stack(kind, [Fused(FillsEmpty.apply) for _ in range(6)])
        budget = size and gradplan.set_memory_budget(model, size)
        for _ in range(3):
            model(tokens(128)).backward()
        said.append(budget and budget.explain())

    said = []
    as_written = peak_of(lambda: run(None))
    assert peak_of(lambda: run(TIGHT)) <= 1.01 * as_written
    assert "cannot replay FillsEmpty" in said[-1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_region(kind):
    warnings.simplefilter("ignore")
    fused = torch.compile(lambda h: h.sin() * h, backend="aot_eager")
    compare(stack_of(kind, lambda: Fused(fused)))


NOISE = []


@torch.library.custom_op("gradplan_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    """As a sum of atomic additions does, it rounds anew in each run."""
    return x + 1e-6 * torch.from_numpy(NOISE[-1].random(x.shape, np.float32))


@torch.library.custom_op("gradplan_tests::drawn", mutates_args=())
def drawn(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(np.random.default_rng().random(x.shape, np.float32))


def test_an_operator_with_a_generator_of_its_own_is_kept():
    class Noisy(Block):
        def forward(self, x):
            noise = drawn(x.detach())
            sums.append(noise.sum((0, 1)))
            return x + self.norm.bias * (noise + 0)

    model, sums = nn.Sequential(Noisy(), Noisy()), []
    gradplan.set_memory_budget(model, TIGHT)
    model(torch.ones(2, 8, WIDTH)).sum().backward()
    torch.testing.assert_close([block.norm.bias.grad for block in model], sums)


def test_a_routing_that_could_differ_is_kept():
    class Routed(Block):
        def forward(self, x):
            expert = jitter(torch.ones(*x.shape[:2], 2)).argmax(-1, keepdim=True)
            return super().forward(x * (1 + expert))

    def step(model, index):
        NOISE.append(np.random.default_rng(index))
        model(tokens()).backward()

    gradplan.set_memory_budget(first := stack_of("added", Routed)(), TIGHT)
    step(first, 0)  # The operator's first recorded call runs twice.
    compare(stack_of("added", Routed), step)


def test_a_model_under_fsdp_gets_no_budget():
    model = Stack("added")
    model.blocks[0]._is_fsdp_managed_module = True
    budget = gradplan.set_memory_budget(model, TIGHT)
    with pytest.warns(UserWarning, match="FSDP"):
        model(tokens()).backward()
    assert budget.choices() == []
