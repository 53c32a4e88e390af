"""Adds checkpoints to a model's repeated blocks, where it has none of its own."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from gradplan import _native
from gradplan._budget.snapshots import Arguments, Snapshot
from gradplan._budget.steering import current
from gradplan._budget.torch_checkpoint import Added, has_saved_tensor_hooks, tensors_among

_Forward = Callable[..., Any]


class _BlockFunction(Added):
    """Runs a block, and then again as it was, on copies of its caches and buffers."""

    def __init__(self, owner: "CheckpointedBlock", arguments: Arguments, name: str) -> None:
        self.block, self._forward, self._name = owner.block, owner.forward, name
        self._first: Arguments | None = arguments
        self.snapshot = Snapshot(owner.block, arguments, owner.writes_buffers is not False)

    def __call__(self, *_inputs: torch.Tensor) -> Any:
        if self._first is not None:
            (args, kwargs), self._first = self._first, None
            return self._forward(*args, **kwargs)
        if self.snapshot.is_overwritten():
            raise RuntimeError(
                f"gradplan: the memory budget cannot recompute {self._name!r}, since a tensor that "
                "it read was changed in place before backward. Change a copy, or do it afterwards."
            )
        with self.snapshot.in_place() as (args, kwargs):
            return self._forward(*args, **kwargs)


class CheckpointedBlock:
    """Stands in for a block's `forward`, only while the model's forward runs."""

    def __init__(self, block: nn.Module) -> None:
        self.block, self.forward = block, block.forward
        self.writes_buffers: bool | None = None
        """Unknown until it has run."""
        self._replaced: dict[str, Any] | None = None
        self._runs_plainly = False

    def install(self) -> None:
        # transformers' layers say whether they checkpoint themselves. Others show it when they do.
        members = vars(self.block)
        if self._runs_plainly or members.get("gradient_checkpointing"):
            return
        self.forward = self.block.forward
        self._replaced = {"forward": members["forward"]} if "forward" in members else {}
        members["forward"] = self

    def uninstall(self) -> None:
        if self._replaced is not None:
            del vars(self.block)["forward"]
            vars(self.block).update(self._replaced)
        self._replaced = None

    @property
    def __wrapped__(self) -> _Forward:
        """For code that reads the signature."""
        return self.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        steering = None if torch.compiler.is_compiling() or self._runs_plainly else current()
        if not steering or not steering.native.admits_segment() or not self._can_checkpoint():
            return self.forward(*args, **kwargs)
        name = steering.names[id(self.block)]
        function = _BlockFunction(self, (args, kwargs), name)
        # The checkpoint finds the device, whose random numbers it must replay, from its inputs.
        inputs = tensors_among([*args, *kwargs.values()])
        inputs = [tensor for tensor in inputs if not tensor.is_inference()]
        if all(tensor.device != steering.device for tensor in inputs):
            inputs.append(torch.empty(0, device=steering.device))
        output = checkpoint(function, *inputs, use_reentrant=False)

        call, function.call = function.call, None
        assert call is not None
        self.writes_buffers = function.snapshot.finish(
            bool(self.writes_buffers) or call.changes_buffers()
        )
        self._runs_plainly = call.has_given_way()
        if call.has_obstacle():
            steering.native.leave_alone(name, _native.CheckpointReason.UNREPEATABLE)
        return output

    def _can_checkpoint(self) -> bool:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return False
        if self.writes_buffers is None:  # A lazy layer draws its weights only once.
            tensors = *self.block.parameters(), *self.block.buffers()
            if any(map(nn.parameter.is_lazy, tensors)):
                return False
        return not has_saved_tensor_hooks()


def find_blocks(model: nn.Module) -> list[CheckpointedBlock]:
    """The outermost modules of which a list holds several of one class."""
    blocks = {id(block): block for block in _repeated_in(model)}
    inner = {id(part) for block in blocks.values() for part in list(block.modules())[1:]}
    return [CheckpointedBlock(block) for key, block in blocks.items() if key not in inner]


def _repeated_in(module: nn.Module, is_repeated: bool = False) -> Iterator[nn.Module]:
    """A list that `is_repeated` stands for one layer, whose parts need not be alike."""
    if _is_compiled(module):
        return
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    classes = Counter(map(type, module._modules.values()))
    for child in module.children():
        repeats = is_list and (is_repeated or classes[type(child)] > 1)
        if repeats and _is_block(child):
            yield child
        else:
            yield from _repeated_in(child, repeats)


def _is_block(module: nn.Module) -> bool:
    """A lone layer saves little but its input, which a checkpoint keeps too."""
    has_parts = any(True for _ in module.children()) and any(True for _ in module.parameters())
    return has_parts and type(module).forward is not nn.Module.forward and not _is_compiled(module)


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules
