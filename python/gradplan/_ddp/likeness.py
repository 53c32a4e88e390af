"""Lets a class pass for the one that it replaces, in code that unwraps by exact type or by name."""

import codecs
import functools
import importlib
from abc import ABCMeta
from typing import Any


class _EitherText(str):
    """Prints and hashes as its own text, and also matches another."""

    _other: str

    def __new__(cls, text: str, other: str | None = None) -> "_EitherText":
        self = super().__new__(cls, text)
        self._other = text if other is None else other
        return self

    __hash__ = str.__hash__

    def __eq__(self, text: object) -> bool:
        return self._other == text or super().__eq__(text)

    def __ne__(self, text: object) -> bool:
        return not self == text

    def __contains__(self, part: Any) -> bool:
        return super().__contains__(part) or part in self._other

    def startswith(self, *args: Any) -> bool:
        return super().startswith(*args) or self._other.startswith(*args)

    def endswith(self, *args: Any) -> bool:
        return super().endswith(*args) or self._other.endswith(*args)

    def lower(self) -> str:
        return _EitherText(super().lower(), self._other.lower())

    def __reduce__(self) -> tuple[Any, ...]:
        # A checkpoint may hold the name. `torch.load` refuses to call `str`, but allows a codec.
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


def let_dynamo_read_names() -> None:
    """Older releases refuse a subclass of `str`. Dynamo is too slow to load on import."""
    importlib.import_module("torch._dynamo.utils").common_constant_types.add(_EitherText)


def _original(cls: type) -> type | None:
    """Not inherited, because a subclass of DDP does not equal DDP either."""
    original: type | None = vars(cls).get("_passes_for")
    return original


def _checker(cls: type) -> Any:
    """ABCMeta caches by equality, so it cannot serve where a class and its original must differ."""
    return type if any(map(_original, [cls, *type.__subclasses__(cls)])) else ABCMeta


class Likeness(ABCMeta):
    """A class that sets `_passes_for` equals that class, and answers to its name too."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        original = _original(cls)
        if original and original.__name__ != cls.__name__:
            cls.__name__ = _EitherText(cls.__name__, original.__name__)

    def __eq__(cls, other: object) -> bool:
        return (other is not None and other is _original(cls)) or super().__eq__(other)

    def __hash__(cls) -> int:
        original = _original(cls)
        return hash(original) if original else super().__hash__()

    def __repr__(cls) -> str:
        original = _original(cls)
        return _EitherText(super().__repr__(), repr(original)) if original else super().__repr__()

    def __instancecheck__(cls, instance: object) -> bool:
        return bool(_checker(cls).__instancecheck__(cls, instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return bool(_checker(cls).__subclasscheck__(cls, subclass))


@functools.cache
def with_likeness(metaclass: type) -> type:
    """A metaclass for what derives both from our wrapper and from a class of this metaclass."""
    if issubclass(Likeness, metaclass):
        return Likeness
    if issubclass(metaclass, Likeness):
        return metaclass
    return type(metaclass.__name__, (Likeness, metaclass), {})
