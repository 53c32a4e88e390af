"""Lists a module's parameters and buffers, and tells the runtime when to ask for them again."""

import functools
import sys
import weakref
from collections.abc import Collection

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradplan import _native
from gradplan._ddp.unsupported import UnsupportedError
from gradplan._torch import private
from gradplan._torch.tensors import all_parameters

NamedTensors = list[tuple[str, torch.Tensor]]


@functools.cache
def _watch_registrations() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_native.note_module_change)
    nn.modules.module.register_module_module_registration_hook(_native.note_module_change)


def named_buffers(module: nn.Module, ignored: Collection[str]) -> NamedTensors:
    return [entry for entry in module.named_buffers() if entry[0] not in ignored]


def _is_ignored(name: str, ignored: Collection[str]) -> bool:
    # DDP's reducer knows the outermost module's own parameters with a dot before their names.
    return name in ignored or f".{name}" in ignored


def _is_dtensor(parameter: torch.Tensor) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return isinstance(parameter, dtensor)


class Inventory:
    """What a wrapper answers for in its module: all but the ignored names."""

    def __init__(self, module: nn.Module, ignored: Collection[str]) -> None:
        _watch_registrations()
        self._module, self._ignored = module, ignored
        # These stay ignored under any name that they get later. `Module.to` swaps a subclass's
        # tensor, which a weak reference would prevent.
        self._left_out = [
            weakref.ref(p) if type(p) is nn.Parameter else lambda p=p: p
            for name, p in all_parameters(module)
            if _is_ignored(name, ignored)
        ]
        self._choose_witnesses()

    def parameters(self) -> NamedTensors:
        left_out = {parameter() for parameter in self._left_out}
        return [entry for entry in all_parameters(self._module) if entry[1] not in left_out]

    def buffers(self) -> NamedTensors:
        return named_buffers(self._module, self._ignored)

    def require_supported(self) -> None:
        for name, parameter in self.parameters():
            if isinstance(parameter, nn.UninitializedParameter):
                raise RuntimeError(
                    f"gradplan: parameter {name!r} is not initialized; "
                    "run one forward before wrapping"
                )
            if _is_dtensor(parameter):
                raise UnsupportedError(
                    f"gradplan: parameter {name!r} is a DTensor; "
                    "sharded parameters are not supported",
                    feature="DTensor parameters",
                )

    def report_to(self, native: _native.DataParallel) -> None:
        # The collector cannot see what C++ holds, and a module may refer to its wrapper.
        own = weakref.ref(self)
        native.watch_parameters(lambda: inventory._list_again() if (inventory := own()) else [])

    def follow(self, module: nn.Module) -> None:
        """Notices the changes that call no registration hook."""
        if (
            module is not self._module
            or any(id(getattr(owner(), name, None)) != was for owner, name, was in self._witnesses)
            or any(len(inner() or ()) != length for inner, length in self._lengths)
        ):
            self._module = module
            self._choose_witnesses()
            _native.note_module_change()

    def _choose_witnesses(self) -> None:
        modules = list(self._module.modules())
        # `Module.to` can replace all parameters, so one is enough to watch.
        held = ((m, *named) for m in modules for named in m.named_parameters(recurse=False))
        self._witnesses = next(
            ([(weakref.ref(m), name, id(p))] for m, name, p in held if p.requires_grad), []
        )
        self._lengths = [  # These have `insert`.
            (weakref.ref(inner), len(inner))
            for inner in modules
            if isinstance(inner, nn.ModuleList | nn.Sequential)
        ]

    @private.disable_dynamo
    def _list_again(self) -> NamedTensors:
        self._choose_witnesses()
        ignored = {*self._ignored, *private.ignored_by_ddp(self._module)}
        listed = self.parameters()
        others = {parameter for name, parameter in listed if _is_ignored(name, ignored)}
        for inner in self._module.modules():
            if isinstance(inner, DistributedDataParallel):  # It averages its own.
                others.update(inner.parameters())
        lazy = {p for _, p in listed if isinstance(p, nn.UninitializedParameter)}
        if lazy:  # A forward gives it a shape, and registers nothing.
            _native.note_module_change()
        others |= lazy
        return [
            (name, parameter)
            for name, parameter in listed
            if isinstance(parameter, nn.Parameter)
            and parameter not in others
            and not _is_dtensor(parameter)
        ]
