"""Builds the variants of a model that `gradplan fit` asks for."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradplan import _planner
from gradplan._models import BadInput, Recipe
from gradplan._models.dispatch import Kind, kind_of, recipe_for, tracer_for

_SOME_LAYERS = 2


def search(
    model: str, options: dict[str, Any], target: _planner.Target, report: Callable[[str], None]
) -> _planner.FitTable:
    """`report` hears what is being traced."""
    kind = kind_of(model)
    if kind is Kind.TRACE or "input" in options:
        raise BadInput(f"the batch of '{model}' is fixed, so there is nothing to search")
    is_hub = kind is Kind.HUB
    recipe = recipe_for(kind, {"checkpointing": "non-reentrant"} | options if is_hub else options)

    @functools.lru_cache(maxsize=1)
    def build(variant: Recipe) -> Callable[[int | None], bytes]:
        return tracer_for(model, kind, variant)

    def trace(every: int | None, quantized: bool, has_budget: bool, batch_size: int) -> bytes:
        variant = replace(
            recipe,
            checkpointing=recipe.checkpointing if every else "off",
            checkpoint_every=every or 1,
            quantize="nf4" if quantized else recipe.quantize,
            checkpoint=tuple(recipe.checkpoint),
            memory_budget="auto" if has_budget else None,
            chunks_loss=has_budget,
        )
        layers = {None: "", 0: ", no checkpoints", 1: ", all checkpoints"}
        way = layers.get(every, ", some checkpoints") + (", nf4" if quantized else "")
        report(f"Tracing a batch of {batch_size}{', under a budget' if has_budget else way}")
        return build(variant)(batch_size)

    checkpoints = [0] if recipe.checkpointing == "off" else [0, _SOME_LAYERS, 1]
    may_quantize = recipe.lora_rank is not None and recipe.quantize is None
    with contextlib.redirect_stdout(sys.stderr):
        return _planner.search_fit(trace, checkpoints if is_hub else [], may_quantize, target)
