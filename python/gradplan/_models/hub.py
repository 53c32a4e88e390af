"""A Hugging Face model in a plain loop, or under transformers' Trainer."""

from dataclasses import replace
from typing import Any

import torch

from gradplan._models import USUAL_BATCH_SIZE, BadInput, Recipe, build, configs, summary
from gradplan._models.batches import Batches
from gradplan._models.blame import blaming
from gradplan._models.meta import autocast_on_meta
from gradplan._models.stand_ins import adapt_as_peft_would, fuse_loss
from gradplan._models.step import seed, trace_step
from gradplan._torch.tensors import find_tensors


def _adapt(model: Any, recipe: Recipe) -> Any:
    """Where peft finds checkpoints it makes the inputs need a gradient, so the order matters."""
    if recipe.trainer is None:
        build.checkpoint(model, recipe)
    if recipe.lora_rank:
        lora = build.lora_config(recipe)
        build.check_targets(model, lora)
        with build.adding_adapters(), torch.device("meta"):
            model = configs.require("peft").get_peft_model(model, lora)
        if recipe.autocast:
            adapt_as_peft_would(model)
    if recipe.trainer is not None:
        build.checkpoint(model, recipe)
    return model.train()


def _loss(output: Any) -> Any:
    loss = getattr(output, "loss", None)
    return sum((t.sum() for t in find_tensors(output)), torch.zeros(())) if loss is None else loss


class HubModel:
    def __init__(self, config: Any, recipe: Recipe) -> None:
        model_class = configs.choose_class(config, recipe.model_class)
        if recipe.trainer:
            config.get_text_config().use_cache = recipe.arguments.get("use_cache", False)
        drops_layers = configs.keep_every_layer(config)
        self._name = model_class.__name__
        seed()
        with blaming(f"building {self._name}"), autocast_on_meta():
            base = build.empty_model(model_class, config, recipe)
            configs.fill_in_tokens(base.config)
            self._batches = Batches(base, recipe.seq_len)
            build.freeze_base(base, recipe)
            if recipe.loss == "fused":
                fuse_loss(base)
            self._model = _adapt(base, recipe)
        self.recipe = replace(recipe, seq_len=self._batches.length)
        self._caveats = [*self._batches.caveats, *summary.caveats_of(base, drops_layers)]

    def trace(self, recipe: Recipe) -> bytes:
        rows = recipe.batch_size or USUAL_BATCH_SIZE
        batch = self._batches.make(rows)
        kept = []

        def forward() -> Any:
            output = self._model(**batch)
            kept.append(output if recipe.keep_logits else None)
            return _loss(output)

        def step() -> Any:
            return sum(forward() for _ in range(recipe.forwards))

        shapes = ", ".join(f"{name} of {list(tensor.shape)}" for name, tensor in batch.items())
        assumptions = [f"{self._name} takes {shapes}.", *self._caveats]
        loop = "transformers' Trainer" if recipe.trainer else "plain"
        loop += f", {recipe.forwards} forwards" if recipe.forwards > 1 else ""
        loss = "on all logits" if "labels" in batch else "the sum of the outputs"
        loss = "fused with the head" if recipe.loss == "fused" else loss
        loss += ", which the script keeps" if recipe.keep_logits else ""
        settings = summary.settings_of(self._model, self.recipe, loop, rows, loss)
        try:
            with build.running_adapters():
                return trace_step(self._model, step, recipe, assumptions, settings)
        except BadInput as error:
            hint = "For real weights or a batch of your own, plan it as file.py:function."
            raise BadInput(f"{str(error).removesuffix('.')}. {hint}") from None
