"""Copies the containers and plain objects around tensors, and never the tensors."""

import contextlib
import copy
from types import ModuleType
from typing import Any

from torch import Tensor

# Enough for a cache of several caches, each with a list of layers.
_MAX_DEPTH = 7
# The members of a larger container, such as a vocabulary, are not looked into.
_MAX_MEMBERS = 1024
_ATOMS = frozenset([bool, int, float, str, type(None)])


def _members(value: Any) -> dict[Any, Any] | None:
    """Those of a container or a plain object. Anything else is taken as it is."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if isinstance(value, ModuleType) or callable(value):
        return None
    return getattr(value, "__dict__", None)


class StructureCopier:
    """What its values share, their copies share too. A key-value cache grows by new tensors."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        """Those that it has come across."""
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int = _MAX_DEPTH) -> Any:
        if type(value) in _ATOMS:
            return value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if type(value).__module__.startswith("numpy.random."):  # Its state is out of sight.
            return self._copies.setdefault(id(value), copy.deepcopy(value))
        members = _members(value) if depth else None
        if members is None:
            return value
        if isinstance(value, tuple):
            items = [self.copy(item, depth - 1) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else tuple.__new__(type(value), items)
        new = value
        with contextlib.suppress(TypeError):  # It refuses to be copied.
            new = copy.copy(value)
        self._copies[id(value)] = new
        if new is not value and len(members) <= _MAX_MEMBERS:
            table: Any = new if isinstance(new, list | dict) else vars(new)
            for key, item in members.items():
                if (copied := self.copy(item, depth - 1)) is not item:
                    table[key] = copied
        return new
