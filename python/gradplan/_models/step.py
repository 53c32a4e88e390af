"""Runs one step of a Python model under the tracer."""

import contextlib
import gc
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from gradplan import _native
from gradplan._budget.budget import MemoryBudget
from gradplan._models import BadInput, Recipe, Setting
from gradplan._models.blame import blaming
from gradplan._models.guesses import Guesses
from gradplan._models.meta import autocast_on_meta, keeping_constants
from gradplan._torch.private import ignored_by_ddp, tree_leaves
from gradplan._torch.tensors import all_parameters, find_tensors


def seed() -> None:
    """The same input must give the same plan."""
    random.seed(0)
    torch.manual_seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)


def _hooks(model: nn.Module, tracer: _native.StepTrace) -> Iterator[Any]:
    """Global ones, since a module with hooks of its own can act differently."""
    names = {id(module): name for name, module in model.named_modules()}

    def enter(module: nn.Module, _: object) -> None:
        if id(module) in names:
            tracer.enter_module(names[id(module)].encode(errors="replace"))

    def leave(module: nn.Module, *_: object) -> None:
        if id(module) in names:
            tracer.leave_module()

    def begin(_: nn.Module, *inputs: object) -> None:
        tracer.begin_forward([x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)])

    yield nn.modules.module.register_module_forward_pre_hook(enter)
    yield nn.modules.module.register_module_forward_hook(leave, always_call=True)
    yield model.register_forward_pre_hook(begin, prepend=True, with_kwargs=True)
    yield model.register_forward_hook(
        lambda _, inputs, output: tracer.end_forward(find_tensors(output)), always_call=True
    )


@contextlib.contextmanager
def _tracing(
    model: nn.Module, recipe: Recipe, beside: Sequence[nn.Module]
) -> Iterator[_native.StepTrace]:
    ignored = ignored_by_ddp(model)
    everything = all_parameters(model)
    parameters = [entry for entry in everything if entry[0] not in ignored]
    if not any(parameter.requires_grad for _, parameter in parameters):
        raise BadInput("the model has no trainable parameter")
    others = [*model.buffers(), *(tensor for name, tensor in everything if name in ignored)]
    others += [tensor for other in beside for tensor in (*other.parameters(), *other.buffers())]
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # When it runs would decide how long a tensor in a cycle lives.
            gc.disable()
            stack.callback(gc.enable)
        if parameters[0][1].is_meta:
            stack.enter_context(autocast_on_meta())
            stack.enter_context(keeping_constants())
        tracer = _native.StepTrace(parameters, others, *recipe.device_and_rate)
        stack.callback(tracer.close)
        for hook in _hooks(model, tracer):
            stack.enter_context(hook)
        if recipe.memory_budget:  # The plan starts from the most frugal step, as a live run does.
            frugal = MemoryBudget(None, recipe.is_for_cpu, chunks_loss=recipe.chunks_loss)
            frugal._attach(model)
            stack.callback(frugal.remove)
        yield tracer


def _run(model: nn.Module, step: Callable[[], object], autocast: str | None) -> object:
    if autocast is None:
        return step()
    with torch.autocast(next(model.parameters()).device.type, getattr(torch, autocast)):
        return step()


def trace_step(
    model: nn.Module,
    step: Callable[[], object],
    recipe: Recipe,
    assumptions: Sequence[str] = (),
    settings: Sequence[Setting] = (),
    beside: Sequence[nn.Module] = (),
) -> bytes:
    """`step` returns a loss, or runs backward itself. The models `beside` share the device."""
    model.zero_grad()
    seed()
    guesses = Guesses()
    with _tracing(model, recipe, beside) as tracer, warnings.catch_warnings():
        # The diagnostics say this where it matters. torch also says it of a no-grad pass.
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        try:
            with blaming("the model"), guesses:
                _finish(_run(model, step, recipe.autocast), tracer)
        except BadInput as error:
            raise BadInput(" ".join([str(error), *guesses.as_suspects()])) from None
        return tracer.graph([*assumptions, *guesses.in_words()], settings)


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
