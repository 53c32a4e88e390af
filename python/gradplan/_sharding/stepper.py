"""Follows one optimizer's steps, and leaves each parameter's update to its owner."""

import itertools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradplan._native import OptimizerShards
from gradplan._sharding.entries import Parked, is_plain, park
from gradplan._sharding.probe import UnshardableError, probe
from gradplan._sharding.state import Owned, ShardedState

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _frames(thread: int) -> list[FrameType]:
    top = sys._current_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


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
    """It does not keep the optimizer alive."""

    def __init__(self) -> None:
        self.state: ShardedState | None = None
        self.stays_whole = False
        self._shards: OptimizerShards | None = None
        self._occasion: int | None = None
        self._state_bytes: list[float | None] = []
        self._has_loaded = False
        self._aside: dict[Any, Parked] = {}
        self._step_hooks: list[RemovableHandle] = []
        self._state_hooks: list[RemovableHandle] = []
        # torch runs the hooks again for `super().step()`, and none after a step that has raised.
        self._depth = self._thread = 0
        self._frame: FrameType | None = None
        self._hidden: dict[torch.Tensor, torch.Tensor] | None = None

    def hook(self, optimizer: Any) -> None:
        """Ours come closest to the step, so the script's see all gradients and the new weights."""
        if not self._step_hooks:
            self._step_hooks = [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_step_post_hook(self._after_step),
            ]
        before, after = self._step_hooks
        optimizer._optimizer_step_pre_hooks.move_to_end(before.id)
        optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)

    def unhook_if_idle(self) -> None:
        while self._step_hooks and self.state is None and not self._is_stepping():
            self._step_hooks.pop().remove()

    def _is_stepping(self) -> bool:
        return self._depth > 0 and (self._frame is None or self._frame in _frames(self._thread))

    @torch._disable_dynamo
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if self._is_stepping():
            self._depth += 1
            return None
        self._end(optimizer)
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

    @torch._disable_dynamo
    def _begin(self, optimizer: Optimizer, has_closure: bool, has_others: bool) -> None:
        if self.stays_whole:
            return
        self.adopt_loaded_state(optimizer)
        shards = self._shards or self._consider(optimizer)
        try:
            if shards and has_others:
                raise UnshardableError("its step takes arguments")
            if shards and len(self._state_bytes) != len(optimizer.param_groups):
                self._state_bytes = probe(optimizer, self._peek(optimizer), has_closure)
            if shards and (self._shards or shards.is_needed(*self._needs(optimizer))):
                self._begin_sharded(optimizer, shards)
        except UnshardableError as error:
            assert shards
            shards.keep_whole(str(error))
            self.stays_whole = True
        if self.stays_whole and shards and shards.warning:
            warnings.warn(shards.warning, stacklevel=2)
        if self._hidden is None and self.state is not None:
            optimizer.state, self.state = self.state.made_whole(), None  # type: ignore[assignment]
            while self._state_hooks:
                self._state_hooks.pop().remove()

    def _consider(self, optimizer: Optimizer) -> OptimizerShards | None:
        occasion, self._occasion = self._occasion, OptimizerShards.occasion()
        if occasion == self._occasion:
            return None
        return OptimizerShards.consider(_parameters(optimizer), type(optimizer).__name__)

    def _peek(self, optimizer: Optimizer) -> Callable[[torch.Tensor], Parked | None]:
        state = self.state
        entries = optimizer.state if state is None else state.entries
        parked = {} if state is None else state.parked
        return lambda key: Parked(entries[key], frozenset()) if key in entries else parked.get(key)

    def _needs(self, optimizer: Optimizer) -> tuple[int, int]:
        """The state that a whole step would add on the device, and its temporaries."""
        present = optimizer.state if self.state is None else self.state.entries
        new_state = temporaries = 0
        for group, each in zip(optimizer.param_groups, self._state_bytes, strict=True):
            stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
            new_state += int((each or 0) * sum(p.numel() for p in stepped if not present.get(p)))
            temporaries = max(temporaries, _temporaries(group, [p.nbytes for p in stepped]))
        return new_state, temporaries

    def _begin_sharded(self, optimizer: Optimizer, shards: OptimizerShards) -> None:
        groups = zip(optimizer.param_groups, self._state_bytes, strict=True)
        state = self.stand_in_for_state(optimizer)
        stateful = [
            p for g, each in groups for p in g["params"] if each is not None or p in state.owners
        ]
        members = [parameter for parameter in stateful if shards.covers(parameter)]
        if not members:
            raise UnshardableError("it has none")
        settings = [
            {key: _setting(value) for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        shards.answer = state.share.answer
        ranks = shards.begin_step(members, repr(settings), self._has_loaded)
        if ranks is None:
            self.stays_whole = True
            return
        self._shards = state.shards = shards
        self._has_loaded = False
        owners = enumerate(zip(members, ranks, strict=True))
        state.begin_step({p: Owned(index, rank) for index, (p, rank) in owners if rank is not None})
        optimizer.state = state.entries  # type: ignore[assignment]
        self._hidden = {p: p.grad for p in members if state.is_foreign(p) and p.grad is not None}
        for parameter in self._hidden:
            parameter.grad = None

    @torch._disable_dynamo
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        was_sharded = self._hidden is not None
        self._end(optimizer)
        if was_sharded and self._shards:
            self._shards.end_step()

    def _show_state(self, optimizer: Optimizer) -> None:
        if self.state is not None and optimizer.state is self.state.entries:
            optimizer.state = self.state  # type: ignore[assignment]
            self.state.publish()

    def _end(self, optimizer: Optimizer) -> None:
        self._show_state(optimizer)
        for parameter, gradient in (self._hidden or {}).items():
            if parameter.grad is None:
                parameter.grad = gradient
        self._depth, self._frame, self._hidden = 0, None, None

    def before_forward(self, optimizer: Optimizer) -> None:
        if self._depth > 0 and not self._is_stepping():
            self._hidden = None  # The step raised, and a `zero_grad` since has not seen these.
            self._end(optimizer)
        self.adopt_loaded_state(optimizer)
        if self.state is not None:
            self.state.send_visitor_back()

    def stand_in_for_state(self, optimizer: Optimizer) -> ShardedState:
        if self.state is None:
            optimizer.state = self.state = ShardedState(optimizer.state)  # type: ignore[assignment]
            self._state_hooks = [
                optimizer.register_state_dict_pre_hook(self._before_saving),
                optimizer.register_load_state_dict_pre_hook(self._before_loading),
                optimizer.register_load_state_dict_post_hook(self.adopt_loaded_state, prepend=True),
            ]
            self.hook(optimizer)
        return self.state

    def _before_saving(self, optimizer: Optimizer) -> None:
        if self._hidden is not None and self._is_stepping():
            raise RuntimeError("gradplan: a sharded state cannot be saved in the middle of a step")
        self.adopt_loaded_state(optimizer)
        if self.state is not None:
            self.state.is_for_saving = True

    def _before_loading(self, optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """Other ranks' entries are cast as torch would, one at a time, and set aside."""
        assert self.state is not None
        groups, kept = saved["param_groups"], dict(saved["state"])
        numbers = [number for group in groups for number in group["params"]]
        cast = Optimizer._process_value_according_to_param_policy
        self._aside = {}
        for number, parameter in zip(numbers, _parameters(optimizer), strict=False):
            if number in kept and self.state.is_foreign(parameter):
                entry = {
                    key: cast(parameter, v, number, groups, key) if torch.is_tensor(v) else v
                    for key, v in kept.pop(number).items()
                }
                self._aside[parameter] = park(entry)
        return saved | {"state": kept}

    def adopt_loaded_state(self, optimizer: Optimizer) -> None:
        """Not every optimizer runs the hooks when it loads, so other events call this too."""
        if self._hidden is not None and self._is_stepping():
            return
        self._show_state(optimizer)
        if self.state is not None and optimizer.state is not self.state:
            self.state.replace(optimizer.state, self._aside)
            optimizer.state = self.state  # type: ignore[assignment]
            self._aside, self._has_loaded = {}, self._shards is not None
