"""Models that need only torch. Each makes its own batch, and its forward returns the loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from tools.gpu import IS_MOCK


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    vocabulary: int
    batch: tuple[int, int]
    small_layers: int
    timed_steps: int


# The kernels of the mock and of the emulator run on the CPU.
_SMALL = Size(128, 2, 256, batch=(2, 16), small_layers=10, timed_steps=3)
# Ranks that share a card take turns on it, so a step must last many turns.
_LARGE = Size(1024, 4, 8192, batch=(16, 512), small_layers=200, timed_steps=7)
SIZES = {"cuda": _SMALL if IS_MOCK else _LARGE, "emu": _SMALL}
_HEAD_WIDTH = 64


class TiedLanguageModel(nn.Module):
    """Its kernels are long, so the device sets the pace."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.batch = size.batch
        self.table = nn.Embedding(size.vocabulary, size.width)
        nn.init.normal_(self.table.weight, std=0.02)
        shape = (size.width, size.width // _HEAD_WIDTH, 4 * size.width)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(*shape, 0, batch_first=True) for _ in range(size.layers))
        )

    def forward(self) -> torch.Tensor:
        weight = self.table.weight
        tokens = torch.randint(len(weight), self.batch, device=weight.device)
        logits = self.layers(self.table(tokens)) @ weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


class ManySmallLayers(nn.Module):
    """Its kernels are short, so the host sets the pace."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(size.small_layers))

    def forward(self) -> torch.Tensor:
        x = torch.randn(32, 16, device=next(self.parameters()).device)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()


WORKLOADS: dict[str, Callable[[Size], nn.Module]] = {
    "tied-lm": TiedLanguageModel,
    "many-small": ManySmallLayers,
}


def build(name: str, device: torch.device) -> nn.Module:
    """The same weights on all ranks, and then other batches on each."""
    torch.manual_seed(0)
    model = WORKLOADS[name](SIZES[device.type]).to(device)
    torch.manual_seed(1 + torch.distributed.get_rank())
    return model
