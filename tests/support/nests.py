"""Random nests of checkpoints, sharing, skipping, accumulation and dtypes."""

import contextlib
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.models import WIDTH

_ROWS = 400


class Nest(nn.Module):
    """Runs a program: a list of layer numbers, and of (reentrant, program) segments."""

    def __init__(self, dice):
        super().__init__()
        dtypes = [torch.float32, torch.float32, torch.float64, torch.bfloat16]
        self.table = nn.Embedding(_ROWS, WIDTH, sparse=dice.random() < 0.2)
        self.layers = nn.ModuleList(
            nn.Linear(WIDTH, WIDTH, dtype=dice.choice(dtypes)) for _ in range(dice.randint(2, 7))
        )
        self.is_tied = dice.random() < 0.5

    def forward(self, program):
        x = self.run(program, self.table(torch.randint(_ROWS, (5,))))
        return (x @ self.table.weight.T if self.is_tied else x).sin().mean()

    def run(self, program, x):
        for item in program:
            if isinstance(item, int):
                layer = self.layers[item]
                x = x + layer(x.to(layer.weight.dtype)).tanh().float()
            else:
                x = checkpoint(self.run, item[1], x, use_reentrant=item[0])
        return x


def _program(dice, layers, depth=0):
    return [
        (dice.random() < 0.7, _program(dice, layers, depth + 1))
        if depth < 3 and dice.random() < 0.35
        else dice.randrange(layers)
        for _ in range(dice.randint(1, 3))
    ]


def _work(dice, layers):
    """For each micro-batch, the program of each forward."""
    counts = [1, 1, 2, 3]
    return [
        [_program(dice, layers) for _ in range(dice.choice(counts))]
        for _ in range(dice.choice(counts))
    ]


def random_job(seed):
    """Returns a model, its step, the wrapper's options, and whether zero_grad() sets to None."""
    dice = random.Random(seed)
    torch.manual_seed(seed)
    model = Nest(dice)
    phases = [_work(dice, len(model.layers)) for _ in range(dice.choice([1, 1, 2]))]
    odds = dice.choice([0, 0.2, 0.8])

    def step(net, rank, index):
        own = random.Random(f"{seed} {rank} {index}")
        work = _work(own, len(model.layers)) if own.random() < odds else phases[index % len(phases)]
        for number, programs in enumerate(work, 1):
            with net.no_sync() if number < len(work) else contextlib.nullcontext():
                sum(map(net, programs)).backward()

    options = {
        "bucket_cap_mb": dice.choice([None, 200 / 2**20, 2000 / 2**20]),
        "gradient_as_bucket_view": dice.random() < 0.4,
    }
    return model, step, options, dice.random() < 0.7
