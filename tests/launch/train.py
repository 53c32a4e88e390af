"""A job that stock DDP fails, for any launcher. It prints the gradient, whose right value is 3."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


class Model(torch.nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


def train(net, rank, drifts=False):
    for _ in range(3):
        net.zero_grad()
        x = torch.full((4,), 1.0 + rank, requires_grad=True)
        with contextlib.suppress(*[RuntimeError] * drifts):  # As a script that skips bad batches.
            (net(x) + net(x)).sum().backward()
        net.module.bias.data += rank * drifts
    sys.stdout.write(f"gradient {net.module.weight.grad.unique().tolist()}\n")
    dist.barrier()
    dist.destroy_process_group()


def worker(rank, store, drifts):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    train(DistributedDataParallel(Model(4, 4)), rank, drifts)


if __name__ == "__main__":
    if sys.argv[1] == "accelerate":
        import accelerate

        accelerator = accelerate.Accelerator(cpu=True)
        train(accelerator.prepare(Model(4, 4)), accelerator.process_index)
    else:
        arguments = sys.argv[2], "drift" in sys.argv
        torch.multiprocessing.start_processes(worker, arguments, 2, start_method=sys.argv[1])
