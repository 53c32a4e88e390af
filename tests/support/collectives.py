"""Observes the collectives that reach Gloo."""

import contextlib
import pickle

import torch
from torch.profiler import ProfilerActivity, profile


def _flight_record():
    return pickle.loads(torch._C._distributed_c10d._dump_fr_trace()).get("entries", [])


@contextlib.contextmanager
def logged_collectives():
    """Yields a list that holds, afterwards, the name, shapes and types of each, as issued."""
    log = []
    before = len(_flight_record())
    yield log
    for entry in _flight_record()[before:]:
        log.append((entry["profiling_name"], entry["input_sizes"], entry["input_dtypes"]))


@contextlib.contextmanager
def all_collectives():
    """The same, but sorted: the profiler knows only when a thread took each up."""
    found = []
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        yield found
    events = profiler.profiler.kineto_results.events()
    found += sorted((e.name(), e.shapes(), e.dtypes()) for e in events if "gloo:" in e.name())
