"""Tells what kind of model a name stands for. Each kind imports only what it needs."""

import contextlib
import enum
import functools
import re
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradplan import _files
from gradplan._models import USUAL_BATCH_SIZE, USUAL_SEQ_LEN, BadInput, Recipe

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = {".py", ".pt", ".pth", ".ts", ".zip", ".json", ".graph", ".trace", ".plan"}


class Kind(enum.Enum):
    FUNCTION = "a function"
    TRACE = "a saved trace"
    ARCHIVE = "a TorchScript archive"
    HUB = "a Hugging Face model"


_TRACED = {"device", "tflops", "batch_size", "memory_budget", "chunks_loss"}
_ADAPTED = {"lora_rank", "lora_targets", "quantize", "checkpointing", "checkpoint_every", "trainer"}
_OPTIONS = {
    Kind.FUNCTION: _TRACED | {"autocast"},
    Kind.TRACE: {"device", "memory_budget", "chunks_loss"},
    Kind.ARCHIVE: _TRACED | {"seq_len", "forwards", "input", "checkpoint"},
    Kind.HUB: _TRACED | _ADAPTED | {"seq_len", "forwards", "autocast", "dtype", "model_class"},
}
_NEEDS = {"lora_targets": "lora_rank", "quantize": "lora_rank", "checkpoint_every": "checkpointing"}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def recipe_for(kind: Kind, options: dict[str, Any]) -> Recipe:
    for name in options:
        if name not in _OPTIONS[kind]:
            raise BadInput(f"{_flag(name)} does not apply to {kind.value}")
        if name in _NEEDS and options.get(_NEEDS[name], "off") == "off":
            raise BadInput(f"{_flag(name)} needs {_flag(_NEEDS[name])}")
    return Recipe(**options)


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return re.search(rb"gradplan\s+(graph|schedule)\s", file.read(2**16)) is not None


def _trace_archive(path: str, recipe: Recipe, batch_size: int | None) -> bytes:
    if not zipfile.is_zipfile(path):  # Refused without the seconds and memory that torch takes.
        raise BadInput(f"'{path}' is not a TorchScript archive, a trace or a plan")
    from gradplan import _native

    shape = recipe.input, batch_size or USUAL_BATCH_SIZE, recipe.seq_len or USUAL_SEQ_LEN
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


def tracer_for(model: str, kind: Kind, recipe: Recipe) -> Callable[[int | None], bytes]:
    """It gives the text of the model's graph, for a batch size."""
    match kind:
        case Kind.TRACE:
            return lambda _: _files.read_bytes(model)
        case Kind.ARCHIVE:
            return functools.partial(_trace_archive, model, recipe)
        case Kind.FUNCTION:
            from gradplan._models.function import FunctionModel

            return FunctionModel(model, recipe).trace
        case Kind.HUB:
            from gradplan._models.hub import HubModel

            return HubModel(model, recipe).trace


def trace(model: str, options: dict[str, Any]) -> bytes:
    """The text of its graph."""
    kind = kind_of(model)
    recipe = recipe_for(kind, options)
    with contextlib.redirect_stdout(sys.stderr):  # The plan may be going to standard output.
        return tracer_for(model, kind, recipe)(recipe.batch_size)
