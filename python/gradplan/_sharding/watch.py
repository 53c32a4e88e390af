"""Gives a `Stepper` to each optimizer whose state may have to be sharded."""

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
        _steppers[optimizer] = Stepper(optimizer)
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
    for stepper in list(_steppers.values()):
        stepper.before_forward()


def park_loaded_state(parameters: list[torch.Tensor]) -> None:
    """A job that resumes has the whole state. It waits on the host until the first step."""
    trained = {parameter for parameter in parameters if not parameter.is_cpu}
    # torch keeps no list of optimizers, and calls no global hook before their first step.
    optimizers = [x for x in gc.get_objects() if issubclass(type(x), Optimizer)] if trained else []
    for each in optimizers:
        if isinstance(vars(each).get("state"), dict):
            keys = [key for key, entry in each.state.items() if key in trained and entry]
            if keys and all(type(each.state[key]) is dict for key in keys):
                stepper = _stepper_of(each)
                if not stepper.stays_whole and (stand_in := stepper.stand_in(each)):
                    stand_in.state.park_all(keys)


def before_exit() -> None:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    OptimizerShards.before_exit(error is not None and getattr(error, "code", 1) not in (0, None))


@functools.cache
def _stay_at_exit() -> None:
    """In a process of multiprocessing's, which may skip `atexit`."""
    multiprocessing.util.Finalize(None, before_exit, exitpriority=0)
