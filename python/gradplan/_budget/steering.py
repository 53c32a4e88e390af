"""What a checkpoint finds of the budget whose forward it runs in."""

import functools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Protocol

import torch
from torch import nn

from gradplan import _native

_thread = threading.local()


class Installable(Protocol):
    def install(self) -> None: ...
    def uninstall(self) -> None: ...


@dataclass
class Steering:
    native: _native.Budget
    device: torch.device
    names: dict[int, str]
    """Of the model's modules, by their ids."""
    blocks: Sequence[Installable]
    added_call: _native.NonReentrantCall | None = None
    """That of the added checkpoint which is running."""

    def open(self) -> None:
        if earlier := current():  # Ctrl-C skips the hook that would have closed it.
            earlier.close()
        _thread.steering = self
        for block in self.blocks:
            block.install()

    def close(self) -> None:
        _thread.steering = self.added_call = None
        for block in self.blocks:
            block.uninstall()

    def identify(self, function: object, args: Sequence[object]) -> tuple[int, str]:
        """A key that is the same in each step, though closures are made anew, and a name."""
        modules = [value for value in args if isinstance(value, nn.Module)]
        ids = [id(part) for value in (function, *modules) for part in self._lasting_parts(value)]
        return hash(tuple(ids)), max((self.names.get(i, "") for i in ids), key=len, default="")

    def _lasting_parts(self, value: object, depth: int = 3) -> Iterator[object]:
        """The code and the modules behind a callable."""
        inner: Sequence[object] = ()
        if id(value) in self.names:
            yield value
        elif isinstance(value, nn.Module):  # Such as a slice of a list of layers.
            inner = list(value.children())[:1]
        elif isinstance(value, functools.partial):
            inner = value.func, *value.args
        elif isinstance(value, MethodType):
            inner = value.__func__, value.__self__
        elif isinstance(value, FunctionType):
            yield value.__code__
            inner = [*captured(value), *(value.__defaults__ or ())]
        for part in inner if depth else ():
            yield from self._lasting_parts(part, depth - 1)


def captured(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has no value yet.
            continue


def current() -> Steering | None:
    return getattr(_thread, "steering", None)
