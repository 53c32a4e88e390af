"""The kinds of device that ranks run on: "cpu", the emulated "emu", and "cuda", real or mock."""

import contextlib
import importlib
import os
import sys

import pytest
import torch

BACKENDS = {"cpu": "gloo", "emu": "emucl", "cuda": "nccl"}
ACCELERATOR = "accelerator"
"""For a test that needs streams: CUDA if `--device` names it, and otherwise the emulator."""
IS_MOCK = "MOCK_CUDA_DIR" in os.environ

needs_cuda = pytest.mark.on_ranks("cuda")
"""For a test that starts its own processes."""

NO_WORKSPACE = {"CUBLAS_WORKSPACE_CONFIG": ":0:0"}
"""For a test that must tell its own few bytes from cuBLAS's 32 MiB."""


def resolve(kind=None):
    """Without a kind, the one that `pytest --device` names."""
    chosen = os.environ.get("GRADPLAN_TEST_DEVICE", "cpu")
    if kind == ACCELERATOR:
        return "cuda" if chosen == "cuda" else "emu"
    return kind or chosen


def enter(kind, rank):
    """Makes a device of this kind the default. Call it before the process group is made."""
    if kind == "cpu":
        return
    if kind == "emu":
        importlib.import_module("emulator")
    else:
        # NCCL refuses two ranks of one host on one GPU, and reads these as the group is made.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    torch.set_default_device(kind)
    run_backward = torch.autograd._engine_run_backward

    def on_the_device(*args, **kwargs):
        # `backward()` has popped the mode that sets the default device.
        with torch.device(kind):
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = on_the_device


def checking():
    """For a test's own checks, whose waits for the device would otherwise hide races."""
    emulator = sys.modules.get("emulator")
    return emulator.checking() if emulator else contextlib.nullcontext()


@contextlib.contextmanager
def forbidding_syncs():
    """Fails if the host waits for the device within the block."""
    if emulator := sys.modules.get("emulator"):
        emulator.take_syncs()
        yield
        assert not (syncs := emulator.take_syncs()), f"the host waited for the device: {syncs}"
    else:
        torch.cuda.set_sync_debug_mode("error")
        yield
        torch.cuda.set_sync_debug_mode("default")


def fill_memory(spare=0):
    """Leaves only so many bytes for CUDA's allocator to give out. Returns what undoes that."""
    kept_free = torch.empty(spare, dtype=torch.uint8)
    torch.cuda.empty_cache()
    share = (torch.cuda.memory_reserved() + 1) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(share)
    filling = []
    for size in (2**power for power in range(25, 8, -1)):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                filling.append(torch.empty(size, dtype=torch.uint8))
    del kept_free

    def undo():
        filling.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)

    return undo


def assert_no_race():
    if emulator := sys.modules.get("emulator"):
        findings = emulator.take_findings()
        assert not findings, "\n".join(findings)
