from collections.abc import Callable, Sequence

DEVICES: list[str]
USUAL_DEVICE: str
OPTIMIZERS: list[str]

class Target:
    def __init__(
        self,
        link: str | None = None,
        ranks: int | None = None,
        bucket_cap_bytes: int | None = None,
        gpus_per_node: int | None = None,
        nics_per_node: int | None = None,
        device: str | None = None,
        optimizer: str | None = None,
        micro_batches: int | None = None,
        gradient_views: bool = False,
        ddp_setting: str | None = None,
        memory_budget: str | None = None,
        shard_optimizer: bool | None = None,
        trainer: str | None = None,
        usual_optimizer: str | None = None,
        has_wrapper: bool | None = None,
    ) -> None: ...

class Schedule:
    @staticmethod
    def open(text: bytes, /) -> Schedule: ...
    @staticmethod
    def plan(
        text: bytes, target: Target, trace_in_chunks: Callable[[], bytes] | None = None
    ) -> Schedule: ...
    def advise(
        self,
        kinds: Sequence[str],
        batch: int,
        least_batch: int,
        length: int,
        replan: Callable[[list[str]], Schedule | None],
        /,
    ) -> None: ...
    def text(self) -> bytes: ...
    def summary(self) -> str: ...
    def chunks_loss(self) -> bool: ...
    def answer(self, colour: bool, /) -> str: ...
    def words(self, colour: bool, brief: bool, /) -> str: ...
    def warnings(self, colour: bool, /) -> str: ...
    def json(self) -> str: ...
    def html(self, title: bytes, /) -> str: ...
    def diff(self, other: Schedule, with_decisions: bool, /) -> str: ...

class FitTable:
    def words(self) -> str: ...
    def json(self) -> str: ...

def device_memory(text: str, /) -> int: ...
def check_budget(text: str, /) -> None: ...
def check_typed_budget(text: str, /) -> None: ...
def check_cluster(
    link: str | None, ranks: int | None, gpus_per_node: int | None, nics_per_node: int | None, /
) -> None: ...
def search_fit(
    trace: Callable[[int | None, bool, bool, int], bytes],
    checkpoint_every: Sequence[int],
    may_quantize: bool,
    least_batch: int,
    target: Target,
    /,
) -> FitTable: ...
