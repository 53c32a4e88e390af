"""The state outside a block that its recompute must see as it was, or must leave as it is."""

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch.backends import cuda

from gradplan._budget.steering import captured

_ATTENTION_SWITCHES = {
    cuda.flash_sdp_enabled: cuda.enable_flash_sdp,
    cuda.mem_efficient_sdp_enabled: cuda.enable_mem_efficient_sdp,
    cuda.cudnn_sdp_enabled: cuda.enable_cudnn_sdp,
    cuda.math_sdp_enabled: cuda.enable_math_sdp,
}


class Globals(NamedTuple):
    """What a checkpoint does not replay: other random generators, and the choice of attention."""

    python_random: Any
    numpy_random: bytes | None
    attention: list[bool]

    @staticmethod
    def now() -> "Globals":
        numpy = sys.modules.get("numpy")
        drawn = pickle.dumps(numpy.random.get_state()) if numpy else None
        return Globals(random.getstate(), drawn, [is_on() for is_on in _ATTENTION_SWITCHES])

    def without_unused(self) -> "Globals":
        """Call it after the block. Another thread may be drawing from a generator that it left."""
        after = Globals.now()
        return Globals(
            None if self.python_random == after.python_random else self.python_random,
            None if self.numpy_random == after.numpy_random else self.numpy_random,
            self.attention,
        )

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        present = Globals.now()
        self._set(self)
        try:
            yield
        finally:
            self._set(present)

    def _set(self, values: "Globals") -> None:
        if self.python_random:
            random.setstate(values.python_random)
        if self.numpy_random and values.numpy_random:
            sys.modules["numpy"].random.set_state(pickle.loads(values.numpy_random))
        for switch, is_on in zip(_ATTENTION_SWITCHES.values(), values.attention, strict=True):
            switch(is_on)


def _named_by(code: Any, depth: int = 2) -> Iterator[Any]:
    """What a callable can reach by a name, and the attributes of those objects."""
    if isinstance(code, list | dict):
        yield code
        return
    inner: Iterable[Any] = ()
    if isinstance(code, functools.partial):
        inner, depth = (code.func, *code.args, *code.keywords.values()), depth + 1
    elif isinstance(code, MethodType):
        inner, depth = (code.__func__, code.__self__), depth + 1
    elif isinstance(code, FunctionType):
        named = map(code.__globals__.get, code.__code__.co_names)
        inner = *captured(code), *(code.__defaults__ or ()), *named
    elif not isinstance(code, type | ModuleType):
        inner = getattr(code, "__dict__", {}).values()
    for value in inner if depth else ():
        yield from _named_by(value, depth - 1)


@contextlib.contextmanager
def undoing_records(modules: list[nn.Module]) -> Iterator[None]:
    """Takes back what their code and hooks put into outside lists, such as auxiliary losses."""
    code: list[Any] = list({type(module).forward for module in modules})
    for module in modules:
        code += *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    records = {id(record): record for each in code for record in _named_by(each)}
    before = [(record, _contents(record)) for record in records.values()]
    try:
        yield
    finally:
        for record, contents in before:
            if list(map(id, contents)) == list(map(id, _contents(record))):
                continue
            record.clear()
            if isinstance(record, list):
                record.extend(contents)
            else:
                record.update(zip(contents[::2], contents[1::2], strict=True))


def _contents(record: list[Any] | dict[Any, Any]) -> list[Any]:
    return [*record] if isinstance(record, list) else [x for item in record.items() for x in item]
