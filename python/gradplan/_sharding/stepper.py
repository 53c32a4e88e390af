"""Follows one optimizer's steps, and leaves each parameter's update to its owner."""

import itertools
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from gradplan._native import OptimizerShards
from gradplan._sharding.entries import Parked, is_aliased, is_plain
from gradplan._sharding.probe import Behaviour, UnshardableError, probe
from gradplan._sharding.stand_in import StandIn, parameters_of
from gradplan._sharding.state import Owned
from gradplan._torch import private

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__


def _frames(thread: int) -> list[FrameType]:
    """A variable that held them would form a cycle, and keep their gradients alive."""
    return [frame for frame, _ in traceback.walk_stack(sys._current_frames().get(thread))]


def _temporaries(group: dict[str, Any], sizes: list[int]) -> int:
    """Torch's adaptive optimizers take a root of all tensors at once, or on the CPU of each."""
    if not sizes or "eps" not in group or "foreach" not in group or group.get("fused"):
        return 0
    if group["foreach"] or (group["foreach"] is None and not group["params"][0].is_cpu):
        return sum(sizes)
    return max(before + 2 * size for before, size in itertools.pairwise([0, *sizes]))


def _setting(value: Any) -> Any:
    """As far as it can be compared between ranks without waiting for the device."""
    if isinstance(value, tuple):
        return list(map(_setting, value))
    if isinstance(value, torch.Tensor) and value.is_cpu:
        return value.tolist()
    return value if isinstance(value, float) or is_plain(value) else None


