"""fairscale's AdaScale, which compares local gradients with their mean to set the step size."""

import contextlib

import torch
import torch.distributed as dist
from fairscale.optim import AdaScale
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from weights import saving_weights

MICRO_BATCHES = 2

dist.init_process_group("gloo")
torch.manual_seed(0)
net = DistributedDataParallel(nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 3)))
sgd = torch.optim.SGD(net.parameters(), lr=0.05)
optimizer = AdaScale(sgd, num_gradients_to_accumulate=MICRO_BATCHES)

torch.manual_seed(1 + dist.get_rank())
with saving_weights(net):
    for _ in range(10):
        for left in reversed(range(MICRO_BATCHES)):
            x = torch.randn(6, 12)
            with net.no_sync() if left else contextlib.nullcontext():
                nn.functional.mse_loss(net(x), x[:, :3].sin()).backward()
        optimizer.step()
        optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
