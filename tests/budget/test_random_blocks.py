"""Random blocks under random budgets, against the same model with no checkpoints."""

import os
import random

import torch
from torch import nn
from torch.nn import functional

from support.budgets import KINDS, LOOSE, TIGHT, checkpoint, compare, in_use
from support.ranks import on_ranks

SIZE = 16
SEEDS = int(os.environ.get("SEEDS", 60))


def written(change):
    """On a tensor that nothing has saved yet."""

    def operation(block, x, y):
        change(block, fresh := x + 1, y)
        return fresh

    return operation


def under_autocast(block, x, y):
    with torch.autocast(x.device.type, torch.bfloat16):
        return (block.linear(x) @ y).float() / SIZE


def averages(block, x, y):
    shifted = x + block.mean
    block.mean.data.lerp_(y.detach().tanh(), 0.5)
    return shifted


def counts(block, x, y):
    block.calls += 1
    return x * (1 + block.calls % 3) + random.random()


def leaves_a_loss(block, x, y):
    block.losses.append(x.square().mean())
    return y


def without_gradients(block, x, y):
    with torch.no_grad():
        scale = y.exp().mean()
    return x / scale


def routes(block, x, y):
    rows = (y.detach().sum(1) > 0).nonzero()[:, 0]
    return torch.zeros_like(x).index_add_(0, rows, block.linear(x[rows])) + x


def into_out(block, x, y):
    return x * torch.mul(y.detach(), 2, out=x.new_empty(0)).cos()


OPERATIONS = [
    lambda block, x, y: x * y,
    lambda block, x, y: x @ y / SIZE,
    lambda block, x, y: block.linear(x),
    lambda block, x, y: block.norm(x),
    lambda block, x, y: x.t(),
    lambda block, x, y: x[:1].expand(SIZE, SIZE),
    lambda block, x, y: torch.cat([x.chunk(2)[1], y.t()[::2]]),
    lambda block, x, y: x.t().reshape(4, -1).softmax(0).view(SIZE, SIZE),
    lambda block, x, y: x.sort(1).values + y.max(0).values,
    lambda block, x, y: functional.dropout(x, 0.3),
    lambda block, x, y: x * torch.randn_like(y) + torch.rand(SIZE),
    lambda block, x, y: x[torch.randperm(SIZE)].tanh(),
    lambda block, x, y: x * torch.tensor([0.5] * SIZE) + torch.arange(SIZE).sin(),
    lambda block, x, y: checkpoint(lambda a: block.linear(a).tanh() * y, x, use_reentrant=False),
    written(lambda block, x, y: x.relu_()),
    written(lambda block, x, y: x.mul_(y)),
    written(lambda block, x, y: x[2:5].add_(y[:3])),
    written(lambda block, x, y: x.t()[1].zero_()),
    written(lambda block, x, y: x.t_().masked_fill_(y > 0, 0.5)),
    written(lambda block, x, y: x.data.uniform_()),
    under_autocast,
    averages,
    counts,
    leaves_a_loss,
    without_gradients,
    routes,
    into_out,
]


class RandomBlock(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed, self.calls, self.losses = seed, 0, []
        self.linear, self.norm = nn.Linear(SIZE, SIZE), nn.BatchNorm1d(SIZE)
        self.register_buffer("mean", torch.zeros(SIZE, SIZE))

    def forward(self, x):
        draw, values = random.Random(self.seed + self.calls // 3), [x]
        for operation in draw.choices(OPERATIONS, k=draw.randint(1, 12)):
            values.append(operation(self, draw.choice(values[-2:]), draw.choice(values)))
        return x + values[-1].tanh()


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.kind, self.stem = KINDS[seed % 3], nn.Linear(SIZE, SIZE)
        self.blocks = nn.ModuleList(RandomBlock(100 * seed + 10 * index) for index in range(4))

    def forward(self):
        x, reentrant = self.stem(torch.randn(SIZE, SIZE)), self.kind == "reentrant"
        for block in self.blocks:
            x = block(x) if self.kind == "added" else checkpoint(block, x, use_reentrant=reentrant)
        losses = [block.losses.pop() for block in self.blocks for _ in list(block.losses)]
        return x.square().mean() + sum(losses)


def step(model, index):
    loss = sum(model() for _ in range(1 + index % 2))
    if index == 2:
        loss.backward(retain_graph=True)
    loss.backward()


@on_ranks(1, device="cpu")
def test_random_blocks(rank):
    reasons, base = set(), in_use()
    for seed in range(SEEDS):
        print("seed", seed)
        for size in TIGHT, base + random.Random(seed).randrange(60_000, 160_000), LOOSE:
            reasons |= compare(lambda seed=seed: RandomModel(seed), step, [size], rtol=0, atol=0)
    assert reasons >= {"fits", "partly", "no-room"}
