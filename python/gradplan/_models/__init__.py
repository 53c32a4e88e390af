"""Loads models, to trace them ahead of time."""

from collections.abc import Sequence
from dataclasses import dataclass


class BadInput(Exception):
    """Its text is all that the user needs to see."""


@dataclass(frozen=True)
class Recipe:
    """How to build a model and run its step. The names are those of the command line."""

    tflops: float = 150
    batch_size: int = 4
    seq_len: int = 512
    forwards: int = 1

    lora_rank: int | None = None
    lora_targets: str = "all-linear"
    checkpointing: str = "off"
    dtype: str | None = None
    model_class: str | None = None

    input: Sequence[str] = ()
    checkpoint: Sequence[str] = ()

    @property
    def flops_per_second(self) -> float:
        return self.tflops * 1e12
