"""Finds out what an optimizer does, by stepping a copy of it on small stand-ins for its weights."""

import contextlib
import copy
import inspect
import math
import random
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from gradplan._sharding.entries import Parked, can_travel, is_plain
from gradplan._sharding.stand_in import parameters_of
from gradplan._torch import private

# An 8-bit optimizer keeps a tensor of under 64 x 64 elements in float32.
_SIDE = 64
# Gradients of very different sizes set off clipping by a global norm, and then do not.
_SCALES = 1.0, 1e3, 1e-3
# A schedule may begin at 0, which would hide any effect.
_LEAST_RATE = 1e-2
# Set on an instance by a scheduler and a GradScaler.
_PASSING = {"step", "grad_scale", "found_inf", "state", "param_groups"}
# A few steps cannot show what code does later, such as clipping after a warm-up. Theirs does not.
_KNOWN_MODULES = "builtins", "torch.optim.", "bitsandbytes.", "transformers.optimization"

Peek = Callable[[torch.Tensor], Parked | None]


class UnshardableError(Exception):
    """Its text completes "The state stays whole, since"."""


class Behaviour(NamedTuple):
    state_bytes: list[int | None]
    """For each group, those for one element, or None if it has no state."""
    counts_versions: bool
    """Whether autograd notices that a step has changed a weight, as a fused one hides that."""


class _NoCollectives(private.TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise UnshardableError("its step has collectives of its own")
        return operator(*args, **kwargs or {})


def _is_known(optimizer: Optimizer) -> bool:
    return all(
        cls.__module__.startswith(_KNOWN_MODULES)
        or not any(
            # torch gives each class a hooked `step` of its own.
            inspect.isfunction(member) and not member.__module__.startswith(_KNOWN_MODULES)
            for name, member in vars(cls).items()
            if name != "__init__"
        )
        for cls in type(optimizer).__mro__
    )


def _own_copy(value: Any) -> Any:
    """A copy of an attribute that a step can change, unless it may lead to the real weights."""
    if isinstance(value, Optimizer | nn.Module | nn.Parameter | torch.distributed.ProcessGroup):
        raise UnshardableError("it holds weights outside its groups, and may couple their steps")
    if type(value) in (list, tuple, set):
        return type(value)(map(_own_copy, value))
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: _own_copy(item) for key, item in value.items()})
        return twin
    if isinstance(value, torch.Tensor):
        return value.clone()
    is_constant = is_plain(value) or isinstance(value, float | torch.dtype | torch.device)
    if not is_constant and not type(value).__module__.startswith(_KNOWN_MODULES[1:]):
        raise UnshardableError(f"it holds a {type(value).__name__}, which a trial might change")
    return value


