"""The variants of a job that a plan's advice and `gradplan fit` may try."""

import argparse
from collections.abc import Callable
from dataclasses import replace

from gradplan import _planner
from gradplan._cli import options
from gradplan._cli.job import Job, given
from gradplan._models import BadInput, Recipe
from gradplan._models.dispatch import Kind

_SOME_LAYERS = 2


def _possible_changes(recipe: Recipe) -> list[str]:
    """For a Hugging Face model, as the JSON of a plan names them. The recipe must be settled."""
    weights = None if recipe.upcast else recipe.dtype
    saves_modules = recipe.peft_arguments.get("modules_to_save")
    # float16 needs a GradScaler, which takes only float32 gradients.
    scales_loss = weights == "float32" or (recipe.lora_rank and not saves_modules)
    changes = {
        "smaller-batch": True,
        "larger-batch": True,
        "shorter-samples": recipe.seq_len is not None,
        "checkpoints": recipe.checkpointing == "off",
        "chunked-loss": recipe.trainer == "hf" and recipe.loss == "whole",
        "half-weights": weights == "float32" and recipe.autocast != "float16",
        "float16-weights": weights == "float32" and not saves_modules,
        "adapters": recipe.lora_rank is None,
        "quantize": recipe.quantize != "nf4",
        "double-quant": not recipe.double_quant,
        "no-upcast": recipe.upcast,
        "fused-attention": recipe.attention == "eager",
        "float16-autocast": scales_loss and (recipe.autocast or weights) != "float16",
    }
    return [change for change, applies in changes.items() if applies]


def advise(job: Job, schedule: _planner.Schedule) -> None:
    parser = argparse.ArgumentParser(exit_on_error=False)
    options.add_all(parser)

    def replan(words: list[str]) -> _planner.Schedule | None:
        try:
            return job.plan(**given(parser.parse_args(words)))[0]
        except (BadInput, ValueError, argparse.ArgumentError):
            return None  # Such as adapters, for a model that can have none.

    recipe, length = job.describe()[0], None
    if job.tracer.kind is Kind.HUB:
        settled = job.tracer.built(recipe).recipe
        changes, length = _possible_changes(settled), settled.seq_len
    else:  # Its tensors may be real, so a larger batch may not be safe to try.
        changes = [] if job.tracer.kind is Kind.TRACE or recipe.input else ["smaller-batch"]
    schedule.advise(changes, recipe.batch_size or 0, recipe.least_batch, length or 0, replan)


def fit(job: Job, report: Callable[[str], None]) -> _planner.FitTable:
    """`report` hears what is being traced."""
    recipe, target = job.describe()
    device, _ = recipe.device_and_rate
    if not device or _planner.device_memory(device) == 0:
        raise BadInput("give the size of the device too, as in --device cpu,64GiB")
    if job.tracer.kind is Kind.TRACE or recipe.input:
        raise BadInput("the model's batch is fixed, so there is nothing to search")

    def trace(every: int | None, quantized: bool, has_budget: bool, batch_size: int) -> bytes:
        variant = replace(
            recipe,
            batch_size=batch_size,
            checkpointing=recipe.checkpointing if every else "off",
            checkpoint_every=every or 1,
            quantize="nf4" if quantized else recipe.quantize,
            memory_budget="auto" if has_budget else None,
            chunks_loss=has_budget,
        )
        layers = {None: "", 0: ", no checkpoints", 1: ", all checkpoints"}
        way = layers.get(every, ", some checkpoints") + (", nf4" if quantized else "")
        report(f"Tracing a batch of {batch_size}{', under a budget' if has_budget else way}")
        return job.tracer.trace(variant)

    checkpoints = [0] if recipe.checkpointing == "off" else [0, _SOME_LAYERS, 1]
    checkpoints = checkpoints if job.tracer.kind is Kind.HUB else []
    may_quantize = recipe.lora_rank is not None and recipe.quantize is None
    return _planner.search_fit(trace, checkpoints, may_quantize, recipe.least_batch, target)
