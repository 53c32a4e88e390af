"""Small models for tests of the runtime."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8


def data(rows=5):
    return torch.randn(rows, WIDTH, requires_grad=True)


def cost(output):
    return output.sin().sum()


def plain_step(net, rank, index):
    cost(net(data())).backward()


class Chain(nn.Module):
    """Runs the layers that `route` lists, by default each once, each in a checkpoint if asked."""

    def __init__(self, depth=6, reentrant=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.reentrant = reentrant

    def forward(self, x, route=None, after_layer=None):
        for index in range(len(self.layers)) if route is None else route:
            x = self.run_layer(index, x)
            if after_layer:
                x = after_layer(index, x)
        return x

    def run_layer(self, index, x):
        def layer(h):
            return self.layers[index](h).tanh()

        if self.reentrant is None:
            return layer(x)
        return checkpoint(layer, x, use_reentrant=self.reentrant)


def in_backward(action, at):
    """An `after_layer` that calls `action` just before backward enters the layers in `at`."""

    def hook(gradient):
        action()

    def after_layer(index, x):
        if index in at:
            x.register_hook(hook)
        return x

    return after_layer


class Parts(nn.Module):
    """Holds the given parts, and calls `function(self, ...)` as its forward."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
