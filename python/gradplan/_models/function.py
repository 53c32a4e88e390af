"""A model that a function of the user's returns, with its step."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from gradplan._models import BadInput, Recipe, Setting
from gradplan._models.blame import blaming
from gradplan._models.step import seed, trace_step


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise BadInput(f"there is no file '{path}'")
    sys.path.insert(0, str(path.resolve().parent))
    name = f"_planned_{path.stem}" if path.stem in sys.modules else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _load_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise BadInput(f"there is no module '{name}'") from None
        raise


def _wants_model(step: Callable[..., object]) -> bool:
    first = next(iter(inspect.signature(step).parameters.values()), None)
    return first is not None and first.default is first.empty and first.kind <= first.VAR_POSITIONAL


def find_function(reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    sys.argv = [place]  # A script may parse its own arguments when it is imported.
    seed()
    with blaming(f"importing {place}"):
        is_file = place.endswith(".py") or "/" in place
        module = _load_file(Path(place)) if is_file else _load_module(place)
    function = getattr(module, name, None)
    if not callable(function):
        raise BadInput(f"{place} has no function '{name}'")
    return function


def trace_function(name: str, function: Callable[..., object], recipe: Recipe) -> bytes:
    batch_size = recipe.batch_size
    if batch_size and "batch_size" not in inspect.signature(function).parameters:
        raise BadInput(f"to choose its batch, {name} must take an argument named batch_size")
    seed()
    with blaming(name):
        result = function(batch_size=batch_size) if batch_size else function()
    match result:
        case (nn.Module() as model, step) if callable(step):
            arguments = [model] if _wants_model(step) else []
            settings = [
                Setting("model, batch and loss", f"those of {name.rpartition(':')[2]}()"),
                Setting("autocast", recipe.autocast or "the step's own", not recipe.autocast),
            ]
            return trace_step(model, lambda: step(*arguments), recipe, settings=settings)
    raise BadInput(f"{name} must return (model, step), and returned {type(result).__name__}")
