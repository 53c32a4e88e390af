"""Reports parameters that came after wrapping, once it is a fact that they train unaveraged.

Many never train, as in an averaged copy of the model. No hook is put on any of them, so nothing
stays behind in a model that is copied, saved or wrapped again.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

_NAMES_SHOWN = 5


@dataclass(frozen=True, eq=False)
class Newcomer:
    name: str
    parameter: torch.Tensor
    predecessor: torch.Tensor | None
    """What the wrapper knows by this name."""

    def replaces_a_trained_one(self) -> bool:
        return self.predecessor is not None and self.predecessor.requires_grad


class Newcomers:
    def __init__(self) -> None:
        self.present: list[Newcomer] = []
        self._reported: set[str] = set()
        self._first_node = 0

    def begin_forward(self) -> None:
        self._first_node = torch.autograd._get_sequence_nr()

    def refuse_replacements_behind(self, outputs: list[torch.Tensor]) -> None:
        # A graph holds a reference to each of its leaves, so most steps need no search.
        suspects = [
            newcomer
            for newcomer in self.present
            if newcomer.replaces_a_trained_one() and newcomer.parameter._use_count() > 1
        ]
        used = {id(leaf) for leaf in _leaves(outputs, self._first_node)} if suspects else set()
        for newcomer in suspects:
            if id(newcomer.parameter) in used:
                raise RuntimeError(_describe([newcomer.name]))

    def watch_backward(self, outputs: list[torch.Tensor], strict: bool) -> None:
        """Reports those that have a new gradient when a backward through `outputs` ends."""
        watched = [
            (newcomer.name, _gradient_watch(newcomer.parameter))
            for newcomer in self.present
            if newcomer.parameter.requires_grad and newcomer.name not in self._reported
        ]
        if not watched:
            return
        # A graph that the trainer keeps must not keep a dropped wrapper reporting.
        owner = weakref.ref(self)

        def report() -> None:
            if newcomers := owner():
                newcomers._report([name for name, has_changed in watched if has_changed()], strict)

        def after_the_round(_: object) -> None:
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(report))

        for node in {output.grad_fn for output in outputs if output.grad_fn}:
            node.register_prehook(after_the_round)

    def _report(self, names: list[str], strict: bool) -> None:
        names = [name for name in names if name not in self._reported]
        if not names:
            return
        if strict:
            raise RuntimeError(_describe(names))
        self._reported.update(names)
        warnings.warn(f"{_describe(names)} Ignore this if you all-reduce by hand.", stacklevel=1)


def _describe(names: list[str]) -> str:
    first, *others = map(repr, names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        others.append(f"and {len(names) - _NAMES_SHOWN} more")
    also = f" The same goes for {', '.join(others)}." if others else ""
    return (
        f"gradplan: parameter {first} was added or replaced after wrapping, so its gradient is "
        f"not averaged.{also} Wrap the module again on all ranks."
    )


def _gradient_watch(parameter: torch.Tensor) -> Callable[[], bool]:
    """Tells whether the parameter has had a gradient since this call."""
    if parameter.grad is None:
        return lambda: parameter.grad is not None
    old, version = weakref.ref(parameter.grad), parameter.grad._version
    return lambda: (
        (new := parameter.grad) is not None and (new is not old() or new._version != version)
    )


def _leaves(outputs: list[torch.Tensor], first_node: int) -> Iterator[torch.Tensor]:
    """The leaves that feed `outputs` through autograd nodes numbered `first_node` or later."""
    pending = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, torch._C._functions.AccumulateGrad):
            yield node.variable
        elif node._sequence_nr() >= first_node:
            pending += [following for following, _ in node.next_functions]
