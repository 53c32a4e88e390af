"""One job to plan, from the options, a trainer's file and its library's defaults, in that order."""

import argparse
from dataclasses import fields, replace
from typing import Any

from gradplan import _planner
from gradplan._models import TRL_TRAINERS, BadInput, Recipe, configs, trainer_file
from gradplan._models.dispatch import Kind, Tracer, recipe_for
from gradplan._planner import Schedule

CLUSTER = "link", "ranks", "bucket_cap_mb", "gpus_per_node", "nics_per_node"
_LOOP = "optimizer", "grad_accum", "gradient_views", "shard_optimizer"
_OF_RECIPE = [field.name for field in fields(Recipe)]
_OF_ADAPTERS = "lora_targets", "lora_dropout", "double_quant"


def given(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(arguments, name, None) for name in (*_OF_RECIPE, *CLUSTER, *_LOOP)}
    return {name: value for name, value in values.items() if value is not None}


def _part(values: dict[str, Any]) -> dict[str, Any]:
    """Those of a `Recipe`."""
    return {
        name: None if value == "off" and name in ("autocast", "quantize", "lora_rank") else value
        for name, value in values.items()
        if name in _OF_RECIPE
    }


class Job:
    def __init__(self, arguments: argparse.Namespace, **usual: Any) -> None:
        """`usual` has the command's own defaults for a Hugging Face model."""
        self._flags, model = given(arguments), arguments.model
        self._of_file: dict[str, Any] = {}
        if arguments.config or arguments.trainer in TRL_TRAINERS:
            file = trainer_file.load(arguments.config, arguments.trainer)
            # Such a default is what the command searches with, so only an option turns it off.
            self._of_file = {n: v for n, v in file.options.items() if n not in usual or v != "off"}
            usual, model = file.usual | usual, model or file.model
        if model is None:
            raise BadInput("give a MODEL, or a --config that has a model_name_or_path")
        self.model, self.tracer = model, Tracer(model)
        if arguments.config and self.tracer.kind is not Kind.HUB:
            raise BadInput(f"--config does not apply to {self.tracer.kind.value}")
        self._usual = usual if self.tracer.kind is Kind.HUB else {}

    def describe(self, **changes: Any) -> tuple[Recipe, _planner.Target]:
        """They are checked here, before the seconds that a trace takes."""
        flags = self._flags | changes
        chosen, usual = self._of_file | flags, dict(self._usual)
        values = usual | chosen
        unused: tuple[str, ...] = _OF_ADAPTERS if values.get("lora_rank") in (None, "off") else ()
        unused += ("checkpoint_every",) if values.get("checkpointing") == "off" else ()
        for name in set(unused) - flags.keys():  # A trainer ignores them too.
            chosen.pop(name, None)
            usual.pop(name, None)
        recipe = recipe_for(self.tracer.kind, _part(chosen), _part(usual))
        link, ranks, cap, gpus, nics = map(values.get, CLUSTER)
        _planner.check_cluster(link, ranks, gpus, nics)
        trainer = recipe.trainer and ("trl" if recipe.trainer in TRL_TRAINERS else "transformers")
        return recipe, _planner.Target(
            link,
            ranks,
            cap and max(1, int(cap * 2**20)),
            gpus,
            nics,
            device=recipe.device and recipe.device_and_rate[0],
            optimizer=chosen.get("optimizer"),
            usual_optimizer=usual.get("optimizer", trainer and "adamw-fused"),
            micro_batches=chosen.get("grad_accum"),
            gradient_views=bool(chosen.get("gradient_views")),
            ddp_setting=self._ddp_setting(recipe),
            memory_budget=recipe.memory_budget,
            shard_optimizer=chosen.get("shard_optimizer"),
            trainer=trainer,
            has_wrapper=ranks and ranks > 1,
        )

    def _ddp_setting(self, recipe: Recipe) -> str | None:
        """Trainer searches for unused parameters, except in a checkpointed model without peft."""
        if recipe.trainer is None:
            return None
        if recipe.arguments.get("ddp_static_graph"):
            return "static-graph"
        searches = recipe.arguments.get("ddp_find_unused_parameters")
        if searches is None:
            searches = recipe.lora_rank or recipe.checkpointing == "off"
            # These trainers also search a vision model.
            if recipe.trainer in ("sft", "dpo", "kto") and recipe.checkpointing != "reentrant":
                searches = searches or configs.has_vision(self.tracer.config(recipe.forwards))
        return "find-unused" if searches else "default"

    def plan(self, **changes: Any) -> tuple[Schedule, bytes]:
        """With the graph that it was made from."""
        recipe, target = self.describe(**changes)
        graph, in_chunks = self.tracer.trace(recipe), replace(recipe, chunks_loss=True)
        try:
            schedule = Schedule.plan(graph, target, lambda: self.tracer.trace(in_chunks))
        except ValueError as error:
            raise BadInput(f"{self.model}: {error}") from None
        return schedule, self.tracer.trace(in_chunks) if schedule.chunks_loss() else graph
