"""`torch.emu`: what torch expects of a device's module, after `torch.cuda`."""

import contextlib

import _emulator
import torch

Stream = torch.Stream
Event = torch.Event
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream
synchronize = torch.accelerator.synchronize

# Without it, torch.utils.checkpoint does not save the device's RNG state.
_initialized = True


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Without it, torch 2.11 takes the device for unused, and `synchronize` does nothing."""


def _is_in_bad_fork():
    return False


def device_count():
    return _emulator.DEVICE_COUNT


def device(which):
    return torch.accelerator.device_index(torch._utils._get_device_index(which, optional=True))


def stream(which):
    return contextlib.nullcontext() if which is None else which


def is_bf16_supported():
    return True


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


# The device draws from the CPU's generator.
def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)


def manual_seed_all(seed):
    """`torch.manual_seed` calls this, and seeds the CPU's generator itself."""
