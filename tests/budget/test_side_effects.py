"""A block's Python runs once, and its results stay right whatever changes around it."""

import copy
import gc
import random
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import gradplan
from support.budgets import (
    KEPT,
    KINDS,
    LOOSE,
    TIGHT,
    WIDTH,
    Block,
    Stack,
    assert_same_state,
    checkpoint,
    compare,
    in_use,
    plain_step,
    stack_of,
    tokens,
    two_forwards,
)
from support.configs import FAMILIES
from support.ranks import on_ranks


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x * self.calls**0.1)


class DrawsOnHost(Block):
    def forward(self, x):
        return super().forward(x * (random.random() if x.size(1) > 10 else 1))


class HasOwnGenerators(Block):
    def __init__(self):
        super().__init__()
        self.generators = random.Random(0), np.random.default_rng(0)

    def forward(self, x):
        return super().forward(x * sum(each.random() for each in self.generators))


class ChangesItsInput(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


class HasOwnCheckpoint(Block):
    def forward(self, x):
        return checkpoint(super().forward, x.tanh(), use_reentrant=True)


def longer_each_step(model, index):
    model(tokens(8 + index)).backward()


class HasOwnTorchGenerator(Block):
    def forward(self, x):
        generator = torch.Generator(x.device).manual_seed(random.getrandbits(8))
        return super().forward(x * torch.rand(WIDTH, generator=generator))


class Recurrent(Block):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.2)

    def forward(self, x):
        return super().forward(nn.functional.rrelu(self.lstm(x)[0], training=True))


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1)
def test_blocks_that_could_not_simply_run_again(rank, kind):
    assert compare(stack_of(kind, Counting), two_forwards) == KEPT
    assert compare(stack_of(kind, DrawsOnHost), longer_each_step) == KEPT
    for block in HasOwnGenerators, HasOwnTorchGenerator, ChangesItsInput, HasOwnCheckpoint:
        assert compare(stack_of(kind, block)) == KEPT, block


@pytest.mark.parametrize("kind", KINDS)
def test_recurrent_layers_and_noise_that_is_saved_before_it_is_drawn(kind):
    assert compare(stack_of(kind, Recurrent)) == KEPT


class Adjustable(Block):
    scale = 1

    def __init__(self):
        super().__init__()
        self.context = types.SimpleNamespace(shifts=[0])
        self.register_buffer("bias", torch.zeros(WIDTH))
        self.codes = nn.Parameter(torch.zeros(2**10, WIDTH))
        self.plain, self.array = torch.zeros(2**10, WIDTH), np.zeros(WIDTH, np.float32)

    def forward(self, x):
        x = x + self.codes[0] + self.plain[0] + torch.from_numpy(self.array)
        return super().forward(x * self.scale + self.context.shifts[0] + self.bias)


def on_another_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def test_each_change_between_forward_and_backward_is_hidden_from_the_recompute():
    changes = {
        "attribute": lambda block: setattr(block, "scale", block.scale + 1),
        "object": lambda block: block.context.shifts.insert(0, torch.rand(WIDTH)),
        "buffer": lambda block: block.bias.add_(torch.rand(WIDTH)),
        "data": lambda block: block.codes.data.add_(0.5),
        "new data": lambda block: setattr(block.codes, "data", block.codes.data + 0.5),
        "thread": lambda block: on_another_thread(lambda: block.codes.data.add_(0.5)),
        "address": lambda block: block.plain.numpy().__iadd__(0.5),
        "numpy": lambda block: block.array.__iadd__(0.5),
        "mode": lambda block: block.train(not block.training),
        "freezing": lambda block: block.up.requires_grad_(not block.up.weight.requires_grad),
        "hook": lambda block: block.up.register_forward_hook(lambda _, x, y: y.sin()),
        "layer": lambda block: setattr(block, "drop", nn.Dropout(torch.rand(1).item() / 2)),
    }
    for name, change in changes.items():

        def step(model, index, change=change):
            first = model(tokens())
            for block in model.blocks:
                change(block)
            (first + model(tokens())).backward()

        assert compare(stack_of("added", Adjustable), step) == KEPT, name


