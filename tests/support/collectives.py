"""Logs the collectives that reach Gloo, on every communicator of the process."""

import contextlib
import pickle

import torch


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
