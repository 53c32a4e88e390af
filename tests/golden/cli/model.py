"""The input of the command line's golden tests."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Model(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.table = nn.Embedding(32000, 1024)
        self.audio = nn.Linear(1024, 1024)
        self.layers = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(depth))
        self.add_module("<script>", nn.Linear(1024, 1))

    def forward(self, tokens, sound):
        x = self.table(tokens) + checkpoint(self.audio, sound, use_reentrant=True)
        for layer in self.layers:
            x = checkpoint(lambda h, f=layer: h + f(h).relu(), x, use_reentrant=True)
        return (x @ self.table.weight.T).sum()


def _job(depth, forwards):
    with torch.device("meta"):
        model, batch = Model(depth), (torch.zeros(2048, dtype=torch.long), torch.zeros(2048, 1024))
    return model, lambda net: sum(net(*batch) for _ in range(forwards))


def pair():
    return _job(depth=3, forwards=2)


def deeper():
    return _job(depth=4, forwards=1)


def broken():
    return nn.Linear(4, 4), lambda net: net(torch.zeros(3, 5)).sum()


def no_step():
    return nn.Linear(4, 4)


def no_loss():
    return nn.Linear(4, 4), lambda net: net(torch.zeros(3, 4))
