"""Reads a Hugging Face config, and chooses the class and the type that it stands for."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradplan._models import BadInput, Recipe, limits
from gradplan._models.blame import reason_of

# For a config that names no class. A decoder is in the mapping for masked language models only if
# it is an encoder as well.
_TASKS = [
    "SPEECH_SEQ_2_SEQ",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
]


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise BadInput(f"this needs {error.name}; run `pip install {error.name}`") from None


def load_config(name: str, forwards: int) -> Any:
    transformers = require("transformers")
    transformers.logging.set_verbosity_error()
    try:
        limits.check_config(transformers.PretrainedConfig.get_config_dict(name)[0], forwards)
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except BadInput:
        raise
    except Exception as error:
        problem = f"cannot read the config of '{name}'"
        if not Path(name).exists():
            problem = f"there is no file or folder '{name}', and the hub gave no config for it"
        raise BadInput(f"{problem}: {reason_of(error)}") from None


def choose_class(config: Any, wanted: str | None) -> Any:
    transformers = require("transformers")
    for name in [wanted] if wanted else config.architectures or []:
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if wanted:
        raise BadInput(f"transformers has no model class '{wanted}'")
    mappings = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
    for mapping in [*mappings, transformers.MODEL_MAPPING]:
        if type(config) in mapping:
            return mapping[type(config)]
    raise BadInput(f"cannot tell the class of a '{config.model_type}' model; give --model-class")


def _parts(config: Any) -> list[Any]:
    return [part for name in config.sub_configs if (part := getattr(config, name, None))]


def settle(recipe: Recipe, config: Any) -> Recipe:
    """The recipe with the config's type and quantization, where it has none of its own."""
    places = config, config.get_text_config(), *_parts(config)
    dtype = next((str(place.dtype) for place in places if place.dtype), "float32")
    stored = getattr(config, "quantization_config", None) or {}
    kind = "nf4" if stored.get("load_in_4bit") else "int8" if stored.get("load_in_8bit") else None
    kind = recipe.quantize or kind or (str(stored.get("quant_method")) if stored else None)
    twice = recipe.double_quant or stored.get("bnb_4bit_use_double_quant")
    return replace(
        recipe,
        dtype=recipe.dtype or dtype.removeprefix("torch."),
        quantize=kind,
        double_quant=bool(twice and recipe.lora_rank and kind == "nf4"),
    )


def has_vision(config: Any) -> bool:
    return "vision_config" in config.sub_configs


def fill_in_tokens(config: Any) -> None:
    """A trainer takes these from its tokenizer. Their values change nothing in a trace."""
    for name in "pad_token_id", "decoder_start_token_id":
        if getattr(config, name, None) is None:
            setattr(config, name, 0)


def keep_every_layer(config: Any) -> bool:
    """Returns whether the model would have skipped some at random."""
    drops = [keep_every_layer(part) for part in _parts(config)]
    for name, value in vars(config).items():
        if name.endswith("layerdrop") and value:
            drops.append(True)
            setattr(config, name, 0.0)
    return any(drops)
