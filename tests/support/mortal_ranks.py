"""Runs a job in which one rank dies. Unlike those of `on_ranks`, the others exit when they fail."""

import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from support import devices

GROUP_TIMEOUT = timedelta(seconds=600)
PATIENCE_SECONDS = 60
"""For the whole job, so a rank that waits for the group's timeout fails the test."""


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _rank_main(job, options, rank, count, kind, folder):
    try:
        devices.enter(kind, rank)
        store = f"file://{folder}/store"
        dist.init_process_group(devices.BACKENDS[kind], store, GROUP_TIMEOUT, count, rank)
        torch.manual_seed(rank)
        job(rank, **options)
        (folder / str(rank)).write_text("no error")
    except Exception:
        (folder / str(rank)).write_text(traceback.format_exc())
    os._exit(0)


def last_words_of_survivors(job, count, **options):
    """Runs `job(rank, **options)`, and returns the traceback of each rank that did not `die`."""
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as name:
        folder, kind = Path(name), devices.resolve()
        ranks = [
            context.Process(target=_rank_main, args=(job, options, rank, count, kind, folder))
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                process.kill()
                process.join()
        words = {int(path.name): path.read_text() for path in folder.glob("[0-9]*")}
    assert codes.count(-signal.SIGKILL) == 1 and codes.count(0) == count - 1, (codes, words)
    return words
