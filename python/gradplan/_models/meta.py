"""Lets a model ask for autocast on a device that is not there."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

_plain_autocast = torch.autocast.__init__


def _autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    if device_type in ("meta", "cuda"):
        dtype = dtype or (torch.float16 if device_type == "cuda" else None)
        device_type = "cpu"
    _plain_autocast(self, device_type, dtype, *args, **kwargs)


@contextlib.contextmanager
def autocast_on_meta() -> Iterator[None]:
    """The tracer casts meta tensors while the CPU's autocast is on."""
    with mock.patch.object(torch.autocast, "__init__", _autocast):
        yield
