"""Measures peak memory. On CPU this slows the process down for good, so time nothing afterwards."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch

_M_MMAP_THRESHOLD = -3
_RESET_PEAK = "5"


def _resident_peak() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def return_freed_memory() -> None:
    """Gives each tensor pages of its own, so that the process's size follows what is live."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 4096)
    libc.malloc_trim(0)


def peak_bytes(action: Callable[[], object], device: torch.device) -> int:
    """The most that `action` adds to the device's memory at any one time."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before = _resident_peak()
    action()
    return _resident_peak() - before
