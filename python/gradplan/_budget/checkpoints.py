"""Records both kinds of torch's checkpoint as segments, and finds other libraries' checkpoints.

`checkpoint` is imported by name everywhere, but it looks up the two things that are replaced here
at each call. For a model with no budget, they act as before.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from gradplan import _native
from gradplan._budget.budgeted_model import budgeted_model_of
from gradplan._torch import private
from gradplan._torch.tensors import find_tensors

_Reason = _native.CheckpointReason
_RUNNABLE = nn.Module, FunctionType, MethodType, functools.partial


def _module_behind(function: object) -> nn.Module | None:
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def _begin(
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    is_reentrant: bool,
    is_custom: bool = False,
) -> _native.Segment | None:
    """None for a checkpoint that runs as written."""
    segment, module = _native.Segment, _module_behind(function)
    budgeted = budgeted_model_of(module)
    if not (budgeted or segment.is_in_checkpoint()) or not segment.can_begin():
        return None
    budget = None if segment.is_in_checkpoint() or not budgeted else budgeted.budget()
    inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    is_detached = is_reentrant and not any(tensor.requires_grad for tensor in inputs)
    if is_detached or is_custom or segment.has_other_hooks():
        if budgeted and budget:
            name = budgeted.names.get(module) if module else None
            reason = _Reason.DETACHED if is_detached else _Reason.CUSTOM
            budget.leave_alone(name or str(getattr(function, "__name__", "checkpoint")), reason)
        return None
    if not budget and not segment.is_in_checkpoint():
        return None
    return segment.of_checkpoint(budget, lambda: function(*args, **kwargs), inputs, is_reentrant)


def _apply(cls: Any, *args: Any) -> Any:
    own: Any = checkpoint.CheckpointFunction
    segment = _begin(args[0], args[2:], {}, True) if cls is own else None  # Not for a subclass.
    if segment is None:
        return super(own, cls).apply(*args)
    try:
        return args[0](*args[2:])
    finally:
        segment.end()


def _phases(
    as_written: private.Phases, function: Any, args: Any, kwargs: Any, context_fn: object
) -> private.Phases:
    is_custom = context_fn not in (None, checkpoint.noop_context_fn)
    segment = _begin(function, args, kwargs, False, is_custom)
    if segment is None:
        yield from as_written
        return
    try:
        yield
    finally:
        segment.end()


def _original(saved: Tensor | None) -> Tensor | None:
    """Under saved-tensor hooks, a weight comes back without attributes such as `main_grad`."""
    if type(saved) is not Tensor or not (saved.is_leaf and saved.requires_grad):
        return saved
    leaf = _native.accumulated_leaf(saved)
    return saved if leaf is None else leaf


def install() -> None:
    if "apply" in vars(checkpoint.CheckpointFunction):
        return
    module: Any = checkpoint
    module.CheckpointFunction.apply = classmethod(_apply)
    context: Any = BackwardCFunction
    unpack = context.saved_tensors.__get__
    context.saved_tensors = property(lambda ctx: tuple(map(_original, unpack(ctx))))
    private.wrap_checkpoint_phases(_phases)


def foreign(output: object) -> set[str]:
    """The names of the custom autograd functions that keep something to run in backward."""
    names: set[str] = set()
    seen: set[Any] = {None}
    unvisited: list[Any] = [tensor.grad_fn for tensor in find_tensors(output)]
    while unvisited:
        if (node := unvisited.pop()) in seen:
            continue
        seen.add(node)
        unvisited += [earlier for earlier, _ in node.next_functions]
        function = getattr(node, private.CUSTOM_FUNCTION, checkpoint.CheckpointFunction)
        is_theirs = function is not checkpoint.CheckpointFunction
        if is_theirs and any(isinstance(value, _RUNNABLE) for value in vars(node).values()):
            names.add(f"{function.__module__}.{function.__qualname__}")
    return names
