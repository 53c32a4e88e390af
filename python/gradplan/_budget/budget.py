"""A model's memory budget, which is in force during each of its forwards."""

import numbers
import warnings
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from gradplan import _native, _planner
from gradplan._budget import torch_checkpoint
from gradplan._budget.blocks import find_blocks
from gradplan._budget.foreign import foreign_checkpoints
from gradplan._budget.steering import Steering, current

Size = int | float | str


def checked(size: Size) -> str:
    """As the native budget takes it. From here on, the CPU's tensors are counted."""
    if isinstance(size, bool) or not isinstance(size, numbers.Real | str):
        raise TypeError(f"gradplan: a memory budget is a number of bytes or a text, not {size!r}")
    text = str(size) if isinstance(size, str) or float(size) < 1 else f"{float(size):.0f}"
    try:
        _planner.check_budget(text)
    except ValueError as error:
        raise ValueError(f"gradplan: {error}") from None
    _native.count_cpu_memory()
    return text


class MemoryBudget:
    """What `set_memory_budget` returns. A copy of the model has a budget of the same size."""

    def __init__(self, size: Size | None) -> None:
        """Without a size, it adds checkpoints and recomputes every segment."""
        self._size = None if size is None else checked(size)
        self._steering: Steering | None = None
        self._hooks: list[RemovableHandle] = []
        self._has_seen_a_graph = False

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryBudget, (self._size,), {"_hooks": self._hooks}

    def explain(self) -> str:
        """Which segments kept their activations in the latest step, and why the others did not."""
        return self._steering.native.explain() if self._steering else ""

    def choices(self) -> list[tuple[str, str]]:
        """The same as a name and a reason for each call. The reason "fits" means no recompute."""
        return self._steering.native.choices() if self._steering else []

    def remove(self) -> None:
        """The model then runs as it was written."""
        while self._hooks:
            self._hooks.pop().remove()
        if self._steering and current() is self._steering:  # Ctrl-C has cut a forward short.
            self._steering.close()

    def _attach(self, model: nn.Module) -> None:
        for hook in list(model._forward_pre_hooks.values()):
            if isinstance(earlier := getattr(hook, "__self__", None), MemoryBudget):
                earlier.remove()
        self._hooks = [
            model.register_forward_pre_hook(self._begin_forward, with_kwargs=True),
            model.register_forward_hook(self._after_forward, always_call=True),
        ]

    def _bind(self, model: nn.Module) -> Steering:
        """That waits for a forward, since a trainer may yet move the model or add adapters."""
        first = next(model.parameters(), None)
        if self._steering and first is not None and first.device == self._steering.device:
            return self._steering
        native = _native.Budget(self._size, [*model.parameters(), *model.buffers()])
        tables = [module._buffers for module in model.modules() if module._buffers]
        native.watch_buffers(lambda: [b for t in tables for b in t.values() if b is not None])
        names = {id(module): name for name, module in model.named_modules()}
        device = next(model.parameters()).device
        self._steering = Steering(native, device, names, find_blocks(model))
        torch_checkpoint.install()
        return self._steering

    @torch._disable_dynamo
    def _begin_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        outer = current()
        is_inside_another = outer and outer is not self._steering and id(model) in outer.names
        if is_inside_another or not torch.is_grad_enabled():
            return
        steering = self._bind(model)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if warning := steering.native.begin_forward(inputs):
            warnings.warn(warning, stacklevel=2)
        steering.open()

    @torch._disable_dynamo
    def _end_forward(self, output: object) -> None:
        if self._steering is None or current() is not self._steering:
            return
        self._steering.close()
        if output is not None and not self._has_seen_a_graph:
            self._has_seen_a_graph = True
            for name in foreign_checkpoints(output):
                self._steering.native.leave_alone(name, _native.CheckpointReason.FOREIGN)

    def _after_forward(self, model: nn.Module, args: Any, output: object) -> None:
        self._end_forward(output)


def set_memory_budget(model: nn.Module, size: Size) -> MemoryBudget:
    """Recomputes as little of the model as fits in `size`, with no wrapper or process group.

    Args:
        size: The most that this process's tensors may take on the model's device. It is a number
            of bytes, a text such as "72GiB", or "auto" for what the device has free.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"gradplan: expected an nn.Module, not {type(model).__name__}")
    budget = MemoryBudget(checked(size))
    budget._attach(model)
    return budget
