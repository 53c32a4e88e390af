"""The arithmetic behind the benchmark's figures, and the group that it runs on."""

import os
from pathlib import Path

import pytest
import torch.distributed as dist

from tools.bench.group import join_group
from tools.bench.profile import Step, attribute
from tools.bench.results import ratios


def test_ratios_pair_only_the_rounds_that_both_ran():
    assert ratios([1, 4, 9, 1], [1, 2, 3]) == [1, 2, 3]


def test_a_sample_counts_for_the_step_and_part_that_it_fell_in():
    samples = """\
         swapper   9.000000:  ffffffff81000000 ([kernel.kallsyms])
         swapper  10.100000:  ffffffff81000000 ([kernel.kallsyms])
   gloo_tcp_loop  10.200000:  ffffffff81000000 ([kernel.kallsyms])
          python  11.500000:      7f0000000000 (/lib/libc.so.6)
          python  12.100000:  ffffffff81000000 ([kernel.kallsyms])
          python  14.100000:      7f0000000000 (/site/gradplan/_native.cpython-311.so)"""
    profile = attribute(samples, [Step(10, 1, "a"), Step(12, 1, "b"), Step(14, 1, "b")], cores=2)
    sampled = {name: {p: s for p, s in parts.items() if s} for name, parts in profile.items()}
    assert sampled == {
        "a": pytest.approx({"Idle": 0.0005, "Gloo": 0.0005}, rel=0.01),
        "b": pytest.approx({"Kernel": 0.00025, "gradplan": 0.00025}, rel=0.01),
    }


def test_gloo_runs_under_the_batch_policy_and_the_model_does_not(tmp_path):
    def threads():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}

    before, usual = threads(), os.sched_getscheduler(0)
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    try:
        join_group("gloo", f"file://{tmp_path}/store", rank=0, size=1)
        assert {os.sched_getscheduler(thread) for thread in threads() - before} == {os.SCHED_BATCH}
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
    finally:
        os.sched_setscheduler(0, usual, os.sched_param(0))
        dist.destroy_process_group()
