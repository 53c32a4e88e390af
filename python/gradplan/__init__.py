"""Data-parallel training that plans its gradient reduction from a trace."""

import importlib
from typing import TYPE_CHECKING

from gradplan import _build
from gradplan._torch_check import require_torch

require_torch(_build.TORCH_VERSION)

__version__ = _build.VERSION
__all__ = ["Counts", "MemoryBudget", "MismatchError", "Patch", "PlannedDataParallel", "patch", "set_memory_budget", "unpatch"]

if TYPE_CHECKING:
    from gradplan._budget.budget import MemoryBudget, set_memory_budget
    from gradplan._native import MismatchError
    from gradplan._parallel import Counts, PlannedDataParallel
    from gradplan._patch import Patch, patch, unpatch
else:
    # torch takes seconds to import, and the command line often needs none of it.
    _HOMES = {"Counts": "_parallel", "PlannedDataParallel": "_parallel", "MismatchError": "_native", "MemoryBudget": "_budget.budget", "set_memory_budget": "_budget.budget",}

    def __getattr__(name: str) -> object:
        if name not in __all__ and name != "_native":
            raise AttributeError(f"module 'gradplan' has no attribute '{name}'")
        importlib.import_module("torch")  # It loads the libraries that the extension needs.
        if name == "_native":
            return importlib.import_module("gradplan._native")
        return getattr(importlib.import_module(f"gradplan.{_HOMES.get(name, '_patch')}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
