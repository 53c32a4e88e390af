"""How the scripts hand their result to the test."""

import contextlib
import os

import torch


@contextlib.contextmanager
def saving_weights(model):
    def trainable():
        return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])

    before = trainable()
    yield
    torch.save({"before": before, "after": trainable()}, f"rank{os.environ['RANK']}.pt")
