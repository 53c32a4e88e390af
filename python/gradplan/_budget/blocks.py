"""Adds checkpoints to a model's repeated blocks, where it has none of its own."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradplan import _native
from gradplan._budget.snapshots import BlockState, copy_structure, host_random_state
from gradplan._budget.steering import current
from gradplan._budget.torch_checkpoint import Added, has_saved_tensor_hooks, tensors_among

_Forward = Callable[..., Any]


class _BlockFunction(Added):
    """Runs a block, and then again as it was, on copies of its caches and buffers."""

    def __init__(self, owner: "CheckpointedBlock", args: Any, kwargs: dict[str, Any]) -> None:
        self.block, self._forward, self._state = owner.block, owner.forward, owner.state
        self._first: tuple[Any, Any] | None = args, kwargs
        self._arguments = copy_structure((args, kwargs))
        self.snapshot = owner.state.take_snapshot()
        self.draws_on_host = False

    def __call__(self, *_inputs: torch.Tensor) -> Any:
        if self._first is None:
            args, kwargs = copy_structure(self._arguments)
            with self.snapshot.in_place():
                return self._forward(*args, **kwargs)
        (args, kwargs), self._first = self._first, None
        random_state = None if self._state.is_known else host_random_state()
        output = self._forward(*args, **kwargs)
        self.draws_on_host = random_state is not None and random_state != host_random_state()
        if self.draws_on_host and self.call:
            self.call.give_way()
        return output


class CheckpointedBlock:
    """Stands in for a block's `forward`, only while the model's forward runs."""

    def __init__(self, block: nn.Module) -> None:
        self.block, self.forward, self.state = block, block.forward, BlockState(block)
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
        if not steering or not steering.native.admits_segment() or has_saved_tensor_hooks():
            return self.forward(*args, **kwargs)
        function = _BlockFunction(self, args, kwargs)
        # The checkpoint finds the device, whose random numbers it must replay, from its inputs.
        inputs = tensors_among([*args, *kwargs.values()])
        inputs = [tensor for tensor in inputs if not tensor.is_inference()]
        if all(tensor.device != steering.device for tensor in inputs):
            inputs.append(torch.empty(0, device=steering.device))
        output = checkpoint(function, *inputs, use_reentrant=False)

        call, function.call = function.call, None
        assert call is not None
        self.state.learn(function.snapshot, call.changes_buffers())
        self._runs_plainly = call.has_given_way() or call.has_obstacle()
        if call.has_obstacle() or function.draws_on_host:
            name = steering.names[id(self.block)]
            steering.native.leave_alone(name, _native.CheckpointReason.UNREPEATABLE)
        return output


def find_blocks(model: nn.Module) -> list[CheckpointedBlock]:
    """The outermost modules of which a list holds several of one class."""
    blocks = {id(block): block for block in _repeated_in(model)}
    inner = {id(part) for block in blocks.values() for part in list(block.modules())[1:]}
    return [CheckpointedBlock(block) for key, block in blocks.items() if key not in inner]


def _repeated_in(module: nn.Module) -> Iterator[nn.Module]:
    if _is_compiled(module):
        return
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    classes = Counter(map(type, module._modules.values()))
    for child in module.children():
        if is_list and classes[type(child)] > 1 and _is_block(child):
            yield child
        else:
            yield from _repeated_in(child)


def _is_block(module: nn.Module) -> bool:
    """A lone layer saves little but its input, which a checkpoint keeps too."""
    has_parts = any(True for _ in module.children()) and any(True for _ in module.parameters())
    return has_parts and type(module).forward is not nn.Module.forward and not _is_compiled(module)


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules
