"""Builds a Hugging Face model from its config on the meta device, and prepares it as a job does."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from gradplan._models import BadInput, Recipe, configs
from gradplan._models.blame import began_in, reason_of
from gradplan._models.meta import replacing
from gradplan._models.stand_ins import attention_named, quantize

_NAME_TARGETS = (
    "peft cannot tell where this model's adapters go; name the modules with --lora-targets, "
    "as in --lora-targets q_proj,v_proj, or with lora_target_modules in a trainer's file"
)


def empty_model(model_class: Any, config: Any, recipe: Recipe) -> Any:
    assert recipe.dtype, "the recipe is not settled"
    dtype, attention = getattr(torch, recipe.dtype), attention_named(recipe.attention)
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=dtype, attn_implementation=attention)
    return model.to("meta")  # Some models make a parameter in a way that ignores the default.


def freeze_base(model: Any, recipe: Recipe) -> None:
    if recipe.has_quantized_base:
        with torch.device("meta"):
            quantize(model, recipe.quantize == "nf4", recipe.double_quant)
    if recipe.upcast:
        configs.require("peft").prepare_model_for_kbit_training(model, False)


def checkpoint(model: Any, recipe: Recipe) -> None:
    if recipe.checkpointing == "off":
        return
    enable = getattr(model, "activation_checkpointing_enable", None)
    enable = enable or model.gradient_checkpointing_enable
    some = {"every_n_layers": recipe.checkpoint_every} if recipe.checkpoint_every > 1 else {}
    enable({"use_reentrant": recipe.checkpointing == "reentrant"}, **some)


def lora_config(recipe: Recipe) -> Any:
    """Targets that are not all plain names are one pattern, as `all-linear` is."""
    names = [name.strip() for name in recipe.lora_targets.split(",")]
    are_names = all(re.fullmatch(r"[\w.]+", name) for name in names)
    return configs.require("peft").LoraConfig(
        r=recipe.lora_rank,
        target_modules=names if are_names else recipe.lora_targets or None,
        lora_dropout=recipe.lora_dropout,
        **recipe.peft_arguments,
    )


def check_targets(model: Any, lora: Any) -> None:
    """peft lets a misspelt name pass if another matches."""
    modules = [f".{name}" for name, _ in model.named_modules()]
    for name in sorted(lora.target_modules) if isinstance(lora.target_modules, set) else []:
        if not any(module.endswith(f".{name}") for module in modules):
            raise BadInput(f"--lora-targets: the model has no module '{name}'")


@contextlib.contextmanager
def adding_adapters() -> Iterator[None]:
    # No layer is really bitsandbytes', which takes seconds to import, and asks the hub for kernels.
    absent = dict.fromkeys(["is_bnb_available", "is_bnb_4bit_available"], lambda: False)
    with warnings.catch_warnings(), replacing(configs.require("peft.tuners.lora.model"), **absent):
        warnings.simplefilter("ignore")  # They are of settings that the user cannot give here.
        try:
            yield
        except ValueError as error:
            if not re.search(r"target.module", str(error), re.IGNORECASE):
                raise
            raise BadInput(f"{_NAME_TARGETS} ({reason_of(error)})") from None


@contextlib.contextmanager
def running_adapters() -> Iterator[None]:
    """`all-linear` also takes subclasses of `Linear` that an adapter does not suit."""
    try:
        yield
    except BadInput as error:
        if began_in("peft", error):
            raise BadInput(f"{_NAME_TARGETS} ({error})") from None
        raise
