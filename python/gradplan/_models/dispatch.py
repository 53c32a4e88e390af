"""Tells what kind of model a name stands for. Each kind imports only what it needs."""

import contextlib
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

from gradplan import _files
from gradplan._models import BadInput, Recipe

_STEP = {"tflops", "batch_size", "seq_len", "forwards"}
_HUB = {"lora_rank", "lora_targets", "checkpointing", "dtype", "model_class"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = {".py", ".pt", ".pth", ".ts", ".zip", ".json", ".graph", ".trace", ".plan"}


def _recipe(options: dict[str, Any], kind: str, allowed: set[str]) -> Recipe:
    for name in options:
        if name not in allowed:
            raise BadInput(f"--{name.replace('_', '-')} does not apply to {kind}")
    if "lora_targets" in options and "lora_rank" not in options:
        raise BadInput("--lora-targets needs --lora-rank")
    return Recipe(**options)


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return re.search(rb"gradplan\s+(graph|schedule)\s", file.read(2**16)) is not None


def _trace_archive(path: str, recipe: Recipe) -> bytes:
    if not zipfile.is_zipfile(path):  # Refused without the seconds and memory that torch takes.
        raise BadInput(f"'{path}' is not a TorchScript archive, a trace or a plan")
    from gradplan import _native

    shape = recipe.input, recipe.batch_size, recipe.seq_len
    step = _native.ArchiveStep(*shape, recipe.checkpoint, recipe.forwards, recipe.flops_per_second)
    try:
        return _native.trace_archive(path, step).encode()
    except RuntimeError as error:
        raise BadInput(f"{path}: {error}") from None


def _trace(model: str, options: dict[str, Any]) -> bytes:
    path = Path(model)
    if ":" in model and not path.exists():
        from gradplan._models import function

        return function.trace(model, _recipe(options, "a function", {"tflops"}))
    if path.is_file() and path.suffix == ".py":
        raise BadInput(f"name the function that returns the model and its step: {model}:function")
    if path.is_file() and path.suffix != ".json":
        if _is_ours(path):
            _recipe(options, "a saved trace", set())
            return _files.read_bytes(path)
        allowed = _STEP | {"input", "checkpoint"}
        return _trace_archive(model, _recipe(options, "a TorchScript archive", allowed))
    if path.is_dir() and not (path / "config.json").is_file():
        raise BadInput(f"the folder '{model}' has no config.json")
    if not path.exists() and (path.suffix in _FILE_SUFFIXES or not _HUB_NAME.fullmatch(model)):
        raise BadInput(f"there is no file or folder '{model}'")

    recipe = _recipe(options, "a Hugging Face model", _STEP | _HUB)
    from gradplan._models import hub

    return hub.trace(model, recipe)


def trace(model: str, options: dict[str, Any]) -> bytes:
    """The text of its graph."""
    with contextlib.redirect_stdout(sys.stderr):  # The plan may be going to standard output.
        return _trace(model, options)
