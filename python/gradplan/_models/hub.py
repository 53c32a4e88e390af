"""A Hugging Face model, built from its config on the meta device."""

import warnings
from typing import Any

import torch

from gradplan._models import USUAL_BATCH_SIZE, BadInput, Recipe, configs
from gradplan._models.batches import Batches, describe
from gradplan._models.blame import blaming
from gradplan._models.meta import autocast_on_meta
from gradplan._models.quantized import quantize
from gradplan._models.step import seed, trace_step
from gradplan._module.outputs import find_tensors

_QUANTIZED = "nf4", "int8"


def _checkpoint(model: Any, recipe: Recipe) -> None:
    if recipe.checkpointing == "off":
        return
    enable = getattr(model, "activation_checkpointing_enable", None)
    enable = enable or model.gradient_checkpointing_enable
    some = {"every_n_layers": recipe.checkpoint_every} if recipe.checkpoint_every > 1 else {}
    enable({"use_reentrant": recipe.checkpointing == "reentrant"}, **some)


def _add_adapters(model: Any, recipe: Recipe) -> Any:
    if recipe.lora_rank is None:
        return model
    peft = configs.require("peft")
    names = [name.strip() for name in recipe.lora_targets.split(",")]
    targets = names[0] if names == ["all-linear"] else names
    modules = [f".{name}" for name, _ in model.named_modules()]
    for name in targets if isinstance(targets, list) else []:
        if not any(module.endswith(f".{name}") for module in modules):
            raise BadInput(f"--lora-targets: the model has no module '{name}'")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are of settings that the user cannot give here.
        return peft.get_peft_model(
            model, peft.LoraConfig(r=recipe.lora_rank, target_modules=targets)
        )


def _adapt(base: Any, recipe: Recipe) -> Any:
    """Where peft finds checkpoints it makes the inputs need a gradient, so the order matters."""
    if recipe.trainer is None:
        _checkpoint(base, recipe)
    model = _add_adapters(base, recipe)
    if recipe.trainer is not None:
        _checkpoint(model, recipe)
    return model.train()


def _loss(output: Any) -> Any:
    loss = getattr(output, "loss", None)
    return sum((t.sum() for t in find_tensors(output)), torch.zeros(())) if loss is None else loss


class HubModel:
    """It can be traced at any batch size."""

    def __init__(self, name: str, recipe: Recipe) -> None:
        config = configs.load_config(name)
        model_class = configs.choose_class(config, recipe.model_class)
        if recipe.trainer:
            config.get_text_config().use_cache = False
        drops_layers = configs.keep_every_layer(config)
        stored = configs.stored_quantization(config)
        quantization = recipe.quantize or (stored if recipe.lora_rank else None)
        self._recipe, self._name = recipe, model_class.__name__
        seed()
        with blaming(f"building {self._name}"), autocast_on_meta():
            with torch.device("meta"):
                dtype = configs.choose_dtype(config, recipe.dtype)
                # Some models make a parameter in a way that ignores the default device.
                base = model_class._from_config(config, dtype=dtype).to("meta")
            configs.fill_in_tokens(base.config)
            self._batches = Batches(base, recipe.seq_len)
            with torch.device("meta"):
                if quantization in _QUANTIZED:
                    quantize(base, quantization)
                self._model = _adapt(base, recipe)

        names = " ".join(name for name, _ in self._model.named_parameters())
        caveats = {
            "Routing depends on data; the plan takes every expert as used.": "experts" in names,
            "LayerDrop skips no layer. Where it does, DDP needs find_unused_parameters.": (
                drops_layers
            ),
            f"The base is quantized to {quantization}, as bitsandbytes does it.": (
                quantization in _QUANTIZED
            ),
            "The weights are not quantized, though the config says that they are.": (
                stored and quantization not in _QUANTIZED
            ),
        }
        self._caveats = [*self._batches.caveats, *(c for c, applies in caveats.items() if applies)]

    def trace(self, batch_size: int | None) -> bytes:
        batch = self._batches.make(batch_size or USUAL_BATCH_SIZE)

        def step() -> Any:
            return sum(_loss(self._model(**batch)) for _ in range(self._recipe.forwards))

        assumptions = [f"{self._name} takes {describe(batch)}.", *self._caveats]
        try:
            return trace_step(self._model, step, self._recipe, assumptions)
        except BadInput as error:
            hint = "For real weights or a batch of your own, plan it as file.py:function."
            raise BadInput(f"{str(error).removesuffix('.')}. {hint}") from None
