"""Loads models, to trace them ahead of time."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradplan._planner import USUAL_DEVICE

USUAL_BATCH_SIZE = 4
USUAL_SEQ_LEN = 512


class BadInput(Exception):
    """Its text is all that the user needs to see."""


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
    checkpointing: str = "off"
    checkpoint_every: int = 1
    quantize: str | None = None
    trainer: str | None = None
    dtype: str | None = None
    model_class: str | None = None

    input: Sequence[str] = ()
    checkpoint: Sequence[str] = ()

    @property
    def device_and_rate(self) -> tuple[str, float]:
        """As the tracer takes them. The rate counts only where the device is empty."""
        if self.tflops is None:
            return self.device or USUAL_DEVICE, 1e12
        return f"{self.device},{self.tflops:g}TFLOPS" if self.device else "", self.tflops * 1e12

    @property
    def trainers_ddp_setting(self) -> str | None:
        """Trainer searches for unused parameters, except in a checkpointed model without peft."""
        if self.trainer is None:
            return None
        return "find-unused" if self.lora_rank or self.checkpointing == "off" else "default"
