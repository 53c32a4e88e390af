"""Gives a `Stepper` to each optimizer whose state may have to be sharded."""

import atexit
import functools
import gc
import multiprocessing.util
import sys
from typing import cast

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradplan._native import OptimizerShards
from gradplan._sharding.stepper import Stepper

_steppers = cast("dict[Optimizer, Stepper]", WeakIdKeyDictionary())


def _stepper_of(optimizer: Optimizer) -> Stepper:
    _stay_at_exit()
    if optimizer not in _steppers:
        _steppers[optimizer] = Stepper()
    return _steppers[optimizer]


def before_step(optimizer: Optimizer) -> None:
    """Call it before the optimizer's own hooks run."""
    if optimizer in _steppers or OptimizerShards.occasion() is not None:
        stepper = _stepper_of(optimizer)
        if not stepper.stays_whole:
            stepper.hook(optimizer)


def after_step(optimizer: Optimizer) -> None:
    if stepper := _steppers.get(optimizer):
        stepper.unhook_if_idle()


def before_forward() -> None:
    for optimizer, stepper in list(_steppers.items()):
        stepper.before_forward(optimizer)


def park_loaded_state(parameters: list[torch.Tensor]) -> None:
    """A job that resumes has the whole state. It waits on the host until the first step."""
    trained = {parameter for parameter in parameters if not parameter.is_cpu}
    # torch keeps no list of optimizers, and calls no global hook before their first step.
    for each in gc.get_objects() if trained else ():
        if issubclass(type(each), Optimizer) and isinstance(vars(each).get("state"), dict):
            keys = [key for key, entry in each.state.items() if key in trained and entry]
            if keys and all(type(each.state[key]) is dict for key in keys):
                stepper = _stepper_of(each)
                if not stepper.stays_whole:
                    stepper.stand_in_for_state(each).park_all(keys)


def _before_exit() -> None:
    OptimizerShards.before_exit(not hasattr(sys, "last_value"))  # Not after an uncaught exception.


@functools.cache
def _stay_at_exit() -> None:
    atexit.register(_before_exit)
    multiprocessing.util.Finalize(None, _before_exit, exitpriority=0)  # A fork skips `atexit`.
