"""The models and steps that are timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers
from torch import nn

_TOKENS = 128


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, torch.device], torch.Tensor]
    """Draws its data from the global generator, which is seeded by rank and round."""


def _qwen2(vocabulary: int, tied: bool) -> Any:
    config = transformers.Qwen2Config(
        vocab_size=vocabulary,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=4,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    model = transformers.Qwen2ForCausalLM(config).train()
    model.activation_checkpointing_enable({"use_reentrant": True})
    return model


def _text_loss(net: nn.Module, device: torch.device, rows: int, vocabulary: int) -> torch.Tensor:
    ids = torch.randint(vocabulary, (rows, _TOKENS)).to(device)
    loss: torch.Tensor = net(input_ids=ids, labels=ids).loss
    return loss


def _lora_pair() -> nn.Module:
    model = _qwen2(2000, tied=False)
    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))


def _pair_loss(net: nn.Module, device: torch.device) -> torch.Tensor:
    chosen, rejected = (_text_loss(net, device, 2, 2000) for _ in range(2))
    return nn.functional.softplus(chosen - rejected)


def _many_small() -> nn.Module:
    layers = [nn.Linear(16, 16) for _ in range(1000)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)  # Or the gradients decay into slow denormals.
    return nn.Sequential(*layers)


WORKLOADS = {
    "tied-lm": Workload(
        lambda: _qwen2(12000, tied=True), lambda net, device: _text_loss(net, device, 4, 12000)
    ),
    "lora-pair": Workload(_lora_pair, _pair_loss),
    "many-small": Workload(
        _many_small, lambda net, device: net(torch.randn(32, 16).to(device)).square().mean()
    ),
}
