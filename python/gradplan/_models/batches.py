"""Makes up batches for a Hugging Face model, from its config."""

import inspect
from typing import Any

import torch
from torch import nn

from gradplan._models import USUAL_SEQ_LEN, BadInput
from gradplan._models.media import Inputs, Medium, find_media, image_shape, on_meta, setting

_SOUND_SAMPLES = 16000
_TEXT_IN_TRIAL = 8


class Batches:
    def __init__(self, model: Any, seq_len: int | None) -> None:
        self._model, self._config = model, model.config
        self._takes = inspect.signature(model.forward).parameters
        self._text = self._config.get_text_config()
        self.caveats: list[str] = []
        media = self._find_media()
        length = self._choose_length(seq_len, media)
        self._sample = self._make_sample(length, media)
        self.length = length if self._sample.keys() & {"input_ids", "labels"} else None
        if seq_len and not self._sample.keys() & {"input_ids", "labels", "decoder_input_ids"}:
            self.caveats.append("--seq-len has no effect, as the model reads no text.")

    def make(self, rows: int) -> Inputs:
        return on_meta(self._sample, rows)

    def _find_media(self) -> list[Medium]:
        if self._model.main_input_name != "input_ids" or self._contrasts():
            return []

        def run(media: list[Medium]) -> None:
            length = _TEXT_IN_TRIAL + sum(medium.length for medium in media)
            self._model(**on_meta(self._make_sample(length, media), 1))

        media, refusals = find_media(self._model, run)
        self.caveats += [
            f"The batch has no {kind}, since the model refused the usual layouts ({reason}). So "
            "the parameters for it only seem unused. To include it, plan as file.py:function."
            for kind, reason in refusals.items()
        ]
        return media

    def _contrasts(self) -> bool:
        return "pixel_values" in self._takes and "return_loss" in self._takes

    def _choose_length(self, asked: int | None, media: list[Medium]) -> int:
        taken = sum(medium.length for medium in media)
        limit = setting(self._text, "max_target_positions", "max_position_embeddings", default=0)
        if asked is None:
            return min(taken + USUAL_SEQ_LEN, limit) if limit > taken else taken + USUAL_SEQ_LEN
        if asked <= taken:
            raise BadInput(f"--seq-len {asked} leaves no room for text: the media take {taken}")
        if 0 < limit < asked:
            if self._has_position_table(limit):
                raise BadInput(f"--seq-len {asked} is more than the model's {limit} positions")
            self.caveats.append(f"--seq-len {asked} is beyond the {limit} that the config names.")
        return asked

    def _has_position_table(self, limit: int) -> bool:
        words = self._model.get_input_embeddings()
        return any(
            isinstance(module, nn.Embedding)
            and module is not words
            and limit <= module.num_embeddings <= limit + 2
            for module in self._model.modules()
        )

    def _blank(self, name: str) -> torch.Tensor:
        return torch.empty(1, *self._shape(name), dtype=self._model.dtype, device="meta")

    def _shape(self, name: str) -> list[int]:
        if name == "pixel_values":
            return image_shape(self._config)
        if name == "input_features" and hasattr(self._config, "max_source_positions"):
            bins = setting(self._config, "num_mel_bins", default=80)
            return [bins, 2 * self._config.max_source_positions]
        if name == "input_values":
            return [_SOUND_SAMPLES]
        raise BadInput(f"cannot make up a batch of '{name}'; plan this model as file.py:function")

    def _tokens(self, length: int, media: list[Medium]) -> torch.Tensor:
        """The media's tokens, then ordinary words, then the end of the text."""
        word = setting(self._text, "vocab_size", default=2) // 2
        marks = [medium.token for medium in media for _ in range(medium.length)]
        ids = torch.full((1, length), word)
        ids[0, : len(marks)] = torch.tensor(marks)
        if isinstance(end := getattr(self._text, "eos_token_id", None), int):
            ids[0, -1] = end
        return ids

    def _make_sample(self, length: int, media: list[Medium]) -> Inputs:
        tokens, main = self._tokens(length, media), self._model.main_input_name
        sample = {main: tokens if main == "input_ids" else self._blank(main)}
        if self._contrasts():
            sample["pixel_values"] = self._blank("pixel_values")
        if (
            "input_ids" in self._takes
            and self._takes["input_ids"].default is inspect.Parameter.empty
        ):
            sample["input_ids"] = tokens
        for medium in media:
            sample |= medium.inputs
            for name in "token_type_ids", "mm_token_type_ids":
                if medium.is_image and medium.token and name in self._takes:
                    sample[name] = (tokens == medium.token).long()
            if "feature_attention_mask" in medium.inputs:
                sample["attention_mask"] = torch.ones_like(tokens)
        generates = ("LM", "LMHeadModel", "ConditionalGeneration")
        if "labels" in self._takes and type(self._model).__name__.endswith(generates):
            sample["labels"] = tokens
        elif self._config.is_encoder_decoder and "decoder_input_ids" in self._takes:
            sample["decoder_input_ids"] = tokens
        return sample
