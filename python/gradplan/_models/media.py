"""Makes up an image and a sound for a model that reads them beside its text.

Each family has its own layout for them, so the usual ones are tried until the model takes one.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradplan._models.guesses import Guesses
from gradplan._models.known import with_values

Inputs = dict[str, torch.Tensor]

_PATCHES_A_SIDE = 32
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
    """A batch of one sample's inputs. Only whole numbers keep their values."""
    batch = {name: t.repeat(rows, *[1] * (t.dim() - 1)) for name, t in inputs.items()}
    return {name: t if t.is_meta else with_values(t) for name, t in batch.items()}


def _blank(model: Any, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=model.dtype, device="meta")


def _images(model: Any, takes: Any) -> Iterator[Inputs]:
    vision, (channels, *sides) = model.config.vision_config, image_shape(model.config)
    if "image_grid_thw" in takes:  # It takes any size, as a list of patches.
        patch = channels * setting(vision, "temporal_patch_size", default=1) * vision.patch_size**2
        yield {
            "pixel_values": _blank(model, _PATCHES_A_SIDE**2, patch),
            "image_grid_thw": torch.tensor([[1, _PATCHES_A_SIDE, _PATCHES_A_SIDE]]),
        }
    sizes = {"image_sizes": torch.tensor([sides])} if "image_sizes" in takes else {}
    for tiles in [], [1], [2], [3], [5]:
        yield {"pixel_values": _blank(model, 1, *tiles, channels, *sides), **sizes}


def _sounds(model: Any, takes: Any) -> Iterator[Inputs]:
    audio = model.config.audio_config
    bins = setting(audio, "num_mel_bins", "input_feat_size", "input_dim", default=128)
    frames = 2 * setting(audio, "max_source_positions", default=_FRAMES // 2)
    masks = [name for name in ("feature_attention_mask", "input_features_mask") if name in takes]
    for shape in (bins, frames), (frames, bins):
        present = {name: torch.ones(1, frames, dtype=torch.long) for name in masks}
        yield {"input_features": _blank(model, 1, *shape), **present}


def _length(model: Any, encoder: str, inputs: Inputs) -> int:
    """How many tokens its features take the place of."""
    encode = getattr(model, encoder, None) or getattr(model.base_model, encoder, None)
    if encode is None:  # The model makes room for them itself.
        return 1
    output = encode(**on_meta(inputs, 1))
    features = getattr(output, "pooler_output", output)
    parts = features if isinstance(features, list | tuple) else [features]
    return sum(part.numel() // part.size(-1) for part in parts)


def find_media(model: Any, run: Callable[[list[Medium]], object]) -> tuple[list[Medium], list[str]]:
    """Those with which `run` does not raise, and the kinds for which none was found."""
    takes = inspect.signature(model.forward).parameters
    found: list[Medium] = []
    missing = []
    for kind, part, layouts in ("image", "vision", _images), ("audio", "audio", _sounds):
        if not getattr(model.config, f"{part}_config", None):
            continue
        token = setting(model.config, f"{kind}_token_id", f"{kind}_token_index")
        for inputs in layouts(model, takes):
            try:
                with torch.no_grad(), Guesses():
                    length = _length(model, f"get_{kind}_features", inputs) if token else 0
                    medium = Medium(inputs, token, length, kind == "image")
                    run([*found, medium])
            except Exception:  # A model may refuse a layout in any way.
                continue
            if inputs.keys() <= takes.keys():
                found.append(medium)
                break
        else:
            missing.append(kind)
    return found, missing
