"""The models and steps that are timed. Running this downloads what the named ones need."""

import sys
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
    blocks: Callable[[Any], list[nn.Module]] | None
    """The units that FSDP2 reduces. None where it cannot run the step."""
    ddp_flag: str | None = "static_graph"
    """The one that DDP needs to run the step, or runs it best with."""
    swept_caps_mb: tuple[float, ...] = (0.25, 1, 4)
    races_views: bool = False
    """Whether gradplan is also timed with views. A second wrapper adds a roll call to each round,
    so that suits only long steps."""


def _qwen2(vocabulary: int, tied: bool, reentrant: bool = True) -> Any:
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
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


def _text_loss(net: nn.Module, device: torch.device, rows: int, vocabulary: int) -> torch.Tensor:
    ids = torch.randint(vocabulary, (rows, _TOKENS)).to(device)
    loss: torch.Tensor = net(input_ids=ids, labels=ids).loss
    return loss


def _tied_loss(net: nn.Module, device: torch.device) -> torch.Tensor:
    return _text_loss(net, device, 4, 12000)


def _decoder_layers(model: Any) -> list[nn.Module]:
    return list(model.get_decoder().layers)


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


def _small_loss(net: nn.Module, device: torch.device) -> torch.Tensor:
    output: torch.Tensor = net(torch.randn(32, 16).to(device))
    return output.square().mean()


class _Branchy(nn.Module):
    """An encoder that only some batches need, below a trunk that all do."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.trunk = (
            nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, 0.0) for _ in range(4)))
            for _ in range(2)
        )

    def forward(self, x: torch.Tensor, encode: bool) -> torch.Tensor:
        output: torch.Tensor = self.trunk(self.encoder(x) if encode else x)
        return output


def _branchy_loss(net: nn.Module, device: torch.device) -> torch.Tensor:
    x = torch.randn(_TOKENS, 4, 256).to(device)
    return nn.functional.mse_loss(net(x, encode=bool(torch.rand(()) < 0.5)), x)


def _resnet() -> nn.Module:
    config = transformers.ResNetConfig()
    config.num_labels = 1000
    return transformers.ResNetForImageClassification(config)


def _image_loss(net: nn.Module, device: torch.device) -> torch.Tensor:
    images, labels = torch.randn(2, 3, 224, 224), torch.randint(1000, (2,))
    loss: torch.Tensor = net(pixel_values=images.to(device), labels=labels.to(device)).loss
    return loss


def _distilgpt2() -> nn.Module:
    model: nn.Module = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model.train()


WORKLOADS = {
    "tied-lm": Workload(lambda: _qwen2(12000, tied=True), _tied_loss, _decoder_layers),
    "tied-lm-non-reentrant": Workload(
        lambda: _qwen2(12000, tied=True, reentrant=False), _tied_loss, _decoder_layers, None
    ),
    "lora-pair": Workload(_lora_pair, _pair_loss, _decoder_layers),
    "many-small": Workload(_many_small, _small_loss, lambda model: []),
    "branchy": Workload(_Branchy, _branchy_loss, None, "find_unused_parameters", (1, 4)),
    "resnet-50": Workload(
        _resnet,
        _image_loss,
        lambda model: list(model.resnet.encoder.stages),
        swept_caps_mb=(4, 25),
        races_views=True,
    ),
    "distilgpt2": Workload(
        _distilgpt2,
        lambda net, device: _text_loss(net, device, 1, 50257),
        lambda model: list(model.transformer.h),
        swept_caps_mb=(4, 25),
        races_views=True,
    ),
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name not in WORKLOADS:
            sys.exit(f"There is no workload '{name}'. There are {', '.join(WORKLOADS)}.")
        WORKLOADS[name].build()
