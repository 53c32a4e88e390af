"""An emulated accelerator, for what neither a GPU nor the mock of one shows reliably: races.

Kernels run at once on the CPU, but each is booked on a stream, so any two accesses to memory that a
real device would leave unordered become a finding. Each stream also keeps a virtual time.

Importing this adds the device "emu", the module `torch.emu` and the c10d backend "emucl". The
device stays torch's accelerator until the process ends, so import it only in a child of pytest.
"""

import contextlib

import torch  # Before the extension, which needs its libraries loaded.
import torch.distributed as dist

# isort: split
import _emulator
from _emulator import (
    host_seconds,
    is_ordered_after_collectives,
    set_speeds,
    sleep,
    take_findings,
    take_syncs,
)

from emulator import device_module

__all__ = [
    "checking",
    "host_seconds",
    "is_ordered_after_collectives",
    "set_speeds",
    "sleep",
    "take_findings",
    "take_syncs",
]


@contextlib.contextmanager
def checking():
    """For a test's own checks. Their syncs are not counted and order nothing, so hide no race."""
    before = _emulator.ignore_syncs(True)
    try:
        yield
    finally:
        _emulator.ignore_syncs(before)


def _make_backend(store, rank, size, timeout):
    return _emulator.make_backend(dist.ProcessGroupGloo(store, rank, size, timeout))


torch.utils.rename_privateuse1_backend("emu")
torch._register_device_module("emu", device_module)
torch.utils.generate_methods_for_privateuse1_backend()
dist.Backend.register_backend("emucl", _make_backend, devices=["emu"])
