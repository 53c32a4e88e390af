"""The parts of DDP's interface that reach for its reducer or logger, which gradplan lacks."""

from typing import Any, NoReturn

from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel

from gradplan._runtime import Runtime


def refuse(feature: str, instead: str) -> NoReturn:
    raise NotImplementedError(f"gradplan does not support {feature}. {instead}")


class Reducer:
    """What Accelerate and Lightning call on `wrapper.reducer`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def prepare_for_backward(self, outputs: object) -> None:
        """Makes the next backward pass a round, whatever feeds it."""
        if self._runtime.native:
            self._runtime.native.sync_next_backward()

    def _rebuild_buckets(self) -> bool:
        """Buckets come from the plan, so there is never anything to rebuild."""
        return False

    def _delay_all_reduce(self) -> None:
        """The first round is reduced when it ends, without being asked."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"gradplan has no DDP reducer, and so no reducer.{name}")


class DdpSurface(DistributedDataParallel):
    """Passes for DDP in `isinstance` checks. DDP's own `__init__` must not be run."""

    _runtime: Runtime
    logger = None

    @property
    def reducer(self) -> Reducer:  # type: ignore[override]
        return Reducer(self._runtime)

    @property
    def process_group(self) -> Any:  # type: ignore[override]
        return self._runtime.group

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

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        refuse("DDP's runtime logging", "Use counts().")

    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> NoReturn:
        refuse("torch's composable replicate()", "Wrap the module in PlannedDataParallel.")

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("buffer hooks", "Pass forward_sync_buffers=False and sync the buffers yourself.")

    def _register_fused_optim(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("optimizers that step inside backward", "Step after backward() returns.")

    def _update_process_group(self, new_process_group: object) -> NoReturn:
        refuse("changing the process group", "Wrap the module again with the new group.")

    def _remove_autograd_hooks(self) -> NoReturn:
        refuse("removing its hooks", "They stop acting once the wrapper is dropped.")

    def _set_sparse_metadata(self, global_unique_ids: object) -> NoReturn:
        refuse("sparse metadata", "Sparse gradients are averaged without it.")

    def _check_reducer_finalized(self) -> None:
        """A round always ends with its backward pass."""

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
