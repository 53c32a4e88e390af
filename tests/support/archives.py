"""TorchScript archives to plan and train."""

import warnings

import torch
from torch import nn

# torch 2.16 no longer offers these under their public names.
from torch.jit._script import script
from torch.jit._trace import trace


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x: torch.Tensor, scale: float) -> tuple[torch.Tensor, int]:
        return x + nn.functional.dropout(self.linear(x), 0.25, self.training) * scale, x.dim()


class Scripted(nn.Module):
    """A tied table, blocks that each run twice, and a branch on data."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 8)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 16, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.table(tokens)
        for _ in range(2):
            for block in self.blocks:
                x = block(x, 0.5)[0]
        if x.isnan().any():
            x = x.nan_to_num()
        return self.head(x)


def save_archive(model, path, example=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        (script(model) if example is None else trace(model, example)).save(str(path))
    return path