def test_the_optimizer_copies_no_weight_for_a_graph_that_is_merely_alive():
    model = Stack("added", [Block(2**12), Block(2**12)])
    gradplan.set_memory_budget(model, LOOSE)
    loss = model(tokens(2))
    loss.backward(retain_graph=True)
    before = in_use()
    torch.optim.SGD(model.parameters()).step()
    assert in_use() - before < model.blocks[0].up.weight.nbytes
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_mode_that_changes_results_is_not_replayed():
    class Rounding(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            return result.round(decimals=1) if operator is torch.ops.aten.addmm.default else result

    def step(model, index):
        with Rounding():
            loss = model(tokens())
        loss.backward()

    compare(lambda: Stack("added"), step)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:.*cannot be met")
def test_a_block_that_stashes_statistics_leaks_nothing(kind):
    class Logging(Block):
        def forward(self, x):
            self.statistics = {"entropy": self.up(x).softmax(-1).square().mean()}
            return super().forward(x)

    model, levels = stack_of(kind, Logging)(), []
    gradplan.set_memory_budget(model, TIGHT)
    for index in range(12):
        plain_step(model, index)
        levels += [in_use()] if index in (2, 11) else []
    assert levels[0] == levels[1]
    weight = weakref.ref(model.blocks[0].up.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:.*cannot be met")
def test_two_threads_train_one_model(kind):
    model = Stack(kind).eval()
    twin, batch = copy.deepcopy(model), tokens()
    gradplan.set_memory_budget(model, in_use() + 2**19)
    with ThreadPoolExecutor(2) as pool:
        for net in model, twin:
            list(pool.map(lambda _, net=net: net(batch).backward(), range(40)))
    assert_same_state(model, twin, rtol=1e-4, atol=1e-4)


@on_ranks()
def test_a_wrappers_sync_of_a_large_buffer_is_no_such_change(rank):
    model = Stack("added")
    model.blocks[0].register_buffer("mask", torch.ones(2**16))
    net = gradplan.PlannedDataParallel(model, memory_budget=LOOSE)
    two_forwards(net, 0)
    assert model.blocks[0].up.weight.grad.abs().sum() > 0


def test_two_adapters_in_one_backward():
    def make():
        base = transformers.AutoModelForCausalLM.from_config(FAMILIES["qwen2"][0]())
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(base, lora, "x")
        model.add_adapter("y", lora)
        return model

    def step(model, index):
        ids, losses = torch.randint(96, (2, 8)), []
        for name in "xy":
            model.set_adapter(name)
            losses.append(model(input_ids=ids, labels=ids).loss)
        sum(losses).backward()

    assert compare(make, step) == KEPT


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_contexts_and_transforms_around_the_forward():
    def make():
        layers = (nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True) for _ in range(2))
        return nn.Sequential(*layers, nn.Linear(8, 1))

    def with_other_weights(model, x):
        weights = {name: 1.5 * weight for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, x)

    def tangent(model, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.sin()))).tangent

    def mapped(model, x):
        return torch.vmap(model)(x[None])

    for forward in with_other_weights, tangent, mapped:

        def step(model, index, forward=forward):
            with sdpa_kernel(SDPBackend.MATH):
                output = forward(model, torch.randn(2, 4, 8))
            output.square().mean().backward()

        if forward is tangent:  # Its softmax changes a saved tensor in place.
            compare(
                lambda: nn.Sequential(
                    *(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
                ),
                step,
            )
        else:
            compare(make, step)


def test_what_blocks_and_hooks_collect_outside_is_collected_once():
    losses, features = [], {}

    class Routed(Block):
        def forward(self, x):
            losses.append(self.up(x).square().mean())
            return super().forward(x)

    def make():
        model = Stack("added", [Routed(), Routed()])
        for block in model.blocks:
            block.down.register_forward_hook(lambda layer, x, y: features.update({layer: y}))
        return model

    def step(model, index):
        loss = model(tokens()) + sum(losses) + sum(y.mean() for y in features.values())
        losses.clear()
        features.clear()
        loss.backward()
        assert not losses and not features

    assert compare(make, step) == KEPT


def test_lazy_layers_and_lists_of_pairs():
    class Pairs(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(200, WIDTH)
            self.layers = nn.ModuleList(
                nn.ModuleList([Block(), nn.Sequential(nn.LazyLinear(WIDTH), nn.Dropout())])
                for _ in range(2)
            )

        def forward(self, ids):
            x = self.table(ids)
            for first, second in self.layers:
                x = second(first(x))
            return x.square().mean()

    assert compare(Pairs) == KEPT


@on_ranks()
def test_a_collective_that_only_a_later_step_has(rank):
    class Late(Block):
        def forward(self, x):
            y = super().forward(x)
            if x.size(1) > 10:
                dist.all_reduce(y.detach().mean())
            return y

    sizes = [(TIGHT, LOOSE)[rank]]
    for kind in KINDS:
        compare(stack_of(kind, Late), longer_each_step, sizes, steps=6)


def test_the_outer_of_two_budgets_governs():
    model = nn.Sequential(Stack("added"))
    outer = gradplan.set_memory_budget(model, LOOSE)
    gradplan.set_memory_budget(model[0], TIGHT)
    for index in range(2):
        plain_step(model, index)
    assert [reason for _, reason in outer.choices()] == ["fits"] * 6
