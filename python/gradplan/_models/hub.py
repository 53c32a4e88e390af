"""A Hugging Face model, built from its config on the meta device."""

import importlib
import warnings
from pathlib import Path
from typing import Any

import torch

from gradplan._models import BadInput, Recipe
from gradplan._models.batches import describe, make_batch
from gradplan._models.step import blaming, seed, trace_step
from gradplan._module.outputs import find_tensors

# For a config that names no class. A decoder is in the mapping for masked language models only if
# it is an encoder as well.
_TASKS = [
    "SPEECH_SEQ_2_SEQ",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
]


def _import(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise BadInput(f"this needs {error.name}; run `pip install {error.name}`") from None


def _load_config(transformers: Any, name: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        problem = f"cannot read the config of '{name}'"
        if not Path(name).exists():
            problem = f"there is no file or folder '{name}', and the hub gave no config for it"
        raise BadInput(f"{problem}: {str(error).strip().partition(chr(10))[0]}") from None


def _choose_class(transformers: Any, config: Any, wanted: str | None) -> Any:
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


def _fill_in_tokens(config: Any) -> None:
    """A trainer takes these from its tokenizer. Their values change nothing in a trace."""
    for name in "pad_token_id", "decoder_start_token_id":
        if getattr(config, name, None) is None:
            setattr(config, name, 0)


def _adapt(model: Any, recipe: Recipe) -> Any:
    """In the order that Trainer's users take, in which peft sees the checkpoints."""
    if recipe.checkpointing != "off":
        enable = getattr(model, "activation_checkpointing_enable", None)
        enable = enable or model.gradient_checkpointing_enable
        enable({"use_reentrant": recipe.checkpointing == "reentrant"})
    if recipe.lora_rank is None:
        return model
    peft = _import("peft")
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


def _keep_every_layer(config: Any) -> bool:
    """Returns whether the model would have skipped some at random."""
    parts = [getattr(config, name, None) for name in config.sub_configs]
    drops = [_keep_every_layer(part) for part in parts if part is not None]
    for name, value in vars(config).items():
        if name.endswith("layerdrop") and value:
            drops.append(True)
            setattr(config, name, 0.0)
    return any(drops)


def _caveats(model: Any, config: Any, batch: dict[str, torch.Tensor]) -> list[str]:
    names = " ".join(name for name, _ in model.named_parameters())
    senses = [name for name in ("vision_config", "audio_config") if getattr(config, name, None)]
    caveats = {
        "Routing depends on data; the plan takes every expert as used.": "experts" in names,
        "The batch is text only. For images or sound, plan the model as file.py:function.": (
            senses and batch.keys() <= {"input_ids", "labels", "decoder_input_ids"}
        ),
        "The weights are not quantized, though the config says that they are.": getattr(
            config, "quantization_config", None
        ),
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def _loss(output: Any) -> Any:
    loss = getattr(output, "loss", None)
    return sum((t.sum() for t in find_tensors(output)), torch.zeros(())) if loss is None else loss


def trace(name: str, recipe: Recipe) -> bytes:
    transformers = _import("transformers")
    transformers.logging.set_verbosity_error()
    config = _load_config(transformers, name)
    model_class = _choose_class(transformers, config, recipe.model_class)
    config.get_text_config().use_cache = False
    dtype = getattr(torch, recipe.dtype) if recipe.dtype else config.dtype or torch.float32
    drops_layers = _keep_every_layer(config)
    seed()
    with blaming(f"building {model_class.__name__}"), torch.device("meta"):
        # Some models make a parameter in a way that ignores the default device.
        base = model_class._from_config(config, dtype=dtype).to("meta")
        batch = make_batch(base, recipe)
        _fill_in_tokens(base.config)
        model = _adapt(base, recipe).train()

    def step() -> Any:
        return sum(_loss(model(**batch)) for _ in range(recipe.forwards))

    assumptions = [
        f"{model_class.__name__} takes {describe(batch)}.",
        *_caveats(model, config, batch),
    ]
    if drops_layers:
        assumptions.append(
            "LayerDrop skips no layer. Where it does, DDP needs find_unused_parameters."
        )
    try:
        return trace_step(model, step, recipe, assumptions)
    except BadInput as error:
        hint = "For real weights or a batch of your own, plan it as file.py:function."
        raise BadInput(f"{str(error).removesuffix('.')}. {hint}") from None
