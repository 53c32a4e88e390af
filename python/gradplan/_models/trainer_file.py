"""Reads a trainer's arguments, as TRL's command line does, into the options that they stand for."""

import argparse
import contextlib
import dataclasses
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradplan._models import TRL_TRAINERS, BadInput, Recipe
from gradplan._models.blame import blaming, reason_of
from gradplan._models.configs import require
from gradplan._models.trainer_keys import (
    ALIASES,
    HARMLESS,
    OPTIMIZERS,
    PASSED_ON,
    PEFT_KEYS,
    SOURCES,
)

_LARGEST_BYTES = 2**20
_CLASS_NAMES = {"sft": "SFT", "dpo": "DPO", "kto": "KTO", "reward": "Reward"}
_MODELLED = {*PASSED_ON, *PEFT_KEYS, *(key for keys in SOURCES.values() for key in keys)}
_OF_GENERATION = {"num_generations", "use_vllm", "reward_funcs", "temperature", "max_new_tokens"}
# With any of these, accelerate would join a launcher's other ranks, or follow its settings.
_OF_LAUNCHER = re.compile(r"ACCELERATE_.*|(.*_)?(WORLD_SIZE|RANK)|PMI_SIZE")


@dataclass(frozen=True)
class TrainerJob:
    model: str | None
    options: dict[str, Any]
    """What the file sets, by the names of the command line."""
    usual: dict[str, Any]
    """What the library takes for the rest."""


def trl_class(trainer: str, role: str) -> Any:
    """Its `Config` or its `Trainer`."""
    with warnings.catch_warnings(action="ignore"):
        return getattr(require("trl"), _CLASS_NAMES[trainer] + role)


@contextlib.contextmanager
def on_no_device() -> Iterator[dict[str, Any]]:
    """Gives the arguments with which a trainer starts alone, and leaves nothing behind."""
    outside = {name: os.environ.pop(name) for name in [*os.environ] if _OF_LAUNCHER.fullmatch(name)}
    os.environ["ACCELERATE_TORCH_DEVICE"] = "meta"
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            yield {"output_dir": folder, "use_cpu": True, "report_to": "none", "log_level": "error"}
    finally:
        del os.environ["ACCELERATE_TORCH_DEVICE"]
        os.environ.update(outside)
        require("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)


def _is_small(root: Any) -> bool:
    """Whether a YAML node is within the limit with its aliases written out."""
    nodes, size = [root], 0
    while nodes and size <= _LARGEST_BYTES:
        node = nodes.pop()
        parts = getattr(node, "value", node) or ()  # A mapping's parts are pairs of nodes.
        size += len(parts)
        nodes += () if isinstance(parts, str) else parts
    return size <= _LARGEST_BYTES


def _read(path: str) -> dict[str, Any]:
    yaml = require("yaml")
    with Path(path).open("rb") as file:
        content = file.read(_LARGEST_BYTES + 1)
    try:
        if len(content) > _LARGEST_BYTES or not _is_small(yaml.compose(content, yaml.SafeLoader)):
            raise BadInput(
                f"{path} is larger than the limit of 1 MiB, counting what aliases repeat"
            )
        keys = yaml.safe_load(content)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"{path} is not YAML or JSON: {reason_of(error)}") from None
    if not isinstance(keys, dict) or not all(isinstance(key, str) for key in keys):
        raise BadInput(f"{path} must map the names of a trainer's arguments to their values")
    return keys


def _fields(*classes: Any) -> dict[str, Any]:
    return {field.name: field for each in classes for field in dataclasses.fields(each)}


