"""A model's memory budget, which is in force during each of its forwards."""

import copy
import functools
import numbers
import operator
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from gradplan import _native, _planner
from gradplan._budget import checkpoints
from gradplan._budget.budgeted_model import BudgetedModel, current, release_block
from gradplan._launch.reporter import report_on_budget
from gradplan._torch import private

Size = int | float | str

# Lightning never calls a model's `forward` itself.
_ENTRIES = "forward", "training_step"


def checked(size: Size) -> str:
    """As the native budget takes it. From here on, the CPU's tensors are counted."""
    if isinstance(size, bool) or not isinstance(size, numbers.Real | str):
        raise TypeError(f"gradplan: a memory budget is a number of bytes or a text, not {size!r}")
    text = str(size if isinstance(size, int | str) else float(size))
    try:
        _planner.check_budget(text)
    except ValueError as error:
        raise ValueError(f"gradplan: {error}") from None
    _native.count_cpu_memory()
    return text


class MemoryBudget:
    """What `set_memory_budget` returns. A deep copy of the model has a budget of the same size."""

    def __init__(
        self, size: Size | None, stands_for_cpu: bool = False, chunks_loss: bool = False
    ) -> None:
        """Without a size it evicts all that it can, for a trace that may stand for the CPU.

        Such a trace runs a large cross-entropy in chunks only with `chunks_loss`.
        """
        self._size = None if size is None else checked(size)
        self._stands_for_cpu, self._chunks_loss = stands_for_cpu, chunks_loss
        self._budgeted: BudgetedModel | None = None
        self._has_seen_a_graph = False

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryBudget, (self._size,)

    def explain(self) -> str:
        """What each segment kept in the latest step, and why it kept no more."""
        native = self._budgeted and self._budgeted.native
        return native.explain() if native else ""

    def choices(self) -> list[tuple[str, str]]:
        """The same as a name and a reason for each call. The reason "fits" means no recompute."""
        native = self._budgeted and self._budgeted.native
        return native.choices() if native else []

    def remove(self) -> None:
        """The model then runs as it was written."""
        if self._budgeted:
            self._budgeted.remove()
        for model in [model for model, budget in _attached.items() if budget is self]:
            del _attached[model]
            _restore_forward(model)

    def _attach(self, model: nn.Module) -> None:
        if earlier := _attached.get(model):
            earlier.remove()
        _attached[model] = self
        self._bind(model)
        if isinstance(model, torch.jit.ScriptModule | torch.fx.GraphModule):
            return
        for name in _ENTRIES:
            if callable(getattr(type(model), name, None)):
                vars(model)[name] = _Forward(model, self, vars(model).get(name), name)

    def _bind(self, model: nn.Module) -> BudgetedModel:
        if self._budgeted is None:
            for_trace = self._stands_for_cpu, self._chunks_loss
            self._budgeted = BudgetedModel(weakref.ref(model), self._size, *for_trace)
            checkpoints.install()
            patch_data_parallel()
        return self._budgeted

    @private.disable_dynamo
    def _open(self, model: nn.Module) -> bool:
        return self._bind(model).open()

    @private.disable_dynamo
    def _close(self, output: object) -> None:
        budgeted = self._budgeted
        if budgeted is None or current() is not budgeted:
            return
        budgeted.close()
        if output is not None and budgeted.native and not self._has_seen_a_graph:
            self._has_seen_a_graph = True
            for name in checkpoints.foreign(output):
                budgeted.native.leave_alone(name, _native.CheckpointReason.FOREIGN)

    # A model that an earlier release has pickled has these two as its forward hooks.

    def _begin_forward(self, model: nn.Module, *_: object) -> None:
        for hook in vars(self).pop("_hooks", ()):
            hook.remove()
        self._attach(model)

    def _after_forward(self, *_: object) -> None:
        pass


_attached: "weakref.WeakKeyDictionary[nn.Module, MemoryBudget]" = weakref.WeakKeyDictionary()


class _Forward:
    """Stands in for one of a model's `_ENTRIES`, so that each checkpoint in it finds the budget."""

    def __init__(
        self, model: nn.Module, budget: MemoryBudget, replaced: Callable[..., Any] | None, name: str
    ) -> None:
        self._model, self._budget, self.replaced = weakref.ref(model), budget, replaced
        self._name = name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        model: Any = self._model()
        return self.replaced or getattr(type(model), self._name).__get__(model)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate wraps this, and binds the result to the model and to each copy of it."""
        wrapped: Any = self.__wrapped__
        function, name = wrapped.__func__, self._name

        @functools.wraps(function)
        def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (budget := _attached.get(model)) is None:
                return function(model, *args, **kwargs)
            return _Forward(model, budget, MethodType(function, model), name)(*args, **kwargs)

        return forward

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if torch.compiler.is_compiling():
            if self.replaced is not None:
                return self.replaced(*args, **kwargs)
            return getattr(type(model), self._name)(model, *args, **kwargs)
        if not self._budget._open(model):
            return self.__wrapped__(*args, **kwargs)
        output = None
        try:
            output = self.__wrapped__(*args, **kwargs)
            return output
        finally:
            self._budget._close(output)

    def __reduce__(self) -> tuple[Any, ...]:
        """As the forward that it stands in for, so that the pickle loads without gradplan."""
        if self.replaced:
            return operator.getitem, ([self.replaced], 0)
        return getattr, (self._model(), self._name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        model: Any = copy.deepcopy(self._model(), memo)
        _attached[model] = budget = copy.deepcopy(self._budget, memo)
        return _Forward(model, budget, copy.deepcopy(self.replaced, memo), self._name)


@functools.cache
def patch_data_parallel() -> None:
    replicate = getattr(nn.Module, private.REPLICATE)

    def replicate_as_written(self: nn.Module) -> Any:
        """Our stand-ins would call the original, on its own device."""
        replica = replicate(self)
        release_block(replica)
        _restore_forward(replica)
        return replica

    setattr(nn.Module, private.REPLICATE, replicate_as_written)


def _restore_forward(model: nn.Module) -> None:
    for name in _ENTRIES:
        if isinstance(entry := vars(model).get(name), _Forward):
            del vars(model)[name]
            vars(model).update({name: entry.replaced} if entry.replaced else {})


def set_memory_budget(model: nn.Module, size: Size) -> MemoryBudget:
    """Recomputes as little of the model as fits in `size`, with no wrapper or process group.

    Args:
        size: The most that this process's tensors may take on the model's device. It is a number
            of bytes, a text such as "72GiB" or "80%", or "auto" for what the device has free.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"gradplan: expected an nn.Module, not {type(model).__name__}")
    budget = MemoryBudget(checked(size))
    budget._attach(model)
    budgeted, title = budget._bind(model), type(model).__name__
    report_on_budget(budget, lambda: (title, budgeted.native) if budgeted.native else None)
    return budget
