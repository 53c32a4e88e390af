"""DDP's attributes and private methods, which libraries read, set and call."""

from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import distributed
from torch.nn.parallel.distributed import DistributedDataParallel

from gradplan._inventory import Inventory
from gradplan._reducer import Logger, Reducer
from gradplan._runtime import Runtime
from gradplan._unsupported import become_stock, refuse

MIB = 1024 * 1024
Value = TypeVar("Value")


class _Derived(Generic[Value]):
    """A property that assignment overrides, for what is a plain attribute in DDP."""

    def __init__(self, derive: Callable[[Any], Value]) -> None:
        self._derive = derive

    def __get__(self, wrapper: object, owner: type | None = None) -> Value:
        return self if wrapper is None else self._derive(wrapper)  # type: ignore[return-value]


class DdpSurface(DistributedDataParallel):
    """Passes for DDP in `isinstance` checks. DDP's own `__init__` must not be run."""

    _runtime: Runtime

    # What DDP has when the features behind these are off.
    mixed_precision = _delay_grad_buffer = None
    _use_python_reducer = _delay_all_reduce_all_params = False
    _require_manual_backward_finalization = _static_graph_delay_allreduce_enqueued = False
    _lazy_init_ran = _ddp_sink_clone = True
    _delay_all_reduce_params: Any = ()
    _delay_grad_views: Any = ()
    _accum_grad_hooks: Any = ()
    broadcast_bucket_size = 250 * MIB

    def _inventory(self) -> Inventory:
        return self._runtime.inventory(self.module, self.parameters_to_ignore)

    def _own_parameters(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(tensor for _, tensor in self._inventory().parameters))

    @_Derived
    def logger(self) -> Any:
        return Logger(self._get_ddp_logging_data)

    @_Derived
    def _module_parameters(self) -> list[torch.Tensor]:
        return self._own_parameters()

    @_Derived
    def modules_buffers(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(tensor for _, tensor in self._inventory().buffers()))

    @_Derived
    def named_module_buffers(self) -> dict[str, torch.Tensor]:
        return dict(self._inventory().buffers())

    def _assign_modules_buffers(self) -> None:
        for assigned in ("modules_buffers", "named_module_buffers"):
            vars(self).pop(assigned, None)

    @_Derived
    def _comm_hooks(self) -> list[tuple[Any, object]]:
        return [self._runtime.comm_hook[::-1]] if self._runtime.comm_hook else []

    @_Derived
    def _has_rebuilt_buckets(self) -> bool:
        """True when DDP's would be, since ZeroRedundancyOptimizer's hook steps from then on."""
        if self._runtime.native is None or (self.find_unused_parameters and not self.static_graph):
            return False
        return self._runtime.native.counts().rounds >= (2 if self.static_graph else 1)

    @_Derived
    def _bucket_config(self) -> Any:
        cap_mb = None if self.bucket_bytes_cap_default else self.bucket_bytes_cap // MIB
        return distributed._BucketCapacityConfig.create(cap_mb, None, use_python_reducer=False)

    @property  # type: ignore[override]
    def reducer(self) -> Reducer:
        return Reducer(self._runtime)

    @reducer.setter
    def reducer(self, reducer: object) -> None:
        if not isinstance(reducer, Reducer):
            self._ddp_init_helper()

    @property
    def process_group(self) -> Any:
        return self._runtime.group

    @process_group.setter
    def process_group(self, group: dist.ProcessGroup) -> None:
        # Before our constructor has run, as when a subclass calls DDP's by name.
        if asked_for := vars(self).pop("_asked_for", None):
            become_stock(self, asked_for, "a subclass that sets up DDP without super()")
            self.process_group = group
        else:
            self._update_process_group(group)

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._runtime.syncs

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, on: bool) -> None:
        self._runtime.syncs = bool(on)

    @property
    def broadcast_buffers(self) -> bool:
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, on: bool) -> None:
        self.forward_sync_buffers = on

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self)  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def _set_static_graph(self) -> None:
        """Only recorded: a plan already gives what the flag would."""
        self.static_graph = True

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {
            "module_name": type(self.module).__name__,
            "rank": self.process_group.rank(),
            "world_size": self.process_group.size(),
            "bucket_cap_bytes": self.bucket_bytes_cap,
            "find_unused_parameters": int(self.find_unused_parameters),
            "static_graph": int(self.static_graph),
            "can_set_static_graph": 0,
        }

    def _ddp_init_helper(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("replacing DDP's reducer", "Wrap the module again.")

    def _register_accum_grad_hook(self) -> NoReturn:
        refuse("the Python reducer for compiled autograd", "Compile only the forward.")

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("buffer hooks", "Pass forward_sync_buffers=False and sync the buffers yourself.")

    def _register_fused_optim(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("optimizers that step inside backward", "Step after backward() returns.")

    def _update_process_group(self, new_process_group: object) -> None:
        if new_process_group is not self._runtime.group:
            refuse("changing the process group", "Wrap the module again with the new group.")

    def _remove_autograd_hooks(self) -> NoReturn:
        refuse("removing its hooks", "They stop acting once the wrapper is dropped.")

    def _set_sparse_metadata(self, global_unique_ids: object) -> NoReturn:
        refuse("sparse metadata", "Sparse gradients are averaged without it.")

    @property
    def require_manual_backward_finalization(self) -> bool:
        return False

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        if required:
            self.finalize_backward()

    @property
    def should_finalize_after_backward(self) -> bool:
        return False

    def finalize_backward(self) -> NoReturn:
        refuse("manual finalization", "Gradients are final when backward() returns.")
