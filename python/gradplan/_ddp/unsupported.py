"""What gradplan cannot do. Under `patch`, such a wrapper is built as stock DDP."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel

Arguments = ParamSpec("Arguments")
Wrapper = TypeVar("Wrapper", bound=DistributedDataParallel)

# The private steps of DDP that gradplan calls too, so that a subclass may override them.
_HONOURED_STEPS = {
    "_assign_modules_buffers",
    "_check_sync_bufs_pre_fwd",
    "_inside_ddp_forward",
    "_post_forward",
    "_pre_forward",
    "_run_ddp_forward",
    "_sync_buffers",
}


class UnsupportedError(NotImplementedError):
    def __init__(self, message: str, feature: str = "") -> None:
        super().__init__(message)
        self.feature = feature


def refuse(feature: str, instead: str) -> NoReturn:
    raise UnsupportedError(f"gradplan does not support {feature}. {instead}", feature)


def or_stock_ddp(
    init: Callable[Concatenate[Wrapper, Arguments], None],
) -> Callable[Concatenate[Wrapper, Arguments], None]:
    """For a constructor that refuses before it communicates or changes the module."""

    @functools.wraps(init)
    def construct(self: Wrapper, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        asked_for = vars(self).pop("_asked_for", None)  # From `patch`.
        if asked_for is None:
            return init(self, *args, **kwargs)
        earlier = dict(vars(self))
        feature = _needs_ddps_reducer(asked_for, args[0] if args else kwargs.get("module"))
        if not feature:
            try:
                return init(self, *args, **kwargs)
            except UnsupportedError as error:
                feature = error.feature
        self.__dict__ = earlier
        become_stock(self, asked_for, feature)
        return DistributedDataParallel.__init__(self, *args, **kwargs)  # type: ignore[arg-type]

    return construct


def become_stock(wrapper: DistributedDataParallel, asked_for: type, feature: str) -> None:
    """Undoes `patch` for a wrapper that has yet to be constructed."""
    budget = vars(wrapper).pop("_preset")["memory_budget"]
    wrapper.__class__ = asked_for
    if dist.get_rank() == 0:
        loss = ", with no memory budget" if budget else ""
        print(f"gradplan does not support {feature}, so this is stock DDP{loss}.", file=sys.stderr)


def _needs_ddps_reducer(wrapper: type[DistributedDataParallel], module: Any) -> str | None:
    """The feature that would be ignored in silence, if any."""
    # It wraps only a list of the parameters, and runs the module itself.
    if type(module) is nn.ParameterList:
        return "torch's composable replicate()"
    if torch._dynamo.utils.get_optimize_ddp_mode() == "python_reducer":
        return "the Python reducer for compiled autograd"
    for step in sorted(_ddps_own_steps() - _HONOURED_STEPS):
        if inspect.getattr_static(wrapper, step) is not vars(DistributedDataParallel)[step]:
            return f"a subclass that overrides {step}"
    return None


def _ddps_own_steps() -> set[str]:
    """The private methods that the installed DDP calls itself."""
    members = vars(DistributedDataParallel).items()
    methods = {name: inspect.unwrap(m) for name, m in members if inspect.isfunction(m)}
    called = {name for own, m in methods.items() for name in m.__code__.co_names if name != own}
    return {name for name in called & methods.keys() if name[0] == "_" and name[1] != "_"}
