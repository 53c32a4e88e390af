"""Random jobs on real ranks match one process. `make soak` runs 10,000 steps of them."""

import ctypes
import gc
import os
import warnings

import torch

from support.nests import random_job
from support.ranks import assert_same_on_all_ranks, on_ranks
from support.reference import mean_gradients, run_step, wrap_with_twin

SEED = int(os.environ.get("SEED") or 0)
STEPS = int(os.environ.get("STEPS") or 240)
NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": "0"}  # It keeps every collective.


def heap_bytes():
    class Info(ctypes.Structure):
        _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    gc.collect()
    info = mallinfo()
    return info.field4 + info.field7  # Mapped, and in use in the arenas.


def check_steps(net, solo, step, rank, indices, set_to_none, seed):
    warnings.simplefilter("ignore")  # Of layers that a job leaves idle.
    for index in indices:
        expected = mean_gradients(solo, step, index)
        net.zero_grad(set_to_none=set_to_none)
        run_step(step, net, rank, index)
        for (name, parameter), wanted in zip(net.named_parameters(), expected, strict=True):
            where = f"{name} at step {index}; replay with SEED={seed}"
            if wanted is None:
                is_zeroed = not set_to_none and parameter.grad is not None
                assert parameter.grad is None or (is_zeroed and not parameter.grad.any()), where
                continue
            # Rounding goes by the size of the parts, which may cancel.
            error = (parameter.grad.to_dense() - wanted).abs().max()
            share = 0.03 if wanted.dtype == torch.bfloat16 else 1e-5
            assert error <= share * (wanted.abs().max() + 0.01), where
        assert_same_on_all_ranks(parameter.grad for parameter in net.parameters())


@on_ranks(3, deadline=300 + STEPS, environment=NO_RECORDER)
def test_random_jobs(rank):
    for seed in range(SEED, SEED + STEPS // 12):
        model, step, options, set_to_none = random_job(seed)
        net, solo = wrap_with_twin(model, **options)
        check_steps(net, solo, step, rank, range(12), set_to_none, seed)


@on_ranks(deadline=300 + STEPS, environment=NO_RECORDER, device="cpu")
def test_memory_stays_flat_while_steps_vary(rank):
    model, step, options, _ = random_job(5)
    net, solo = wrap_with_twin(model, **options)
    check_steps(net, solo, step, rank, range(STEPS // 2), True, 5)
    before = heap_bytes()
    check_steps(net, solo, step, rank, range(STEPS // 2, STEPS), True, 5)
    growth = heap_bytes() - before
    print(f"rank {rank}: the heap grew by {growth} bytes; {net.counts()}", flush=True)
    assert net.counts().repairs > 0 and growth < 2**18
