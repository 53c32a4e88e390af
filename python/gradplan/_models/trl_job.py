"""Traces the loss of one of TRL's trainers, which builds its models and its batch itself."""

import contextlib
import copy
import functools
import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from gradplan._models import BadInput, Recipe, build, configs, limits, summary
from gradplan._models.blame import blaming
from gradplan._models.meta import autocast_on_meta, replacing, with_values
from gradplan._models.stand_ins import adapt_as_peft_would
from gradplan._models.step import seed, trace_step
from gradplan._models.trainer_file import on_no_device, trl_class

_MOST_LENGTH, _MOST_TOKENS = 2**20, 2**24
"""The trainer tokenizes the samples and collates the batch for real."""
_MOST_LOGITS = 2**40
"""Its head takes a few operators for each tile of them."""


def _tokenizer() -> Any:
    tokenizers = configs.require("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "x": 1}, "x"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    fast = configs.require("transformers").PreTrainedTokenizerFast
    return fast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def _samples(trainer: str, length: int, packs: bool) -> list[dict[str, Any]]:
    """The dearest that the length allows: the loss covers every token, and a batch has padding."""

    def text(tokens: int) -> str:
        return " x" * (tokens - 1)  # The trainer ends it.

    if trainer == "sft":
        lengths = [length // 2, length - length // 2] * 2 if packs else [length, length - 1]
        return [{"text": text(n)} for n in lengths]
    if trainer == "kto":
        return [
            {"prompt": "x", "completion": text(length - 1 - i), "label": i == 0} for i in (0, 1)
        ]
    return [{"prompt": "x", "chosen": text(length - 1), "rejected": text(length - 2)}] * 2


def _with_references(_trainer: Any, samples: Any, *_: object) -> Any:
    """Stands for the pass that precomputes them, which takes less memory than a step."""
    is_paired = "chosen" in samples.column_names
    for kind in ("chosen_", "rejected_") if is_paired else ("", "KL_"):
        samples = samples.add_column(f"ref_{kind}logps", [0.0] * len(samples))
    return samples


class _Launch:
    """A Triton kernel allocates nothing."""

    def __getitem__(self, _grid: object) -> Any:
        return lambda *_, **__: None


@contextlib.contextmanager
def _head_as_on_a_gpu() -> Iterator[None]:
    """Anywhere else, TRL's head makes float32 copies of each tile of logits."""
    head, utils = map(configs.require, ["trl.kernels.chunked_logprob", "trl.trainer.utils"])
    on_gpu = {"_use_triton": lambda _: True}
    kernels = {"_forward_kernel": _Launch(), "_backward_kernel": _Launch()}
    add_product = {"_addmm_fp32": lambda total, a, b: torch.ops.aten.mm(a, b)}
    with replacing(head, **on_gpu, **kernels, **add_product), replacing(utils, **on_gpu):
        yield


def _under_autocast(model: Any, dtype: str) -> None:
    """As accelerate prepares a model. The trainer's own arithmetic stays outside."""
    to_float32 = configs.require("accelerate.utils").convert_outputs_to_fp32
    model.forward = to_float32(torch.autocast("meta", getattr(torch, dtype))(model.forward))


class TrlJob:
    def __init__(self, name: str, config: Any, recipe: Recipe) -> None:
        assert recipe.trainer is not None
        if recipe.seq_len is None:
            raise BadInput("max_length is not set, so give the longest sample with --seq-len")
        limits.require_at_most("the length under TRL", recipe.seq_len, _MOST_LENGTH)
        images = ["images"] if configs.has_vision(config) else []
        self.recipe = replace(recipe, unmodelled=(*recipe.unmodelled, *images))
        self._config, self._drops_layers = config, False
        self._class = trl_class(recipe.trainer, "Trainer")
        self._lora = build.lora_config(recipe) if recipe.lora_rank else None
        samples = _samples(recipe.trainer, recipe.seq_len, recipe.arguments.get("packing", False))
        config.architectures = [configs.choose_class(config, None).__name__]
        seed()
        with blaming(self._class.__name__), autocast_on_meta(), self._starting() as alone:
            arguments = trl_class(recipe.trainer, "Config")(**self._arguments(), **alone)
            arguments.mixed_precision = "no"  # accelerate would look for a GPU.
            self._trainer = self._class(
                name,
                args=arguments,
                train_dataset=configs.require("datasets").Dataset.from_list(samples),
                processing_class=_tokenizer(),
                peft_config=self._lora,
            )
            self._prepare()

    def _arguments(self) -> dict[str, Any]:
        recipe = self.recipe
        return recipe.arguments | {
            "per_device_train_batch_size": 2,
            "max_length": recipe.seq_len,
            "bf16": recipe.autocast == "bfloat16",
            "fp16": recipe.autocast == "float16",
            "gradient_checkpointing": recipe.checkpointing != "off",
            "gradient_checkpointing_kwargs": {"use_reentrant": recipe.checkpointing == "reentrant"},
        }

    @contextlib.contextmanager
    def _starting(self) -> Iterator[dict[str, Any]]:
        """The trainer loads no weights, and tells nobody that it has started."""
        transformers, datasets = configs.require("transformers"), configs.require("datasets")
        with contextlib.ExitStack() as stack:
            if not datasets.are_progress_bars_disabled():
                datasets.disable_progress_bars()
                stack.callback(datasets.enable_progress_bars)
            load = classmethod(functools.partial(TrlJob._load, self))
            stack.enter_context(replacing(transformers.PreTrainedModel, from_pretrained=load))
            stack.enter_context(
                replacing(transformers.TrainingArguments, place_model_on_device=False)
            )
            ours = SimpleNamespace(from_pretrained=lambda *_, **__: self._config)
            stack.enter_context(replacing(configs.require("trl.trainer.utils"), AutoConfig=ours))
            if self.recipe.arguments.get("precompute_ref_log_probs"):
                stack.enter_context(replacing(self._class, _precompute_ref_logps=_with_references))
                stack.enter_context(replacing(sys.modules[self._class.__module__], hash_module=id))
            hub = configs.require("huggingface_hub.constants")
            stack.enter_context(replacing(hub, HF_HUB_DISABLE_TELEMETRY=True))
            stack.enter_context(build.adding_adapters() if self._lora else contextlib.nullcontext())
            yield stack.enter_context(on_no_device())

    def _load(self, model_class: Any, *_: object, config: Any = None, **__: object) -> Any:
        config = config or copy.deepcopy(self._config)
        self._drops_layers = configs.keep_every_layer(config)
        model = build.empty_model(model_class, config, self.recipe)
        build.freeze_base(model, self.recipe)
        if self._lora:
            build.check_targets(model, self._lora)
        return model

    def _prepare(self) -> None:
        """What the trainer does as it begins to train."""
        self._reference = [m for m in [getattr(self._trainer, "ref_model", None)] if m is not None]
        build.checkpoint(self._trainer.model.train(), self.recipe)
        if self.recipe.autocast:
            adapt_as_peft_would(self._trainer.model)
            for model in self._trainer.model, *self._reference:
                _under_autocast(model, self.recipe.autocast)

    def trace(self, recipe: Recipe) -> bytes:
        trainer, rows, length = self._trainer, recipe.batch_size or 1, recipe.seq_len or 1
        if rows < recipe.least_batch:
            raise BadInput(f"{self._class.__name__} needs a batch of {recipe.least_batch} or more")
        padded = max(length, getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1)
        limits.require_at_most("the number of tokens in a batch", rows * padded, _MOST_TOKENS)
        logits = rows * padded * self._config.get_text_config().vocab_size
        limits.require_at_most("the number of logits in a batch", logits, _MOST_LOGITS)
        samples = list(itertools.islice(itertools.cycle(trainer.train_dataset), rows))
        with blaming(self._class.__name__):
            collated = trainer.data_collator(samples)
        batch = {
            name: with_values(value) if isinstance(value, torch.Tensor) else value
            for name, value in collated.items()
        }
        loop = f"TRL {configs.require('trl').__version__}'s {self._class.__name__}"
        loop += " with a reference model" if self._reference else ""
        loss = "on the scores" if recipe.trainer == "reward" else "with the head in chunks"
        settings = summary.settings_of(trainer.model, self.recipe, loop, rows, loss)
        assumptions = [
            "Each batch is text of the full length, with a loss on every token.",
            *summary.caveats_of(trainer.model, self._drops_layers),
        ]
        head = contextlib.nullcontext() if recipe.is_for_cpu else _head_as_on_a_gpu()
        with on_no_device(), head, build.running_adapters():
            configs.require("accelerate").Accelerator(cpu=True)
            return trace_step(
                trainer.model,
                lambda: trainer.compute_loss(trainer.model, batch),
                replace(recipe, autocast=None),
                assumptions,
                settings,
                self._reference,
            )
