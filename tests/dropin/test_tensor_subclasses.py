"""Frozen weights of a tensor subclass, as quantized ones are."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from support.models import WIDTH, Chain, Parts, plain_step
from support.ranks import assert_same_on_all_ranks, on_ranks
from support.reference import run_step

aten = torch.ops.aten


class Halves(torch.Tensor):
    """Holds its values in half precision, and has only the operators that DDP needs."""

    def __new__(cls, stored):
        return cls._make_wrapper_subclass(cls, stored.shape, dtype=torch.float32)

    def __init__(self, stored):
        self.stored = stored

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        first = args[0]
        if operator in (aten.detach.default, aten.view.default):
            return Halves(operator(first.stored, *args[1:]))
        if operator is aten.cat.default:
            return torch.cat([t.stored.float() if isinstance(t, Halves) else t for t in first])
        if operator is aten.copy_.default:
            first.stored.copy_(args[1])
            return first
        raise NotImplementedError(operator)


@on_ranks(device="cpu")
def test_they_are_copied_from_rank_0_and_train_as_under_ddp(rank):
    gradients = []
    for wrapper in DistributedDataParallel, PlannedDataParallel:
        torch.manual_seed(rank)
        base = nn.Parameter(Halves(torch.randn(WIDTH, WIDTH).half()), requires_grad=False)
        net = wrapper(
            Parts(lambda m, x: m.chain(x @ m.base.stored.float()), chain=Chain(), base=base)
        )
        assert_same_on_all_ranks([base.stored])
        for index in range(3):
            run_step(plain_step, net, rank, index)
        gradients.append([parameter.grad for parameter in net.module.chain.parameters()])
    torch.testing.assert_close(*gradients)
