from collections.abc import Callable, Sequence
from datetime import timedelta

from torch import Tensor, dtype
from torch.distributed import GradBucket, ProcessGroup, Store

class MismatchError(ValueError, RuntimeError): ...

class Counts:
    rounds: int
    buckets_launched: int
    buckets_overlapped: int
    repairs: int
    bytes: int
    plans: int

class UnevenInputs:
    def __init__(
        self,
        counts_idle_ranks: bool,
        announce_round: Callable[[], None] | None,
        after_round: Callable[[int], None] | None,
        /,
    ) -> None: ...

class DataParallel:
    syncs_gradients: bool
    def __init__(
        self,
        parameters: Sequence[tuple[str, Tensor]],
        group: ProcessGroup,
        bucket_cap_bytes: int | None,
        plan: str | None,
        strict: bool,
        sync_unwrapped: bool,
        gradients_as_views: bool,
    ) -> None: ...
    def connect(
        self,
        make_host_backend: Callable[[Store, int, int, timedelta], object],
        buffers: Sequence[tuple[str, Tensor]],
        /,
    ) -> None: ...
    def sync_next_backward(self) -> None: ...
    def compress_to(self, wire_type: dtype, /) -> None: ...
    def set_comm_hook(self, hook: Callable[[GradBucket], Tensor], /) -> None: ...
    def expect_uneven_inputs(self, policy: UnevenInputs | None, /) -> None: ...
    def shadow_round(self) -> None: ...
    def counts(self) -> Counts: ...
    def plan(self) -> str | None: ...
    def trace(self) -> str | None: ...
    def explain(self) -> str | None: ...

class Forward:
    def __init__(self, owner: DataParallel, /) -> None: ...
    def finish(self, outputs: Sequence[Tensor], /) -> None: ...
    def close(self) -> None: ...

def copy_from_rank(group: ProcessGroup, tensors: Sequence[Tensor], source: int, /) -> None: ...
