"""Puts gradplan in DDP's place, for code that constructs DDP itself.

The class's `__new__` is what changes, not a name. So it does not matter how or when the class was
imported, and `isinstance` keeps working for wrappers of both kinds.
"""

import functools
from dataclasses import dataclass
from typing import Any

from torch.nn.parallel.distributed import DistributedDataParallel

from gradplan import _files
from gradplan._budget.budget import Size, checked
from gradplan._ddp.likeness import with_likeness
from gradplan._launch.settings import current_launch
from gradplan._parallel import PlannedDataParallel, check_shard_optimizer


@dataclass(frozen=True, eq=False)
class Patch:
    """What `patch` returns. Leaving it as a context undoes it."""

    plan: _files.PathLike | None
    strict: bool
    sync_unwrapped: bool
    memory_budget: str | None = None
    shard_optimizer: bool | None = None
    gradient_as_bucket_view: bool = False

    def undo(self) -> None:
        """Wrappers that exist stay what they are."""
        if self in _patches:
            _patches.remove(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


_patches: list[Patch] = []


def patch(
    *,
    plan: _files.PathLike | None = None,
    strict: bool = False,
    sync_unwrapped: bool = True,
    memory_budget: Size | None = None,
    shard_optimizer: bool | None = None,
    gradient_as_bucket_view: bool = False,
) -> Patch:
    """From now on, constructing DDP gives a `PlannedDataParallel` with these arguments.

    A wrapper that needs what gradplan does not support stays stock DDP, and says so in one line.
    """
    budget = None if memory_budget is None else checked(memory_budget)
    shards = check_shard_optimizer(shard_optimizer)
    # CPython cannot take a `__new__` away again, so it stays, and does nothing once undone.
    DistributedDataParallel.__new__ = staticmethod(_construct)  # type: ignore[assignment]
    _patches.append(Patch(plan, strict, sync_unwrapped, budget, shards, gradient_as_bucket_view))
    return _patches[-1]


def unpatch() -> None:
    """Undoes every `patch`."""
    _patches.clear()


# Keeps `inspect.signature(DistributedDataParallel)` as it was.
@functools.wraps(DistributedDataParallel.__init__, assigned=(), updated=())
def _construct(cls: type[DistributedDataParallel], *args: Any, **kwargs: Any) -> object:
    is_copy = not args and not kwargs
    if not _patches or is_copy or issubclass(cls, PlannedDataParallel):
        return object.__new__(cls)
    wrapper = _blank(cls)
    vars(wrapper).update(_preset=vars(_patches[-1]), _asked_for=cls)
    return wrapper


def _blank(cls: type[DistributedDataParallel]) -> object:
    return object.__new__(PlannedDataParallel if cls is DistributedDataParallel else _rebased(cls))


@functools.cache
def _rebased(subclass: type[DistributedDataParallel]) -> type:
    """The trainer's subclass of DDP, with `super()` leading to gradplan."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (subclass,), self.__getstate__()

    members = {"__reduce_ex__": reduce, "_passes_for": subclass}
    own_metaclass: type = type(subclass)
    metaclass = with_likeness(own_metaclass)
    rebased: type = metaclass(subclass.__name__, (subclass, PlannedDataParallel), members)
    return rebased


# Under a launcher, the first use of DDP imports this module. Each wrapper reads the launcher's
# options itself, but one that stays stock DDP must say that it has no budget.
if _launch := current_launch():
    patch(memory_budget=_launch.memory_budget)