class Stepper:
    """It does not keep the optimizer alive, whose hooks another may share."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.stays_whole = False
        self._optimizer = weakref.ref(optimizer)
        self._stand_in: StandIn | None = None
        self._shards: OptimizerShards | None = None
        self._occasion: int | None = None
        self._behaviour = Behaviour([], counts_versions=True)
        self._step_hooks: list[Any] = []
        # torch runs the hooks again for `super().step()`, and none after a step that has raised.
        self._depth = self._thread = 0
        self._frame: FrameType | None = None
        self._hidden: dict[torch.Tensor, torch.Tensor] = {}

    def hook(self, optimizer: Any) -> None:
        """Ours come closest to the step, so the script's see all gradients and the new weights."""
        if not self._step_hooks:
            self._step_hooks = [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_step_post_hook(self._after_step),
            ]
        before, after = self._step_hooks
        before.hooks_dict_ref().move_to_end(before.id)
        after.hooks_dict_ref().move_to_end(after.id, last=False)

    def unhook_if_idle(self) -> None:
        while self._step_hooks and self._stand_in is None and not self._is_stepping():
            self._step_hooks.pop().remove()

    def _is_stepping(self) -> bool:
        return self._depth > 0 and (self._frame is None or self._frame in _frames(self._thread))

    @private.disable_dynamo
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if optimizer is not self._optimizer():
            return None
        if self._is_stepping():
            self._depth += 1
            return None
        self._end()
        self._depth, self._thread = 1, threading.get_ident()
        self._frame = next((f for f in _frames(self._thread) if f.f_code is _HOOKED_STEP), None)
        given = [value for value in (*args[1:], *kwargs.values()) if value is not None]
        closure: Callable[[], Any] | None = args[1] if args[1:] else kwargs.get("closure")
        has_others = len(given) != callable(closure)
        if closure is None or has_others:
            self._begin(optimizer, has_closure=False, has_others=has_others)
            return None
        calls = itertools.count()

        def closure_then_begin() -> Any:
            loss = closure()
            if next(calls) == 0:
                self._begin(optimizer, has_closure=True, has_others=False)
            return loss

        if args[1:]:
            return (args[0], closure_then_begin, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_begin}

    @private.disable_dynamo
    def _begin(self, optimizer: Optimizer, has_closure: bool, has_others: bool) -> None:
        if self.stays_whole:
            return
        if self._stand_in:
            self._stand_in.notice_new_state()
        shards = self._shards or self._consider(optimizer)
        try:
            if shards and has_others:
                raise UnshardableError("its step takes arguments")
            if shards and len(self._behaviour.state_bytes) != len(optimizer.param_groups):
                self._behaviour = probe(optimizer, self._peek, has_closure, shards.is_asked_for())
            if shards and (self._shards or shards.is_needed(*self._needs(optimizer))):
                self._begin_sharded(optimizer, shards)
        except UnshardableError as error:
            assert shards
            shards.keep_whole(str(error))
            self.stays_whole = True
        if self._stand_in and not self._stand_in.is_aside:
            self._stand_in.remove()
            self._stand_in = None
        if self.stays_whole and shards and shards.warning:
            warnings.warn(shards.warning, stacklevel=2)

    def _consider(self, optimizer: Optimizer) -> OptimizerShards | None:
        occasion, self._occasion = self._occasion, OptimizerShards.occasion()
        if occasion == self._occasion:
            return None
        return OptimizerShards.consider(parameters_of(optimizer), type(optimizer).__name__)

    def _entries(self) -> Any:
        """Those that are on the device."""
        return self._stand_in.state.entries if self._stand_in else vars(self._optimizer())["state"]

    def _peek(self, key: torch.Tensor) -> Parked | None:
        if key in self._entries():
            return Parked(self._entries()[key], frozenset())
        return self._stand_in.state.parked.get(key) if self._stand_in else None

    def _needs(self, optimizer: Optimizer) -> tuple[int, int]:
        """The state that a whole step would add on the device, and its temporaries."""
        new_state = temporaries = 0
        for group, each in zip(optimizer.param_groups, self._behaviour.state_bytes, strict=True):
            stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
            new_state += (each or 0) * sum(p.numel() for p in stepped if not self._entries().get(p))
            temporaries = max(temporaries, _temporaries(group, [p.nbytes for p in stepped]))
        return new_state, temporaries

    def stand_in(self, optimizer: Optimizer) -> StandIn | None:
        """None if something else holds the optimizer's state, and would see only a part of it."""
        if self._stand_in is None and not is_aliased(vars(optimizer), "state"):
            self._stand_in = StandIn(optimizer)
            self.hook(optimizer)
        return None if self._stand_in and self._stand_in.is_removed else self._stand_in

    def _begin_sharded(self, optimizer: Optimizer, shards: OptimizerShards) -> None:
        if (stand_in := self.stand_in(optimizer)) is None:
            raise UnshardableError("the script or another optimizer holds its dictionary of state")
        state = stand_in.state
        members = [
            p
            for group, each in zip(optimizer.param_groups, self._behaviour.state_bytes, strict=True)
            for p in group["params"]
            if shards.covers(p) and (each is not None or p in state.owners)
        ]
        if not members:
            raise UnshardableError("it has none")
        settings = [
            {key: _setting(value) for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        shards.answer = state.share.answer
        ranks = shards.begin_step(members, repr(settings), stand_in.has_loaded)
        if ranks is None:
            self.stays_whole = True
            return
        self._shards = state.shards = shards
        owners = enumerate(zip(members, ranks, strict=True))
        state.begin_step({p: Owned(index, rank) for index, (p, rank) in owners if rank is not None})
        stand_in.has_loaded = False
        stand_in.step_aside()
        self._hidden = {p: p.grad for p in members if state.is_foreign(p) and p.grad is not None}
        for parameter in self._hidden:
            parameter.grad = None

    @private.disable_dynamo
    def _after_step(self, optimizer: Any, *_: object) -> None:
        if optimizer is not self._optimizer():
            return
        self._depth -= 1
        if self._depth > 0:
            return
        hidden, was_sharded = self._hidden, self._stand_in and self._stand_in.is_aside
        self._end()
        if not was_sharded or not self._shards:
            return
        self._shards.end_step()
        if self._behaviour.counts_versions:
            torch.autograd.graph.increment_version(list(hidden))
        # A fused step takes a GradScaler's factor out of the gradients, unless it is skipped.
        if (scale := vars(optimizer).get("grad_scale")) is not None:
            divisor = torch.where(vars(optimizer)["found_inf"] > 0, 1, scale).reshape(())
            for gradient in hidden.values():
                gradient.div_(divisor.to(gradient.device))

    def _end(self) -> None:
        if self._stand_in:
            self._stand_in.step_back()
        for parameter, gradient in self._hidden.items():
            if parameter.grad is None:
                parameter.grad = gradient
        self._depth, self._frame, self._hidden = 0, None, {}

    def before_forward(self) -> None:
        if self._depth > 0 and not self._is_stepping():
            self._hidden = {}  # The step raised, and a `zero_grad` since has not seen these.
            self._end()
        if self._stand_in:
            self._stand_in.notice_new_state()
            self._stand_in.state.park_fetched()
