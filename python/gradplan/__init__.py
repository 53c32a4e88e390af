"""Data-parallel training that plans its gradient reduction from a trace."""

from gradplan import _build
from gradplan._torch_check import require_torch

require_torch(_build.TORCH_VERSION)

from gradplan._native import MismatchError  # noqa: E402
from gradplan._parallel import Counts, PlannedDataParallel  # noqa: E402
from gradplan._patch import Patch, patch, unpatch  # noqa: E402

__version__ = _build.VERSION
__all__ = ["Counts", "MismatchError", "Patch", "PlannedDataParallel", "patch", "unpatch"]
