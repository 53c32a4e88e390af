"""Makes up an image and a sound for a model that reads them beside its text.

Each family has its own layout for them, so the usual ones are tried until the model takes one.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradplan._models.blame import reason_of
from gradplan._models.guesses import Guesses
from gradplan._models.meta import LARGEST_KNOWN_BYTES, keeping_constants, with_values

Inputs = dict[str, torch.Tensor]

_PATCHES_A_SIDE = 32
_SOFT_TOKENS_A_SIDE = 16
_FRAMES = 3000


@dataclass(frozen=True)
class Medium:
    """For one sample."""

    inputs: Inputs
    token: int | None
    """What stands for it in the text, `length` times."""
    length: int
    is_image: bool


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these that the config has."""
    return next((value for name in names if (value := getattr(config, name, None))), default)


def image_shape(config: Any) -> list[int]:
    vision = getattr(config, "vision_config", config)
    size = setting(vision, "image_size", default=224)
    sides = [size, size] if isinstance(size, int) else list(size)
    return [setting(vision, "num_channels", "in_channels", default=3), *sides]


def on_meta(inputs: Inputs, rows: int) -> Inputs:
    """A batch of one sample's inputs. Those on the CPU keep their values, if they are small."""
    batch = {}
    for name, sample in inputs.items():
        repeats = rows, *[1] * (sample.dim() - 1)
        is_known = not sample.is_meta and rows * sample.nbytes <= LARGEST_KNOWN_BYTES
        tensor = (sample if is_known else sample.to("meta")).repeat(repeats)
        batch[name] = with_values(tensor) if is_known else tensor
    return batch


def _filled(model: Any, *shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=model.dtype)  # Some models take zeros for padding.


def _images(model: Any, takes: Any) -> Iterator[Inputs]:
    vision, (channels, *sides) = model.config.vision_config, image_shape(model.config)
    if "image_grid_thw" in takes:  # It takes any size, as a list of patches.
        patch = channels * setting(vision, "temporal_patch_size", default=1) * vision.patch_size**2
        yield {
            "pixel_values": _filled(model, _PATCHES_A_SIDE**2, patch),
            "image_grid_thw": torch.tensor([[1, _PATCHES_A_SIDE, _PATCHES_A_SIDE]]),
        }
    if "image_position_ids" in takes:  # A list of patches too, which are pooled in squares.
        side = _SOFT_TOKENS_A_SIDE * setting(vision, "pooling_kernel_size", default=1)
        yield {
            "pixel_values": _filled(model, 1, side**2, channels * vision.patch_size**2),
            "image_position_ids": torch.cartesian_prod(*[torch.arange(side)] * 2)[None],
        }
    if "aspect_ratio_ids" in takes:
        yield {
            "pixel_values": _filled(model, 1, 1, vision.max_num_tiles, channels, *sides),
            "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
            "aspect_ratio_mask": torch.ones(1, 1, vision.max_num_tiles, dtype=torch.long),
        }
    for tiles in [], [1], [2], [3], [5]:
        pixels = {"pixel_values": _filled(model, 1, *tiles, channels, *sides)}
        yield pixels
        if "image_sizes" in takes:
            yield pixels | {"image_sizes": torch.tensor([sides])}


def _sounds(model: Any, takes: Any) -> Iterator[Inputs]:
    audio = model.config.audio_config
    bins = setting(audio, "num_mel_bins", "input_feat_size", "input_dim", default=128)
    frames = 2 * setting(audio, "max_source_positions", default=_FRAMES // 2)
    masks = [name for name in ("feature_attention_mask", "input_features_mask") if name in takes]
    for shape in (bins, frames), (frames, bins):
        present = {name: torch.ones(1, frames, dtype=torch.long) for name in masks}
        yield {"input_features": _filled(model, 1, *shape), **present}


def _length(model: Any, encoder: str, inputs: Inputs) -> int:
    """How many tokens its features take the place of."""
    encode = getattr(model, encoder, None) or getattr(model.base_model, encoder, None)
    if encode is None:  # An encoder like Whisper's pools its positions in pairs.
        audio = model.config.audio_config if "input_features" in inputs else None
        return int(setting(audio, "max_source_positions", default=2)) // 2
    output = encode(**on_meta(inputs, 1))
    features = getattr(output, "pooler_output", output)
    parts = features if isinstance(features, list | tuple) else [features]
    return sum(part.numel() // part.size(-1) for part in parts)


def find_media(
    model: Any, run: Callable[[list[Medium]], object]
) -> tuple[list[Medium], dict[str, str]]:
    """Those with which `run` does not raise, and for each kind with none, the first refusal."""
    takes = inspect.signature(model.forward).parameters
    found: list[Medium] = []
    refusals: dict[str, str] = {}
    for kind, part, layouts in ("image", "vision", _images), ("audio", "audio", _sounds):
        if not getattr(model.config, f"{part}_config", None):
            continue
        token = setting(model.config, f"{kind}_token_id", f"{kind}_token_index")
        for inputs in layouts(model, takes):
            if not inputs.keys() <= takes.keys():
                refusals.setdefault(kind, f"it has no argument {next(iter(inputs))}")
                continue
            try:
                with torch.no_grad(), keeping_constants(), Guesses():
                    length = _length(model, f"get_{kind}_features", inputs) if token else 0
                    medium = Medium(inputs, token, length, kind == "image")
                    run([*found, medium])
            except Exception as error:  # A model may refuse a layout in any way.
                refusals.setdefault(kind, reason_of(error))
                continue
            refusals.pop(kind, None)
            found.append(medium)
            break
    return found, refusals