def _samples(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """The two largest of each kind, side by side."""
    kinds = defaultdict(list)
    for parameter in sorted(parameters, key=torch.numel, reverse=True):
        if parameter.is_floating_point() or parameter.is_complex():
            kinds[parameter.dim(), parameter.dtype].append(parameter)
    return [parameter for kind in kinds.values() for parameter in kind[:2]]


class _Trial:
    """A copy of the optimizer that has stepped. Only stand-ins at `places` have had gradients."""

    def __init__(self, optimizer: Optimizer, peek: Peek, has_closure: bool, places: slice) -> None:
        self.twin = twin = object.__new__(type(optimizer))
        for name, value in vars(optimizer).items():
            if private.OPTIMIZER_HOOKS.fullmatch(name):
                vars(twin)[name] = OrderedDict()
            elif name not in _PASSING:
                vars(twin)[name] = _own_copy(value)
        self._random = torch.Generator().manual_seed(0)
        pairs = []
        twin.state, twin.param_groups = defaultdict(dict), []
        for group in optimizer.param_groups:
            own = [(real, self._stand_in(real)) for real in _samples(group["params"])]
            settings = {key: _own_copy(value) for key, value in group.items() if key != "params"}
            if isinstance(settings.get("lr"), int | float):
                settings["lr"] = max(settings["lr"], _LEAST_RATE)
            twin.param_groups.append(settings | {"params": [small for _, small in own]})
            pairs += own
        self.weights = [small for _, small in pairs]
        self.initial = [small.detach().clone() for small in self.weights]
        for real, small in pairs[places]:
            if parked := peek(real):
                corner = tuple(map(slice, small.shape))
                if all(getattr(v, "shape", ()) in ((), real.shape) for v in parked.values.values()):
                    cut = {k: v[corner] for k, v in parked.values.items() if getattr(v, "ndim", 0)}
                    seed = Parked(_own_copy(parked.values | cut), parked.on_device)
                    twin.state[small] = seed.restored(real.device)
        for scale in _SCALES:
            gradients = [self._draw(small, scale) for small in self.weights]
            if scale == _SCALES[-1]:  # It may skip a whole step for one such value.
                gradients[0].view(-1)[:1] = math.inf
            for small, gradient in zip(self.weights[places], gradients[places], strict=True):
                small.grad = gradient.clone()
            self._step(has_closure)
        self.keeps_gradients = _are_same([w.grad for w in self.weights[places]], gradients[places])

    def _draw(self, like: torch.Tensor, scale: float) -> torch.Tensor:
        values = torch.randn(like.shape, generator=self._random, device="cpu")
        return (scale * values).to(like.device, like.dtype)

    def _stand_in(self, real: torch.Tensor) -> torch.Tensor:
        side = _SIDE if real.dim() > 1 else _SIDE**2
        return nn.Parameter(self._draw(real.detach()[(slice(side),) * real.dim()], _LEAST_RATE))

    def _step(self, has_closure: bool) -> None:
        calls: list[None] = []

        def closure() -> torch.Tensor:
            calls.append(None)
            return torch.ones((), device="cpu")

        step = type(self.twin).step
        unhooked = inspect.unwrap(step, stop=lambda function: function is not step)
        unhooked(self.twin, **({"closure": closure} if has_closure else {}))
        if len(calls) != has_closure:
            raise UnshardableError("it does not call its closure once for each step")

    def settings(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in g.items() if k != "params"} for g in self.twin.param_groups]

    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.twin).items() if name not in _PASSING}

    def outcome(self, places: slice) -> list[Any]:
        return [(small.detach(), self.twin.state.get(small)) for small in self.weights[places]]


def _are_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return _are_same(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_same, first, second))
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
    return type(first) is type(second) and repr(first) == repr(second)


def _compare_trials(optimizer: Optimizer, peek: Peek, has_closure: bool) -> _Trial:
    whole, is_known = _Trial(optimizer, peek, has_closure, slice(None)), _is_known(optimizer)
    if not is_known and not whole.keeps_gradients:
        raise UnshardableError("its step changes the gradients")
    for places in slice(0, None, 2), slice(1, None, 2), slice(0):
        part = _Trial(optimizer, peek, has_closure, places)
        if not _are_same(
            (part.outcome(places), part.settings()), (whole.outcome(places), whole.settings())
        ) or not (is_known or _are_same(part.attributes(), whole.attributes())):
            raise UnshardableError("its step for one parameter depends on the others, or on chance")
    if not _are_same(part.weights, part.initial):
        raise UnshardableError("it changes parameters that have no gradient")
    if not all(map(can_travel, whole.twin.state.values())):
        raise UnshardableError("its state holds more than plain tensors and numbers")
    return whole


def probe(optimizer: Optimizer, peek: Peek, has_closure: bool, is_asked_for: bool) -> Behaviour:
    """Raises an `UnshardableError` unless the optimizer treats each parameter alone."""
    is_known = _is_known(optimizer)
    if not is_known and not is_asked_for:
        raise UnshardableError(
            "its code is not known to treat each parameter alone. If it does, pass "
            "shard_optimizer=True"
        )
    parameters = parameters_of(optimizer)
    device = parameters[0].device
    devices = {} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
    with (
        torch.random.fork_rng(**{"devices": []} | devices),
        warnings.catch_warnings(action="ignore"),
        contextlib.nullcontext() if is_known else _NoCollectives(),
        contextlib.ExitStack() as undo,
    ):
        undo.callback(random.setstate, random.getstate())
        for parameter in (parameter for parameter in parameters if parameter.is_leaf):
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        try:
            whole = _compare_trials(optimizer, peek, has_closure)
        except (UnshardableError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UnshardableError(f"a trial step on small tensors raised {error!r}") from error
    twin = whole.twin

    def bytes_per_element(stand_ins: list[torch.Tensor]) -> int | None:
        if not stand_ins or not all(twin.state.get(small) for small in stand_ins):
            return None
        largest = max(stand_ins, key=torch.numel)
        values = twin.state[largest].values()
        return sum(v.element_size() for v in values if getattr(v, "shape", None) == largest.shape)

    state_bytes = [bytes_per_element(group["params"]) for group in twin.param_groups]
    return Behaviour(state_bytes, counts_versions=any(map(private.version, whole.weights)))
