"""Tells what kind of model a name stands for. Each kind imports only what it needs."""

import contextlib
import copy
import enum
import functools
import re
import sys
import zipfile
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Protocol

from gradplan import _files
from gradplan._models import (
    TRL_TRAINERS,
    USUAL_BATCH_SIZE,
    USUAL_SEQ_LEN,
    BadInput,
    Recipe,
    configs,
    flag,
    limits,
)
from gradplan._models.blame import blaming

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = {".py", ".pt", ".pth", ".ts", ".zip", ".json", ".graph", ".trace", ".plan"}


class Kind(enum.Enum):
    FUNCTION = "a function"
    TRACE = "a saved trace"
    ARCHIVE = "a TorchScript archive"
    HUB = "a Hugging Face model"


_TRACED = {"device", "tflops", "batch_size", "memory_budget", "chunks_loss"}
_OPTIONS = {
    Kind.FUNCTION: _TRACED | {"autocast"},
    Kind.TRACE: {"device", "memory_budget", "chunks_loss"},
    Kind.ARCHIVE: _TRACED | {"seq_len", "forwards", "input", "checkpoint"},
    Kind.HUB: {field.name for field in fields(Recipe)} - {"input", "checkpoint"},
}
_TRLS_OWN = "forwards", "loss", "keep_logits", "model_class"
_NEEDS = {
    "lora_targets": "lora_rank",
    "lora_dropout": "lora_rank",
    "quantize": "lora_rank",
    "double_quant": "lora_rank",
    "upcast": "lora_rank",
    "checkpoint_every": "checkpointing",
}


def recipe_for(kind: Kind, options: dict[str, Any], usual: dict[str, Any] | None = None) -> Recipe:
    """`usual` has the trainer's defaults for what is not among the `options`."""
    values = (usual or {}) | options
    for name, value in values.items():
        if name not in _OPTIONS[kind]:
            raise BadInput(f"{flag(name)} does not apply to {kind.value}")
        if name in _TRLS_OWN and values.get("trainer") in TRL_TRAINERS:
            raise BadInput(f"{flag(name)} does not apply, as TRL's trainer decides that")
        if name in _NEEDS and value and values.get(_NEEDS[name]) in (None, "off"):
            in_file = ", as load_in_4bit and load_in_8bit need use_peft"
            in_file = in_file if name == "quantize" and "arguments" in values else ""
            raise BadInput(f"{flag(name)} needs {flag(_NEEDS[name])}{in_file}")
    values |= {name: tuple(values.get(name, ())) for name in ("input", "checkpoint")}
    recipe = Recipe(**values, chosen=frozenset(options))
    limits.check_recipe(recipe)
    return recipe


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return re.search(rb"gradplan\s+(graph|schedule)\s", file.read(2**16)) is not None


def _trace_archive(path: str, recipe: Recipe) -> bytes:
    if not zipfile.is_zipfile(path):  # Refused without the seconds and memory that torch takes.
        raise BadInput(f"'{path}' is not a TorchScript archive, a trace or a plan")
    from gradplan import _native

    shape = recipe.input, recipe.batch_size or USUAL_BATCH_SIZE, recipe.seq_len or USUAL_SEQ_LEN
    device, rate = recipe.device_and_rate
    step = _native.ArchiveStep(*shape, recipe.checkpoint, recipe.forwards, rate, device)
    try:
        return _native.trace_archive(path, step).encode()
    except RuntimeError as error:
        raise BadInput(f"{path}: {error}") from None


def kind_of(model: str) -> Kind:
    path = Path(model)
    if ":" in model and not path.exists():
        return Kind.FUNCTION
    if path.is_file() and path.suffix == ".py":
        raise BadInput(f"name the function that returns the model and its step: {model}:function")
    if path.is_file() and path.suffix != ".json":
        return Kind.TRACE if _is_ours(path) else Kind.ARCHIVE
    if path.is_dir() and not (path / "config.json").is_file():
        raise BadInput(f"the folder '{model}' has no config.json")
    if not path.exists() and (path.suffix in _FILE_SUFFIXES or not _HUB_NAME.fullmatch(model)):
        raise BadInput(f"there is no file or folder '{model}'")
    return Kind.HUB


class Built(Protocol):
    """A Hugging Face model, which can be traced with any batch size and budget."""

    recipe: Recipe
    """With the type, quantization and length that the model has turned out to have."""

    def trace(self, recipe: Recipe) -> bytes: ...


class Tracer:
    """Traces the variants of one job. It builds each model once, and traces each step once."""

    def __init__(self, model: str) -> None:
        self._model, self.kind = model, kind_of(model)
        self.config = functools.cache(functools.partial(configs.load_config, model))
        self._built: dict[Recipe, Built] = {}
        self._graphs: dict[Recipe, bytes] = {}
        self._function = None

    def trace(self, recipe: Recipe) -> bytes:
        """The text of a graph."""
        step = replace(recipe, memory_budget=recipe.memory_budget and "auto")
        if step not in self._graphs:
            with contextlib.redirect_stdout(sys.stderr):  # The plan may go to standard output.
                self._graphs[step] = self._trace(step)
        return self._graphs[step]

    def built(self, recipe: Recipe) -> Built:
        model = replace(recipe, batch_size=None, memory_budget=None, chunks_loss=False)
        if model not in self._built:
            self._built[model] = self._build(model)
        return self._built[model]

    def _trace(self, recipe: Recipe) -> bytes:
        match self.kind:
            case Kind.TRACE:
                return _files.read_bytes(self._model)
            case Kind.ARCHIVE:
                return _trace_archive(self._model, recipe)
            case Kind.FUNCTION:
                from gradplan._models.function import find_function, trace_function

                self._function = self._function or find_function(self._model)
                return trace_function(self._model, self._function, recipe)
            case Kind.HUB:
                return self.built(recipe).trace(recipe)

    def _build(self, recipe: Recipe) -> Built:
        from gradplan._models.hub import HubModel
        from gradplan._models.trl_job import TrlJob

        config = copy.deepcopy(self.config(recipe.forwards))  # A model changes its config.
        with blaming("the config"):
            recipe = configs.settle(recipe, config)
        if recipe.trainer in TRL_TRAINERS:
            return TrlJob(self._model, config, recipe)
        return HubModel(config, recipe)
