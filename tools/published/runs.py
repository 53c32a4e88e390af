"""The published runs, and what gradplan predicts for each. docs/memory.md names the sources."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import transformers

from gradplan._models import Recipe
from gradplan._models.dispatch import trace
from gradplan._models.step import trace_step
from gradplan._planner import Schedule, Target
from tools.published.gpt import Design, Gpt

GIB = 2**30


@dataclass(frozen=True)
class Run:
    name: str
    trace: Callable[[str], bytes]
    """For a device."""
    device: str
    optimizer: str
    tokens_per_second: float
    gibibytes: float | None = None
    ranks: int = 1
    micro_batches: int = 1

    def predict(self) -> tuple[float, float]:
        """Tokens a second, and GiB without buckets, as none of these runs had a DDP wrapper."""
        target = Target(
            ranks=self.ranks, optimizer=self.optimizer, micro_batches=self.micro_batches
        )
        report = json.loads(Schedule.plan(self.trace(self.device), target).json())
        held = report["memory"]["peak_bytes"] - report["memory"]["buckets_bytes"]
        return report["speed"]["tokens_per_second"], held / GIB


def _gpt(design: Design, rows: int, precision: str, device: str) -> bytes:
    with torch.device("meta"):
        model = Gpt(design).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
        ids = torch.zeros(rows, design.length, dtype=torch.long)
    recipe = Recipe(device=device, autocast="bfloat16" if precision == "autocast" else None)
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = (
        products.fp32_precision,
        "tf32" if precision == "tf32" else "ieee",
    )
    try:
        return trace_step(model, lambda: model(ids), recipe)
    finally:
        products.fp32_precision = before


def _llama_3b(device: str) -> bytes:
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8}
    text = {"vocab_size": 128256, "max_position_embeddings": 131072, "tie_word_embeddings": True}
    options = {"device": device, "dtype": "bfloat16", "batch_size": 2, "seq_len": 4096}
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model("llama", use_cache=False, **sizes | heads | text)
        config.save_pretrained(folder)
        return trace(folder, options)


_FUSED = Design(width=768, layers=12, heads=12, words=50257, length=1024, dropout=0.1)
_OWN_ATTENTION = replace(_FUSED, fused_attention=False)
_WRITTEN_OUT = replace(_OWN_ATTENTION, fused_layers=False)
_MPT_1B = Design(width=2048, layers=24, heads=16, words=50368, length=2048, tied=True)
_mpt = partial(_gpt, _MPT_1B, 14, "autocast")


def _gpt2(name: str, design: Design, precision: str, rate: float, size: float) -> Run:
    optimizer = "adamw-fused" if precision == "bfloat16" else "adamw"
    tracer = partial(_gpt, design, 8, precision)
    return Run(f"GPT-2 124M, {name}", tracer, "a100-40gb", optimizer, rate, size)


RUNS = [
    _gpt2("float32, all written out", _WRITTEN_OUT, "float32", 12525, 26.26),
    _gpt2("TF32, all written out", _WRITTEN_OUT, "tf32", 27648, 26.24),
    _gpt2("bfloat16, all written out", _WRITTEN_OUT, "bfloat16", 45486, 13.79),
    _gpt2("bfloat16, attention written out", _OWN_ATTENTION, "bfloat16", 55256, 11.56),
    _gpt2("bfloat16, SDPA", _FUSED, "bfloat16", 91901, 5.90),
    Run("Llama 3.2 3B, bfloat16", _llama_3b, "a100-80gb", "adamw-fused", 7075, 60.0),
    Run("MPT-1B, autocast", _mpt, "h100", "adamw", 45455, ranks=8),
    Run("MPT-1B, autocast", _mpt, "a100-80gb", "adamw", 20513, ranks=8, micro_batches=4),
]