def _guess_trainer(path: str, keys: dict[str, Any]) -> str:
    """TRL's files do not say. It is the trainer that knows most keys, or that the names mention."""
    if keys.keys() & _OF_GENERATION:
        raise BadInput(f"{path} is for a trainer that generates, as GRPO does; gradplan plans none")
    if "block_size" in keys:  # As in transformers' example scripts.
        return "hf"
    if "model_name_or_path" not in keys and "use_peft" not in keys:
        plain = _fields(require("transformers").TrainingArguments)
        if all(key in plain or key.startswith("_") for key in keys):
            return "hf"
    names = re.findall("[a-z]+", f"{Path(path).name} {keys.get('output_dir')}".lower())

    def evidence(trainer: str) -> tuple[int, bool, bool]:
        known = _fields(trl_class(trainer, "Config"))
        losses = known["loss_type"].metadata["help"] if "loss_type" in known else ""
        loss = re.findall(r"\w+", str(keys.get("loss_type")))[:1]
        return len(keys.keys() & known), any(f"'{x}'" in losses for x in loss), trainer in names

    return max(TRL_TRAINERS, key=evidence)


def _typed(classes: list[Any], keys: dict[str, Any]) -> dict[str, Any]:
    """As the libraries' own parser converts them, which makes a number of the text `1e-4`."""
    parser = require("transformers").HfArgumentParser(classes, exit_on_error=False)
    known = {key: value for key, value in keys.items() if key in _fields(*classes)}
    parser.set_defaults(**known)
    try:
        values = vars(parser.parse_args([]))
    except argparse.ArgumentError as error:
        raise BadInput(re.sub(r"^argument --(\w+)[^:]*", r"\1", str(error))) from None
    return keys | {key: values[key] for key in known}


def _expect(values: dict[str, Any], key: str, kind: type) -> Any:
    value = values.get(key)
    is_out_of_range = isinstance(value, int) and not 0 < value < 2**31
    if value is not None and (type(value) is not kind or is_out_of_range):
        wanted = {int: "a positive whole number below 2**31", str: "a text", dict: "a mapping"}
        raise BadInput(f"{key} must be {wanted[kind]}")
    return value


def _of_trainer(values: dict[str, Any], unmodelled: list[str]) -> dict[str, Any]:
    how = _expect(values, "gradient_checkpointing_kwargs", dict) or {}
    unmodelled += [f"checkpointing's {key}" for key in ("offload", "selective") if how.get(key)]
    kind = "reentrant" if how.get("use_reentrant") else "non-reentrant"
    optimizer = values["optim"].value
    if optimizer not in OPTIMIZERS or optimizer.startswith("paged"):
        unmodelled.append("paging" if optimizer in OPTIMIZERS else f"optim={optimizer}")
    nodes = _expect(values, "nnodes", int) or 1
    each = values.get("nproc_per_node")
    return {
        "batch_size": _expect(values, "per_device_train_batch_size", int),
        "grad_accum": _expect(values, "gradient_accumulation_steps", int),
        "seq_len": _expect(values, "max_length", int),
        "autocast": "bfloat16" if values["bf16"] else "float16" if values["fp16"] else None,
        "checkpointing": kind if values["gradient_checkpointing"] else "off",
        "checkpoint_every": _expect(how, "every_n_layers", int) or 1,
        "optimizer": OPTIMIZERS.get(optimizer, "adamw-fused"),
        "ranks": _expect(values, "num_processes", int)
        or (each * nodes if type(each) is int else None),
        "bucket_cap_mb": _expect(values, "ddp_bucket_cap_mb", int),
    }


def _of_model(values: dict[str, Any], unmodelled: list[str]) -> dict[str, Any]:
    attention, dtype = _expect(values, "attn_implementation", str), _expect(values, "dtype", str)
    if dtype not in (None, "auto", "float32", "bfloat16", "float16"):
        raise BadInput("dtype must be auto, float32, bfloat16 or float16")
    if attention not in (None, "sdpa", "eager"):
        unmodelled += [] if "flash" in attention else [f"attn_implementation={attention}"]
        attention = "flash"
    targets = values.get("lora_target_modules", Recipe.lora_targets) or []
    quantize = (
        "nf4" if values.get("load_in_4bit") else "int8" if values.get("load_in_8bit") else None
    )
    return {
        "dtype": None if dtype == "auto" else dtype,
        "attention": attention,
        "lora_rank": _expect(values, "lora_r", int) if values.get("use_peft") else None,
        "lora_targets": targets if isinstance(targets, str) else ",".join(targets),
        "lora_dropout": values.get("lora_dropout", 0),
        "quantize": quantize,
        "double_quant": bool(values.get("use_bnb_nested_quant")),
        "peft_arguments": {name: values[key] for key, name in PEFT_KEYS.items() if key in values},
    }


