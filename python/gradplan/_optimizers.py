"""Tells the runtime of each optimizer step, so that it notices steps with no round between them."""

import functools
import warnings
import weakref

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from gradplan import _native

_listeners: weakref.WeakSet[_native.DataParallel] = weakref.WeakSet()


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():  # A call into C++ would break a compiled step's graph.
        return

    def parameters() -> list[torch.Tensor]:
        return [parameter for group in optimizer.param_groups for parameter in group["params"]]

    for native in _listeners:
        if complaint := native.after_optimizer_step(id(optimizer), parameters):
            warnings.warn(complaint, stacklevel=3)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def report_steps_to(native: _native.DataParallel) -> None:
    _watch_optimizers()
    _listeners.add(native)
