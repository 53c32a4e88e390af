"""Ties both kinds of torch's checkpoint to the native calls of a budget.

`checkpoint` is imported by name everywhere, but it looks up the two things that are replaced here
at each call. Outside a budget's forward, they act as before.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from gradplan import _native
from gradplan._budget.steering import Steering, current

_Reason = _native.CheckpointReason
_Phases = Generator[None, None, None]
"""torch advances it before the function runs, and again after."""


class Added:
    """The function of a checkpoint that the model does not have itself."""

    block: torch.nn.Module
    call: _native.NonReentrantCall | None = None


def tensors_among(values: Sequence[object]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def has_saved_tensor_hooks() -> bool:
    """Those of an outer checkpoint, or the user's own, as for offloading."""
    autograd: Any = torch._C._autograd
    return (
        not autograd._saved_tensors_hooks_is_enabled()
        or autograd._top_saved_tensors_default_hooks(False) is not None
    )


def _admit(
    function: object, args: Sequence[object], obstacle: _Reason | None
) -> tuple[Steering, int, str] | None:
    """With the segment's key and name, if a budget is to steer this call."""
    steering = current()
    if steering is None:
        return None
    if steering.added_call:  # The block has checkpoints of its own after all.
        steering.added_call.give_way()
    if not steering.native.admits_segment():
        return None
    key, name = steering.identify(function.block if isinstance(function, Added) else function, args)
    if obstacle := _Reason.CUSTOM if has_saved_tensor_hooks() else obstacle:
        steering.native.leave_alone(name or getattr(function, "__name__", "checkpoint"), obstacle)
        return None
    return steering, key, name


class _ReentrantFunction:
    """A reentrant checkpoint calls it in the forward, and again in backward."""

    def __init__(self, function: Callable[..., Any], call: _native.ReentrantCall) -> None:
        self._function, self._call = function, call
        self._is_tensor: list[bool] | None = None

    def __call__(self, *args: Any) -> Any:
        results: list[Any] = []

        def run() -> list[Tensor]:
            results.append(self._function(*args))
            return tensors_among(_as_tuple(results[0]))

        call = self._call.forward if self._is_tensor is None else self._call.backward
        outputs = iter(call(run, tensors_among(args)))
        if not results:  # Backward looks only at the tensors.
            return tuple(
                next(outputs) if is_tensor else None for is_tensor in self._is_tensor or ()
            )
        result = results.pop()
        self._is_tensor = [isinstance(item, Tensor) for item in _as_tuple(result)]
        items = tuple(next(outputs) if isinstance(i, Tensor) else i for i in _as_tuple(result))
        if all(new is old for new, old in zip(items, _as_tuple(result), strict=True)):
            return result
        return items if isinstance(result, tuple) else items[0]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _steer_reentrant(function: Callable[..., Any], args: Sequence[object]) -> Callable[..., Any]:
    inputs = tensors_among(args)
    is_detached = not any(tensor.requires_grad for tensor in inputs)
    admitted = _admit(function, args, _Reason.DETACHED if is_detached else None)
    if admitted is None:
        return function
    steering, key, name = admitted
    return _ReentrantFunction(function, _native.ReentrantCall(steering.native, key, name, inputs))


@contextlib.contextmanager
def _saving(call: _native.NonReentrantCall) -> Iterator[None]:
    """Stands in front of the checkpoint's own hooks, which recompute what the call has let go."""
    autograd: Any = torch._C._autograd
    hooks = list(autograd._top_saved_tensors_default_hooks(False))

    def pack(tensor: Tensor) -> tuple[_native.Saved, object]:
        return call.save(tensor), hooks[0](tensor)

    def unpack(packed: tuple[_native.Saved, object]) -> Any:
        tensor = packed[0].take()
        return hooks[1](packed[1]) if tensor is None else tensor

    vars(pack).update(vars(hooks[0]))  # torch tells its own hooks from a user's by these.
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
    call.finish()
    if call.has_given_way():
        hooks.clear()  # They hold the checkpoint's inputs.


def _steer_non_reentrant(
    phases: _Phases, function: object, args: Sequence[object], context_fn: object
) -> _Phases:
    is_plain = context_fn is checkpoint.noop_context_fn
    admitted = _admit(function, args, None if is_plain else _Reason.CUSTOM)
    if admitted is None:
        yield from phases
        return
    steering, key, name = admitted
    with contextlib.closing(phases):
        next(phases)
        added = function if isinstance(function, Added) else None
        call = _native.NonReentrantCall(
            steering.native, key, name, tensors_among(args), bool(added)
        )
        if added:
            added.call = steering.added_call = call
        try:
            with _saving(call):
                yield
        except BaseException:
            call.abandon()
            raise
        finally:
            steering.added_call = None
        next(phases, None)


def install() -> None:
    if "apply" in vars(checkpoint.CheckpointFunction):
        return
    module: Any = checkpoint

    def steered_apply(cls: Any, *args: Any) -> Any:
        if cls is module.CheckpointFunction:  # And not a library's subclass.
            args = _steer_reentrant(args[0], args[2:]), *args[1:]
        return super(module.CheckpointFunction, cls).apply(*args)

    module.CheckpointFunction.apply = classmethod(steered_apply)

    # Newer releases of torch have given it another name and other arguments.
    if newer := getattr(module, "_checkpoint_without_reentrant_generator_impl", None):

        def steered_newer(function: Any, args: Any, kwargs: Any, **options: Any) -> _Phases:
            phases = newer(function, args, kwargs, **options)
            context_fn = options.get("context_fn", module.noop_context_fn)
            return _steer_non_reentrant(phases, function, [*args, *kwargs.values()], context_fn)

        module._checkpoint_without_reentrant_generator_impl = steered_newer
    else:
        older = module._checkpoint_without_reentrant_generator

        def steered_older(function: Any, /, *rest: Any, **kwargs: Any) -> _Phases:
            phases = older(function, *rest, **kwargs)
            context_fn = rest[1] if len(rest) > 1 else module.noop_context_fn
            return _steer_non_reentrant(phases, function, [*rest[5:], *kwargs.values()], context_fn)

        module._checkpoint_without_reentrant_generator = steered_older
