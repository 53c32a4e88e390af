"""Lists a module's parameters and buffers, and notices when that list goes out of date."""

import functools
import sys
from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradplan._ddp.unsupported import UnsupportedError
from gradplan._module.newcomers import Newcomer, Newcomers

NamedTensors = list[tuple[str, torch.Tensor]]

# Walking a large module at every step is slow, so it is walked again only after this has moved.
_registrations = 0


def _count_registration(*_: object) -> None:
    global _registrations
    _registrations += 1


@functools.cache
def _watch_registrations() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_count_registration)
    nn.modules.module.register_module_module_registration_hook(_count_registration)


def _owners(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, owner in module.named_modules():
        yield (f"{name}." if name else ""), owner


def all_parameters(module: nn.Module) -> NamedTensors:
    """A tensor that several modules hold comes once for each; a reused module comes once."""
    return [
        (prefix + name, parameter)
        for prefix, owner in _owners(module)
        for name, parameter in owner.named_parameters(recurse=False)
    ]


def named_buffers(module: nn.Module, ignored: Collection[str]) -> NamedTensors:
    return [entry for entry in module.named_buffers() if entry[0] not in ignored]


def _is_ignored(name: str, ignored: Collection[str]) -> bool:
    # DDP's reducer knows the outermost module's own parameters with a dot before their names.
    return name in ignored or f".{name}" in ignored


def _trains_directly(owner: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in owner.parameters(recurse=False))


def _check_supported(name: str, parameter: torch.Tensor) -> None:
    if isinstance(parameter, nn.UninitializedParameter):
        raise RuntimeError(
            f"gradplan: parameter {name!r} is not initialized; run one forward before wrapping"
        )
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if isinstance(parameter, dtensor):
        raise UnsupportedError(
            f"gradplan: parameter {name!r} is a DTensor; sharded parameters are not supported",
            feature="DTensor parameters",
        )


class Inventory:
    """What a wrapper answers for in its module: all but the ignored names."""

    def __init__(self, module: nn.Module, ignored: Collection[str]) -> None:
        _watch_registrations()
        self._everything = all_parameters(module)
        left_out = {id(tensor) for name, tensor in self._everything if _is_ignored(name, ignored)}
        self.parameters = [entry for entry in self._everything if id(entry[1]) not in left_out]
        for name, parameter in self.parameters:
            _check_supported(name, parameter)
        self._ignored = ignored
        self.newcomers = Newcomers()
        self._walk(module)

    def _walk(self, module: nn.Module) -> None:
        self._module = module
        self._walked_at = _registrations
        # `Module.to` can replace all parameters and register none, so one module's are watched.
        place = next((o._parameters for o in module.modules() if _trains_directly(o)), {})
        self._witnesses = [(place, key, tensor) for key, tensor in place.items()]
        known = {id(tensor) for _, tensor in self._everything}
        for inner in module.modules():
            if isinstance(inner, DistributedDataParallel):  # It averages its own.
                known.update(map(id, inner.parameters()))
        by_name = dict(self.parameters)
        self.newcomers.present = [
            Newcomer(name, tensor, by_name.get(name))
            for name, tensor in all_parameters(module)
            if id(tensor) not in known
            and not _is_ignored(name, self._ignored)
            and isinstance(tensor, nn.Parameter)
        ]

    def refresh(self, module: nn.Module) -> None:
        replaced = any(place.get(key) is not tensor for place, key, tensor in self._witnesses)
        if replaced or self._walked_at != _registrations:
            self._walk(module)

    def buffers(self) -> NamedTensors:
        return named_buffers(self._module, self._ignored)