def _with_defaults(trainer: str, keys: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """The keys with their types, all that the library would take for them, and its defaults."""
    is_trl = trainer in TRL_TRAINERS
    config = trl_class(trainer, "Config") if is_trl else require("transformers").TrainingArguments
    model = [require("trl").ModelConfig] if is_trl or keys.get("use_peft") else []
    keys = _typed([config, *model], keys)
    with on_no_device() as alone:
        passed = {key: keys[key] for key in keys.keys() & _fields(config) & _MODELLED}
        untouched = config(**alone)
        usual, as_saved = vars(untouched), untouched.to_dict()
        settled = vars(config(**passed, **alone))
    of_model = vars(model[0]()) if model else {}
    if not is_trl:  # The script loads the model itself.
        of_model.pop("dtype", None)
    values = of_model | usual | keys | {key: settled[key] for key in _MODELLED & settled.keys()}
    return keys, values, usual | as_saved


def load(path: str | None, trainer: str | None) -> TrainerJob:
    """Without a file, it has the trainer's defaults."""
    keys = _read(path) if path else {}
    chosen_trainer = trainer
    trainer = trainer or _guess_trainer(path or "", keys)
    try:
        with blaming("the trainer"):
            return _translate(trainer, keys, is_guess=chosen_trainer is None)
    except BadInput as error:
        raise BadInput(f"{path or trainer}: {error}") from None


def _translate(trainer: str, keys: dict[str, Any], is_guess: bool) -> TrainerJob:
    is_trl = trainer in TRL_TRAINERS
    if not is_trl:  # Scripts have their own names for these. TRL would ignore them.
        keys = {ALIASES.get(key, key): value for key, value in keys.items()}
    keys, values, usual = _with_defaults(trainer, keys)
    loading = _expect(values, "model_init_kwargs", dict) or {}
    unmodelled = []
    for key, value in loading.items():
        if key in ("dtype", "attn_implementation"):
            keys[key] = values[key] = value
        else:
            unmodelled.append(f"model_init_kwargs.{key}")
    all_options = _of_trainer(values, unmodelled) | _of_model(values, unmodelled)
    if not is_trl and keys.pop("use_liger_kernel", False):
        all_options["loss"] = "fused"
        unmodelled.append("Liger's other kernels")
    unmodelled += [
        f"{key} (TRL now reads only {ALIASES[key]})" if key in ALIASES else key
        for key, value in keys.items()
        if key not in _MODELLED
        and not HARMLESS.fullmatch(key)
        and value
        and value != usual.get(key)
    ]
    own = _fields(trl_class(trainer, "Config")) if is_trl else usual
    all_options["arguments"] = {key: keys[key] for key in PASSED_ON if key in keys and key in own}
    unmodelled += [key for key in PASSED_ON if keys.get(key) and key not in own]
    all_options |= {"unmodelled": tuple(unmodelled), "trainer": trainer}
    chosen = {name for name, sources in SOURCES.items() if not keys.keys().isdisjoint(sources)}
    chosen |= {"loss"} if is_guess else {"loss", "trainer"}
    return TrainerJob(
        _expect(keys, "model_name_or_path", str),
        {name: value for name, value in all_options.items() if name in chosen},
        {name: value for name, value in all_options.items() if name not in chosen},
    )
