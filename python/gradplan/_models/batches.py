"""Makes up a batch for a Hugging Face model, from its config."""

import inspect
from typing import Any

import torch

from gradplan._models import BadInput, Recipe

_SAMPLES = 16000


def _first(config: Any, *names: str, default: Any) -> Any:
    return next((value for name in names if (value := getattr(config, name, None))), default)


def _shape(name: str, config: Any, length: int) -> list[int]:
    if name == "pixel_values":
        vision = getattr(config, "vision_config", config)
        size = _first(vision, "image_size", default=224)
        sides = [size, size] if isinstance(size, int) else list(size)
        return [_first(vision, "num_channels", default=3), *sides]
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return [_first(config, "num_mel_bins", default=80), 2 * config.max_source_positions]
    if name == "input_values":
        return [_SAMPLES]
    if name == "input_ids":
        return [length]
    raise BadInput(f"cannot make up a batch of '{name}'; plan this model as file.py:function")


def make_batch(model: Any, recipe: Recipe) -> dict[str, torch.Tensor]:
    config, rows, kind = model.config, recipe.batch_size, type(model).__name__
    limits = "max_target_positions", "max_position_embeddings"
    longest = _first(config.get_text_config(), *limits, default=0)
    length = min(recipe.seq_len, longest) if longest > 0 else recipe.seq_len
    takes = inspect.signature(model.forward).parameters

    main = model.main_input_name
    dtype = torch.long if main == "input_ids" else model.dtype
    batch = {main: torch.zeros(rows, *_shape(main, config, length), dtype=dtype)}
    if "pixel_values" in takes and "return_loss" in takes:  # It contrasts text with images.
        batch["pixel_values"] = torch.zeros(
            rows, *_shape("pixel_values", config, 0), dtype=model.dtype
        )
    tokens = torch.zeros(rows, length, dtype=torch.long)
    if "labels" in takes and kind.endswith(("LM", "LMHeadModel", "ConditionalGeneration")):
        batch["labels"] = tokens
    elif config.is_encoder_decoder and "decoder_input_ids" in takes:
        batch["decoder_input_ids"] = tokens
    return batch


def describe(batch: dict[str, torch.Tensor]) -> str:
    return ", ".join(f"{name} of {list(tensor.shape)}" for name, tensor in batch.items())
