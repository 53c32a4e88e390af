"""Runs one step of a Python model under the tracer."""

import contextlib
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import nn

from gradplan import _native
from gradplan._models import BadInput, Recipe
from gradplan._models.guesses import Guesses, is_users
from gradplan._models.meta import like_an_accelerator
from gradplan._module.inventory import all_parameters
from gradplan._module.outputs import find_tensors


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turns what another's code raises into one line."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
        place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        reason = str(error).strip().partition("\n")[0][:300]
        raise BadInput(f"{culprit} raised {type(error).__name__}{place}: {reason}") from None


def seed() -> None:
    """The same input must give the same plan."""
    random.seed(0)
    torch.manual_seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)


@contextlib.contextmanager
def _tracing(model: nn.Module, recipe: Recipe) -> Iterator[_native.StepTrace]:
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    parameters = [entry for entry in all_parameters(model) if entry[0] not in ignored]
    if not any(parameter.requires_grad for _, parameter in parameters):
        raise BadInput("the model has no trainable parameter")
    tracer = _native.StepTrace(parameters, recipe.flops_per_second)
    with (
        contextlib.closing(tracer),
        model.register_forward_pre_hook(lambda *_: tracer.begin_forward(), prepend=True),
        model.register_forward_hook(
            lambda _, inputs, output: tracer.end_forward(find_tensors(output)), always_call=True
        ),
    ):
        yield tracer


def trace_step(
    model: nn.Module, step: Callable[[], object], recipe: Recipe, assumptions: Sequence[str] = ()
) -> bytes:
    """`step` returns a loss, or runs backward itself."""
    model.zero_grad()
    seed()
    guesses = Guesses()
    with _tracing(model, recipe) as tracer, warnings.catch_warnings(), like_an_accelerator():
        # The diagnostics say this where it matters. torch also says it of a no-grad pass.
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        try:
            with blaming("the model"), guesses:
                _finish(step(), tracer)
        except BadInput as error:
            raise BadInput(" ".join([str(error), *guesses.as_suspects()])) from None
        return tracer.graph([*assumptions, *guesses.in_words()])


def _finish(result: object, tracer: _native.StepTrace) -> None:
    loss = getattr(result, "loss", result)
    is_loss = isinstance(loss, torch.Tensor) and loss.numel() == 1
    if tracer.passes() > 0 and not (is_loss and tracer.awaits_backward()):
        return
    if not isinstance(loss, torch.Tensor) or not is_loss:
        found = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)[:40]
        raise BadInput(f"the step must run backward or return one loss, and returned {found}")
    if loss.requires_grad:
        loss.backward()
