"""One rank's side of a drawn loop: its model, its data and what it observed."""

import functools
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.idioms import BUFFERS, IDIOMS

TOKENS = 40


class FusedProduct(torch.autograd.Function):
    """Adds the weight's gradient to its memory, where no version counter notices."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x)
        context.weight = weight
        return nn.functional.linear(x, weight)

    @staticmethod
    def backward(context, slope):
        (x,) = context.saved_tensors
        context.weight.grad.data.add_(slope.T @ x)
        return slope @ context.weight, None


class LoopModel(nn.Module):
    def __init__(self, loop, rank):
        super().__init__()
        torch.manual_seed(8 * loop.seed + rank)  # The wrapper has to copy rank 0's weights.
        self.table = nn.Embedding(TOKENS, loop.width)
        self.layers = nn.ModuleList(nn.Linear(loop.width, loop.width) for _ in range(loop.depth))
        self.head = nn.Linear(loop.width, TOKENS, bias=False)
        self.gain = 1.0
        if "tied_weights" in loop.features:
            self.head.weight = self.table.weight
        if "frozen_layer" in loop.features:
            self.layers[0].requires_grad_(False)
        self.register_buffer(
            "centre", torch.randn(loop.width) if BUFFERS in loop.features else None
        )

    def forward(self, ids, kind=None, offset=0, fused=False, without=None):
        x = self.table(ids) + offset
        if self.centre is not None:
            x = x - self.centre
        for index, layer in enumerate(self.layers):
            if index == without:
                continue
            block = functools.partial(self.block, layer, fused and layer is self.layers[-1])
            x = checkpoint(block, x, use_reentrant=kind == "reentrant") if kind else block(x)
        return self.head(x)

    def block(self, layer, fused, x):
        mixed = FusedProduct.apply(x, layer.weight) + layer.bias if fused else layer(x)
        return x / 2 + (self.gain * mixed).tanh()


class Trainer:
    """What idioms are written against. `shared` gives every rank the same random numbers."""

    def __init__(self, loop, rank, net):
        self.loop, self.rank, self.size = loop, rank, loop.ranks
        self.net, self.model = net, net.module
        self.trainable = [parameter for parameter in net.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.SGD(self.trainable, lr=0.1)
        self.shared = random.Random(f"choices {loop.seed}")
        self.data = torch.Generator().manual_seed(8 * loop.seed + rank)
        self.observed = []
        self.index = 0

    @property
    def step(self):
        return self.loop.steps[self.index]

    def run(self):
        for index, step in enumerate(self.loop.steps):
            self.index = index
            yield from IDIOMS[step.idiom].run(self)
            self.update()
        self.observe("final weights", nn.utils.parameters_to_vector(self.net.parameters()))

    def update(self):
        self.observe("which gradients exist", [p.grad is not None for p in self.trainable])
        self.observe("gradients for the optimizer", self.gradients())
        self.optimizer.step()
        self.clear()

    def clear(self):
        if self.step.clearing != "data_zero_":
            self.optimizer.zero_grad(set_to_none=self.step.clearing == "to_none")
            return
        for parameter in self.trainable:
            if parameter.grad is not None:
                parameter.grad.data.zero_()

    def observe(self, what, value):
        label = f"step {self.index} ({self.step.idiom}): {what}"
        self.observed.append((label, torch.as_tensor(value).detach().double().numpy()))

    def gradients(self):
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.trainable]
        return torch.cat([part.flatten() for part in parts])

    def for_this_rank(self, choices):
        return self.shared.choices(choices, k=self.size)[self.rank]

    def is_chosen(self):
        """True on one rank."""
        return self.shared.randrange(self.size) == self.rank

    def barrier(self):
        if dist.is_initialized():
            dist.barrier()

    def batch(self):
        return torch.randint(TOKENS, (3 + self.rank,), generator=self.data)

    def forward(self, batch, **options):
        kind = self.step.checkpoint if torch.is_grad_enabled() else None
        return self.net(batch, kind, **options)

    def cost(self, output):
        targets = torch.randint(TOKENS, (len(output),), generator=self.data)
        return nn.functional.cross_entropy(output, targets)

    def loss(self, **options):
        return self.cost(self.forward(self.batch(), **options))
