"""Loads models, to trace them ahead of time."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradplan._planner import USUAL_DEVICE

USUAL_BATCH_SIZE = 4
USUAL_SEQ_LEN = 512
TRL_TRAINERS = "sft", "dpo", "kto", "reward"


class BadInput(Exception):
    """Its text is all that the user needs to see."""


class Setting(NamedTuple):
    """One of the things that a plan opens with."""

    name: str
    value: str
    is_default: bool = False


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


@dataclass(frozen=True)
class Recipe:
    """How to build a model and run its step. Most names are those of the command line."""

    device: str | None = None
    tflops: float | None = None
    autocast: str | None = None
    batch_size: int | None = None
    seq_len: int | None = None
    forwards: int = 1
    memory_budget: str | None = None
    chunks_loss: bool = False

    lora_rank: int | None = None
    lora_targets: str = "all-linear"
    """If empty, those that peft knows for the model."""
    lora_dropout: float = 0
    checkpointing: str = "off"
    checkpoint_every: int = 1
    quantize: str | None = None
    double_quant: bool = False
    upcast: bool = False
    attention: str | None = None
    loss: str = "whole"
    keep_logits: bool = False
    trainer: str | None = None
    dtype: str | None = None
    model_class: str | None = None

    input: tuple[str, ...] = ()
    checkpoint: tuple[str, ...] = ()

    arguments: dict[str, Any] = field(default_factory=dict, hash=False)
    """The trainer's, beside those that an option stands for."""
    peft_arguments: dict[str, Any] = field(default_factory=dict, hash=False)
    unmodelled: tuple[str, ...] = ()
    """The keys of a trainer's file that may change memory, and that the plan leaves out."""
    chosen: frozenset[str] = field(default=frozenset(), compare=False)
    """The options that are no defaults."""

    @property
    def least_batch(self) -> int:
        """KTO estimates a divergence from the other samples of its batch."""
        return 2 if self.trainer == "kto" else 1

    @property
    def device_and_rate(self) -> tuple[str, float]:
        """As the tracer takes them. The rate counts only where the device is empty."""
        if self.tflops is None:
            return self.device or USUAL_DEVICE, 1e12
        return f"{self.device},{self.tflops:g}TFLOPS" if self.device else "", self.tflops * 1e12

    @property
    def is_for_cpu(self) -> bool:
        return self.device_and_rate[0].lower().startswith("cpu")

    @property
    def has_quantized_base(self) -> bool:
        """gradplan models only bitsandbytes' layers, and only under adapters."""
        return bool(self.lora_rank) and self.quantize in ("nf4", "int8")
