"""Where no rank has a core to spare, gradients go over a Gloo whose threads preempt nobody."""

import gc
import os
from pathlib import Path

import pytest
import torch.distributed as dist

from gradplan import PlannedDataParallel
from support.collectives import all_collectives
from support.models import Chain, cost, data, in_backward, plain_step
from support.ranks import from_all_ranks, keep_to_one_core, needs_a_spare_core, on_ranks
from support.reference import check_step, wrap_with_twin


def threads():
    return {int(path.name) for path in Path("/proc/self/task").iterdir()}


def collectives_on_the_group(net, rank):
    before = dist.group.WORLD._get_sequence_number_for_group()
    plain_step(net, rank, 0)
    return dist.group.WORLD._get_sequence_number_for_group() - before


@on_ranks(3)
def test_buckets_and_repairs_keep_off_the_callers_group(rank):
    def step(net, rank, index):
        cost(net(data(), [5, *range(6)] if (rank, index) == (1, 2) else None)).backward()

    keep_to_one_core()
    net, solo = wrap_with_twin(Chain(reentrant=True))
    with all_collectives() as found:
        for index in range(4):
            check_step(net, solo, step, index)
    assert net.counts().repairs > 0 and net.counts().buckets_overlapped > 0
    assert found and all(theirs == found for theirs in from_all_ranks(found))
    assert collectives_on_the_group(net, rank) == 0


@needs_a_spare_core
@on_ranks()
def test_one_rank_with_a_core_to_spare_keeps_all_on_the_callers_group(rank):
    if rank == 0:
        keep_to_one_core()
    net, solo = wrap_with_twin(Chain())
    check_step(net, solo, plain_step, 0)
    before = net.counts().buckets_launched
    assert collectives_on_the_group(net, rank) == net.counts().buckets_launched - before > 0


@on_ranks()
def test_a_round_after_a_throw_is_right(rank):
    def fail():
        raise MemoryError

    keep_to_one_core()
    net, solo = wrap_with_twin(Chain())
    for index in range(3):
        check_step(net, solo, plain_step, index)
        with pytest.raises(MemoryError):
            cost(net(data(), None, in_backward(fail, at={2}))).backward()
    # A new wrapper replaces the backends while the abandoned round may still be on them.
    check_step(*wrap_with_twin(Chain()), plain_step, 0)


@on_ranks()
def test_only_the_runtimes_own_threads_get_the_batch_policy_and_they_end_with_it(rank):
    keep_to_one_core()
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    before = threads()
    net = PlannedDataParallel(Chain())
    ours = threads() - before
    assert set(map(os.sched_getscheduler, ours)) == {os.SCHED_BATCH}
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
    plain_step(net, rank, 0)
    dist.barrier()
    del net
    gc.collect()
    assert not ours & threads()
