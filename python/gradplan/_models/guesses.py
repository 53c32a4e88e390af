"""Notes where a model looks at the values of tensors, and answers for those that have none."""

import inspect
from pathlib import Path
from typing import Any

import torch

from gradplan._models import meta
from gradplan._models.blame import is_users
from gradplan._models.shape_cache import ShapeCache
from gradplan._torch.private import TorchDispatchMode, grouped_mm, read_scalar, to_copy

_aten = torch.ops.aten
_PLACES_SHOWN = 8
_CPU = torch.device("cpu")
_SELECTORS = _aten.nonzero, _aten.masked_select
_NO_GUESS = "the values of the traced batch"


def _caller() -> str:
    frame = inspect.currentframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "an unknown line"


def _is_mask(index: object) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool


def _grouped_product(func: Any, a: torch.Tensor, b: torch.Tensor, *rest: Any, **kwargs: Any) -> Any:
    """On the meta device, older torch takes only bfloat16, though real devices take more."""
    try:
        return func(a, b, *rest, **kwargs)
    except RuntimeError:
        return func(a.bfloat16(), b.bfloat16(), *rest, **kwargs).to(a.dtype)


class Guesses(TorchDispatchMode):
    """A meta tensor whose values are not known gets the answer that unpadded data would give."""

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[str, dict[str, None]] = {}
        self._latest: object = None
        self._shapes = ShapeCache()
        self._guessed: list[str] = []

    def in_words(self) -> list[str]:
        sentences = []
        for guess, places in self._places.items():
            listed = ", ".join(list(places)[:_PLACES_SHOWN])
            listed += ", ..." if len(places) > _PLACES_SHOWN else ""
            sentences.append(f"The step depends on data at {listed}; the plan takes {guess}.")
        return sentences

    def as_suspects(self) -> list[str]:
        """What may be behind an error."""
        return [f"(With no weights, gradplan took {guess}.)" for guess in self._guessed]

    def _note(self, guess: str) -> None:
        place = _caller()
        self._places.setdefault(guess, {})[place] = None
        if guess != _NO_GUESS:
            self._guessed = [f"{guess} at {place}"]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operator, previous = func.overloadpacket, self._latest
        self._latest = operator
        kwargs = kwargs or {}
        if meta.is_known(func, args, kwargs):
            return meta.call_known(func, args, kwargs)
        meta.forget_overwritten(func, args, kwargs)
        if operator is to_copy and args[0].is_meta and kwargs.get("device") == _CPU:
            self._note("the values as zeros")
            return torch.zeros(
                args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=_CPU
            )
        if operator is grouped_mm and args[0].is_meta:
            return _grouped_product(func, *args, **kwargs)
        masks = operator is _aten.index and any(map(_is_mask, args[1]))
        if not masks and operator not in (*_SELECTORS, read_scalar, _aten.equal):
            return self._shapes.call(func, args, kwargs)
        if not args[0].is_meta:
            self._note(_NO_GUESS)
            return func(*args, **kwargs)
        if masks or operator in _SELECTORS:
            return self._select(operator, *args)
        is_test = args[0].dtype == torch.bool
        if operator is _aten.equal or (is_test and previous is _aten.all):
            self._note("the test as true")
            return True
        self._note("the test as false" if is_test else "the number as 0")
        return torch.zeros((), dtype=args[0].dtype, device=_CPU).item()

    def _selected(self, mask: torch.Tensor) -> int:
        if (values := meta.values_of(mask)) is not None:
            return int(values.count_nonzero())
        self._note("every element as selected")
        return mask.numel()

    def _select(self, operator: Any, tensor: torch.Tensor, indices: Any = ()) -> Any:
        if operator is _aten.nonzero:
            return tensor.new_empty(self._selected(tensor), tensor.dim(), dtype=torch.long)
        if operator is _aten.masked_select:
            repeats = torch.broadcast_shapes(tensor.shape, indices.shape).numel() // indices.numel()
            return tensor.new_empty(self._selected(indices) * repeats)
        positions = []
        for index in indices:
            if _is_mask(index):
                chosen = tensor.new_empty(self._selected(index), dtype=torch.long)
                positions += [chosen] * index.dim()
            else:
                positions.append(index)
        return _aten.index(tensor, positions)
