"""A launcher's memory budget, in a process that trains alone and so builds no wrapper.

Nothing names the model there. So one budget is for all of the process's models, and a forward
begins with the outermost call of a module.
"""

import functools
import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from gradplan import _native
from gradplan._budget import checkpoints
from gradplan._budget.budget import checked, patch_data_parallel
from gradplan._budget.budgeted_model import BudgetedModel
from gradplan._launch.reporter import report_on_budget
from gradplan._torch import private


class _Thread(threading.local):
    is_in_module = False


_thread = _Thread()


class _Models:
    """Finds the models among the modules that are built or called, and keeps none alive."""

    def __init__(self) -> None:
        # By id, since a module that is being built may not have a hash yet.
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._outermost: list[weakref.ref[nn.Module]] | None = None

    def add(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._seen[id(module)] = module
            self._outermost = None

    def outermost(self) -> list[nn.Module]:
        """Those that are part of no other."""
        if self._outermost is not None:
            living = [module for ref in self._outermost if (module := ref()) is not None]
            if len(living) == len(self._outermost):
                return living
        modules = [module for ref in self._seen.valuerefs() if (module := ref()) is not None]
        parts = {id(part) for module in modules for part in private.submodules(module).values()}
        found = [module for module in modules if id(module) not in parts]
        self._outermost = list(map(weakref.ref, found))
        return found

    def as_one(self) -> nn.Module | None:
        """Those on the accelerator if it has any, and else those on the CPU."""
        devices = [(model, _device_type(model)) for model in self.outermost()]
        accelerator = getattr(torch.accelerator.current_accelerator(), "type", "cpu")
        wanted = accelerator if any(device == accelerator for _, device in devices) else "cpu"
        models = [model for model, device in devices if device == wanted]
        if len(models) <= 1:
            return next(iter(models), None)
        together = nn.Module()
        named = {f"{type(model).__name__}#{i}": model for i, model in enumerate(models)}
        private.submodules(together).update(named)  # `add_module` would run the global hooks.
        return together


def _device_type(module: nn.Module) -> str | None:
    """That of its first parameter, if it has one."""
    try:
        return next((parameter.device.type for parameter in module.parameters()), None)
    except TypeError:  # torch cannot list those of a module with no hash, such as a dataclass.
        return None


class _AllModels(BudgetedModel):
    """It gives way to a wrapper, to other ranks, and to any budget that the script sets."""

    gives_way = True

    def __init__(self, size: str) -> None:
        self.models = _Models()
        super().__init__(self._all_models, size)
        self._first_called: weakref.ref[nn.Module] | None = None
        self._title = ""
        self._is_reported = False

    def _all_models(self) -> nn.Module | None:
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if has_peers or any(map(_is_wrapper, self.models.outermost())):
            self.remove()
        return None if self.is_removed else self.models.as_one()

    @private.disable_dynamo
    def before_call(self, module: nn.Module) -> None:
        """A script may call many parts of a model in one step, and the first one begins it."""
        segment = _native.Segment
        if segment.is_in_segment() or not segment.can_begin() or _device_type(module) is None:
            return
        self.use_by_default()
        is_new = module not in self.names
        if is_new:
            self.models.add(module)
        first = self._first_called and self._first_called()
        if is_new or module is first or not self.native or self.native.is_between_steps():
            self._first_called = weakref.ref(module)
            self._begin_forward()

    def _find_weights(self, model: nn.Module) -> None:
        super()._find_weights(model)
        parts = list(model.children()) if type(model) is nn.Module else [model]
        self._title = type(max(parts, key=_trained_elements)).__name__
        if not self._is_reported:  # A forked worker runs only the finalizers that it has made.
            self._is_reported = True
            report_on_budget(None, self._outcome)

    def _outcome(self) -> tuple[str, _native.Budget] | None:
        has_run = self.native and (self.native.steps() > 0 or not self.is_removed)
        return (self._title, self.native) if has_run and self.native else None


def _is_wrapper(model: nn.Module) -> bool:
    """DeepSpeed may free and refill the weights that a replay would read."""
    is_deepspeed = type(model).__module__.startswith("deepspeed.")
    return is_deepspeed or isinstance(model, DistributedDataParallel)


def _trained_elements(model: nn.Module) -> int:
    trained = (p for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    return sum(parameter.numel() for parameter in trained)


def start(size: str) -> None:
    """Call it once, before the script builds its models."""
    budgeted = _AllModels(checked(size))
    budgeted.use_by_default()
    checkpoints.install()
    patch_data_parallel()
    register_module_module_registration_hook(budgeted.models.add)

    base: Any = nn.Module
    call, restore = base.__call__, base.__setstate__

    @functools.wraps(call)
    @private.skip_frame
    def call_under_budget(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _thread.is_in_module or budgeted.is_removed:
            return call(module, *args, **kwargs)
        if torch.is_grad_enabled():
            budgeted.before_call(module)
        _thread.is_in_module = True
        try:
            return call(module, *args, **kwargs)
        finally:
            _thread.is_in_module = False

    @functools.wraps(restore)
    def restore_and_add(module: nn.Module, state: Any) -> None:
        """For a copy or a pickle, which registers no children."""
        restore(module, state)
        budgeted.models.add(module)

    base.__call__, base.__setstate__ = call_under_budget, restore_and_add
