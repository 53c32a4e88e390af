"""LoRA adapters on frozen weights in torchao's NF4, which is a subclass of Tensor."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4
from weights import saving_weights

WIDTH = 64


class QuantizedLora(nn.Module):
    def __init__(self):
        super().__init__()
        base = to_nf4(torch.randn(WIDTH, WIDTH) / 8, block_size=16, scaler_block_size=16)
        self.base = nn.Parameter(base, requires_grad=False)
        self.down = nn.Linear(WIDTH, 4, bias=False)
        self.up = nn.Linear(4, WIDTH, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return (linear_nf4(x, self.base) + self.up(self.down(x))).tanh()


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())  # So the result depends on the copy of rank 0's base.
net = DistributedDataParallel(nn.Sequential(QuantizedLora(), QuantizedLora()))
optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=1.0)

with saving_weights(net):
    for _ in range(8):
        x = torch.randn(10, WIDTH)
        nn.functional.mse_loss(net(x), x.roll(1, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
