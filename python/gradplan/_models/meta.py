"""Lets a model's code run on the meta device, where it expects a real one.

Autocast works there, and token ids, masks and sizes keep their values. A model steers by those: it
counts an image's tokens, or checks whether a batch is packed.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from gradplan._torch.private import is_mutating, tree_map_only

_CPU, _META = torch.device("cpu"), torch.device("meta")
LARGEST_KNOWN_BYTES = 2**26
_LARGEST_BUFFER_BYTES = 2**20
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_plain_autocast = torch.autocast.__init__


@contextlib.contextmanager
def replacing(owner: object, **attributes: object) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, owner, name, inspect.getattr_static(owner, name))
            setattr(owner, name, value)
        yield


def _autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    if device_type in ("meta", "cuda"):
        dtype = dtype or (torch.float16 if device_type == "cuda" else None)
        device_type = "cpu"
    _plain_autocast(self, device_type, dtype, *args, **kwargs)


def _of_cpu(ask: Any) -> Any:
    return lambda device_type="cuda": ask("cpu" if device_type in ("meta", "cuda") else device_type)


@contextlib.contextmanager
def autocast_on_meta() -> Iterator[None]:
    """The tracer casts meta tensors while the CPU's autocast is on."""
    questions = "is_autocast_enabled", "get_autocast_dtype"
    with (
        replacing(torch.autocast, __init__=_autocast),
        replacing(torch, **{name: _of_cpu(getattr(torch, name)) for name in questions}),
    ):
        yield


def with_values(values: torch.Tensor) -> torch.Tensor:
    """The same tensor on the meta device, where it still knows its values."""
    tensor = torch.empty_like(values, device=_META)
    tensor.__dict__["known_values"] = values
    return tensor


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    if not tensor.is_meta:
        return tensor
    values: torch.Tensor | None = tensor.__dict__.get("known_values")
    return None if values is None or hasattr(values.untyped_storage(), "is_stale") else values


@contextlib.contextmanager
def keeping_constants() -> Iterator[None]:
    """These put numbers on the meta device without any operator that could carry them."""

    def keeping(make: Any) -> Any:
        def make_known(data: Any, *args: Any, **kwargs: Any) -> Any:
            tensor = make(data, *args, **kwargs)
            if tensor.is_meta and not any(True for _ in _tensors(data)):
                tensor.__dict__["known_values"] = make(data, dtype=tensor.dtype, device=_CPU)
            return tensor

        return make_known

    with replacing(torch, tensor=keeping(torch.tensor), as_tensor=keeping(torch.as_tensor)):
        yield


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values if isinstance(values, list | tuple) else [values]:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, values_of, (args, kwargs))
    return func(*args, **(kwargs | ({"device": _CPU} if "device" in kwargs else {})))


def is_known(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is a call on the meta device whose result follows from known values."""
    if args and isinstance(args[0], torch.Tensor) and values_of(args[0]) is None:
        return False  # As for most calls.
    on_meta = kwargs.get("device") == _META
    for tensor in _tensors([args, list(kwargs.values())]):
        if values_of(tensor) is None:
            return False
        on_meta |= tensor.is_meta
    is_arbitrary = torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.__name__
    return on_meta and not is_arbitrary


def call_known(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("device") == _CPU:
        return _on_values(func, args, kwargs)
    if not _READS_VALUES.isdisjoint(func.tags):
        return tree_map_only(torch.Tensor, with_values, _on_values(func, args, kwargs))
    result = func(*args, **kwargs)
    tensors = list(_tensors(result))
    # A large block of floating-point zeros is a buffer to fill, and steers nothing.
    is_buffer = "device" in kwargs and any(tensor.is_floating_point() for tensor in tensors)
    most = _LARGEST_BUFFER_BYTES if is_buffer and "zeros" in func.__name__ else LARGEST_KNOWN_BYTES
    if all(tensor.untyped_storage().nbytes() <= most for tensor in tensors):
        for tensor, values in zip(tensors, _tensors(_on_values(func, args, kwargs)), strict=True):
            tensor.__dict__["known_values"] = values
    return result


def forget_overwritten(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """For a call whose result is not known. All views of what it writes to lose their values."""
    if is_mutating(func):
        for tensor in _tensors([args[:1], kwargs.get("out")]):
            if tensor.is_meta and (values := values_of(tensor)) is not None:
                values.untyped_storage().__dict__["is_stale"] = True
