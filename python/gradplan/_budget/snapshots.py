"""A block as it was when it was called, so that its recompute sees and leaves no change."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gradplan._budget.structures import StructureCopier
from gradplan._budget.surroundings import Globals, undoing_records

# A buffer up to this size is copied at each call, in case the script changes it before backward.
_SMALL_BYTES = 2**16
_MODULE_MEMBERS = frozenset([*vars(nn.Module()), "forward"])
_tables_of = operator.attrgetter(
    "__dict__",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
)

_Table = dict[Any, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _without_graph(value: Any) -> Any:
    """What a block has stashed would hold the last step's graph, and that its snapshot."""
    has_graph = isinstance(value, Tensor) and value.grad_fn is not None
    return value.detach().requires_grad_() if has_graph else value


def _fill(table: _Table, contents: _Table) -> None:
    if table or contents:
        table.clear()
        table.update(contents)


class Snapshot:
    def __init__(self, block: nn.Module, arguments: Arguments, copies_all_buffers: bool) -> None:
        self._modules = list(block.modules())
        self._globals = Globals.now()
        self._tables = {id(t): (t, t.copy()) for m in self._modules for t in _tables_of(m)}
        self._flags = [
            (p, p.requires_grad)
            for module in self._modules
            for p in module._parameters.values()
            if p is not None
        ]

        copier = StructureCopier()
        self._arguments: Arguments = copier.copy(arguments)
        self._attributes = [
            (vars(module), name, copier.copy(_without_graph(vars(module)[name])))
            for module in self._modules
            for name in vars(module).keys() - _MODULE_MEMBERS
        ]
        for table, name, _ in self._attributes:
            del self._tables[id(table)][1][name]

        buffers = [b for m in self._modules for b in m._buffers.values() if b is not None]
        self._buffers = [(buffer, _version(buffer)) for buffer in buffers]
        self._copies = {
            id(buffer): buffer.clone()
            for buffer in buffers
            if not buffer.requires_grad and (copies_all_buffers or _is_small(buffer))
        }
        self._read = [*copier.tensors, *(p for p, _ in self._flags), *buffers]
        self._versions: list[int] = []

    def finish(self, may_write_buffers: bool) -> bool:
        """Call it when the block has run. Returns whether that has changed a buffer in place."""
        wrote = may_write_buffers or any(_version(b) != version for b, version in self._buffers)
        if not wrote:
            self._copies = {key: copy for key, copy in self._copies.items() if _is_small(copy)}
        self._globals = self._globals.without_unused()
        self._read = [tensor for tensor in self._read if id(tensor) not in self._copies]
        self._versions = list(map(_version, self._read))
        return wrote

    def is_overwritten(self) -> bool:
        return any(_version(t) != v for t, v in zip(self._read, self._versions, strict=False))

    @contextlib.contextmanager
    def in_place(self) -> Iterator[Arguments]:
        """The block works on copies again, since a second backward may need this snapshot."""
        present = [(table, table.copy()) for table, _ in self._tables.values()]
        toggled = [p for p, flag in self._flags if p.requires_grad != flag]
        copier = StructureCopier()
        try:
            for table, contents in self._tables.values():
                _fill(table, contents)
            for table, name, value in self._attributes:
                table[name] = copier.copy(value)
            for module in self._modules:
                for name, buffer in module._buffers.items():
                    if id(buffer) in self._copies:
                        module._buffers[name] = self._copies[id(buffer)].clone()
            _toggle(toggled)
            with self._globals.in_place(), undoing_records(self._modules):
                yield copier.copy(self._arguments)
        finally:
            _toggle(toggled)
            for table, contents in present:
                _fill(table, contents)


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() <= _SMALL_BYTES


def _toggle(parameters: list[nn.Parameter]) -> None:
    for parameter in {id(p): p for p in parameters}.values():
        parameter.requires_grad_(not parameter.requires_grad)
