"""Copies what a block changes as it runs, so that its recompute neither sees nor repeats that."""

import contextlib
import copy
import pickle
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor, nn

# Enough for a cache of several caches, each with a list of layers.
_MAX_DEPTH = 7
_MODULE_MEMBERS = frozenset([*vars(nn.Module()), "forward"])
_ABSENT = object()

_Place = tuple[dict[str, Any], str]
"""A module's table of attributes or of buffers, and a name in it."""


def _members(value: Any) -> dict[Any, Any] | None:
    """Those of a container or a plain object. Anything else is taken as it is."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if isinstance(value, Tensor | ModuleType) or callable(value):
        return None
    return getattr(value, "__dict__", None)


def copy_structure(
    value: Any, depth: int = _MAX_DEPTH, copies: dict[int, Any] | None = None
) -> Any:
    """New containers around the same tensors. A key-value cache grows by replacing those."""
    members = _members(value) if depth else None
    if members is None:
        return value
    copies = {} if copies is None else copies
    if isinstance(value, tuple):
        items = [copy_structure(item, depth - 1, copies) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else tuple.__new__(type(value), items)
    if id(value) not in copies:
        copies[id(value)] = value
        with contextlib.suppress(TypeError):  # It refuses to be copied.
            copies[id(value)] = copy.copy(value)
        if (new := copies[id(value)]) is not value:
            table: Any = new if isinstance(new, list | dict) else vars(new)
            for key, item in members.items():
                if (copied := copy_structure(item, depth - 1, copies)) is not item:
                    table[key] = copied
    return copies[id(value)]


def _is_alike(old: Any, new: Any, depth: int = _MAX_DEPTH) -> bool:
    if old is new or depth == 0:
        return True
    before, now = _members(old), _members(new)
    if before is None or now is None or before.keys() != now.keys():
        return False
    return all(_is_alike(before[key], now[key], depth - 1) for key in before)


def host_random_state() -> object:
    """That of Python and NumPy, which a checkpoint does not replay."""
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and pickle.dumps(numpy.random.get_state())


def _copy_of(value: Any) -> Any:
    is_constant = isinstance(value, Tensor) and not value.requires_grad
    return value.clone() if is_constant else copy_structure(value)


def _put(place: _Place, value: Any) -> None:
    table, name = place
    if value is _ABSENT:
        table.pop(name, None)
    else:
        table[name] = value


@dataclass
class Snapshot:
    values: list[tuple[_Place, Any]]
    stamps: list[tuple[Tensor | None, int]]
    """Each buffer of the block, and its version."""

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        present = [(place, place[0].get(place[1], _ABSENT)) for place, _ in self.values]
        for place, value in self.values:
            _put(place, _copy_of(value))
        try:
            yield
        finally:
            for place, value in present:
                _put(place, value)


class BlockState:
    """The first snapshot has all of a block's buffers and attributes. Later, what has changed."""

    def __init__(self, block: nn.Module) -> None:
        self._tables = [vars(module) for module in block.modules()]
        self._buffers = [(m._buffers, name) for m in block.modules() for name in m._buffers]
        self._changing_attributes: list[_Place] = []
        self._changes_buffers = False
        self.is_known = False

    def _attributes(self) -> list[_Place]:
        return [(t, name) for t in self._tables for name in t if name not in _MODULE_MEMBERS]

    def _stamps(self) -> list[tuple[Tensor | None, int]]:
        buffers = (table.get(name) for table, name in self._buffers)
        return [(b, 0 if b is None or b.is_inference() else b._version) for b in buffers]

    def _copy_buffers(self) -> list[tuple[_Place, Any]]:
        return [((table, name), _copy_of(table.get(name))) for table, name in self._buffers]

    def take_snapshot(self) -> Snapshot:
        places = self._changing_attributes if self.is_known else self._attributes()
        copies: dict[int, Any] = {}
        values = [(p, copy_structure(p[0].get(p[1], _ABSENT), copies=copies)) for p in places]
        if self._changes_buffers or not self.is_known:
            values += self._copy_buffers()
        return Snapshot(values, self._stamps())

    def learn(self, snapshot: Snapshot, wrote_buffers: bool) -> None:
        """Call it when the block has run. It also cuts the snapshot down to what is needed."""
        stamps = zip(snapshot.stamps, self._stamps(), strict=True)
        changed = wrote_buffers or any(a is not b or v != w for (a, v), (b, w) in stamps)
        snapshot.stamps = []
        if not self.is_known:
            before = {(id(table), name): value for (table, name), value in snapshot.values}
            self._changing_attributes = [
                (table, name)
                for table, name in self._attributes()
                if not _is_alike(before.get((id(table), name), _ABSENT), table[name])
            ]
            places = self._changing_attributes + (self._buffers if changed else [])
            snapshot.values = [(p, before.get((id(p[0]), p[1]), _ABSENT)) for p in places]
        elif changed and not self._changes_buffers:
            # Their earlier values are gone, but at least the recompute will not change them again.
            snapshot.values += self._copy_buffers()
        self._changes_buffers |= changed
        self.is_known = True
