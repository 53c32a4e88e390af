"""The training jobs, all of one Llama."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

LAYERS = 8
_WORDS = 2000


@dataclass(frozen=True)
class Design:
    title: str
    has_adapters: bool
    reentrant: bool
    forwards: int
    lengths: Sequence[int]
    """A timed round has one step of each."""


DESIGNS = {
    "lora-pair": Design("LoRA, two forwards", True, True, 2, [192]),
    "full": Design("Full fine-tune", False, False, 1, [512]),
    "varying": Design("LoRA, varying lengths", True, False, 1, [96, 384, 160, 256]),
}


class Job:
    """All contenders share its weights and optimizer, so the memory in use is that of one."""

    def __init__(self, design: Design, device: torch.device, width: int = 512) -> None:
        torch.manual_seed(0)
        sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4}
        config: Any = transformers.AutoConfig.for_model(
            "llama", vocab_size=_WORDS, num_hidden_layers=LAYERS, num_attention_heads=8, **sizes
        )
        self.design, self.device = design, device
        self.model: Any = transformers.LlamaForCausalLM(config)
        self.model.enable_input_require_grads()
        if design.has_adapters:
            lora = peft.LoraConfig(r=16, target_modules="all-linear")
            self.model = peft.get_peft_model(self.model, lora)
        self.model.to(device).train()
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, lr=1e-5, fused=True)

    def contender(self, layers: Sequence[int], **options: Any) -> Any:
        """A model on the same weights, with transformers' checkpoints on these layers."""
        weights = [*self.model.parameters(), *self.model.buffers()]
        model = copy.deepcopy(self.model, {id(weight): weight for weight in weights})
        options = {"use_reentrant": self.design.reentrant} | options
        function = functools.partial(torch.utils.checkpoint.checkpoint, **options)
        for index, layer in enumerate(model.get_decoder().layers):
            layer.gradient_checkpointing = index in layers
            layer._gradient_checkpointing_func = function
        return model

    def run_round(self, net: Callable[..., Any]) -> None:
        for length in self.design.lengths:
            batches = torch.randint(_WORDS, (self.design.forwards, 2, length), device=self.device)
            losses = (net(input_ids=ids, labels=ids, use_cache=False).loss for ids in batches)
            torch.stack(list(losses)).sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def resident_bytes(self) -> int:
        """The weights and the optimizer's state."""
        state: list[Tensor] = [t for each in self.optimizer.state.values() for t in each.values()]
        return sum(t.nbytes for t in [*self.model.parameters(), *self.model.buffers(), *state])
