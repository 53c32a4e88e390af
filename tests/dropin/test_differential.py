"""Wherever stock DDP trains a random loop as one process would, gradplan does too.

SEED is the first draw, and DRAWS is their number.
"""

import functools
import gc
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradplan
from support.idioms import BUCKET_VIEW, FIND_UNUSED, IDIOMS, STATIC_GRAPH
from support.loop_trainer import LoopModel, Trainer
from support.loops import EVERYTHING, draw_loop
from support.oracle import play_alone
from support.ranks import assert_same_on_all_ranks, on_ranks
from support.reference import TINY_MB
from support.tables import plan_to_split

SEED = int(os.environ.get("SEED") or 0)
DRAWS = int(os.environ.get("DRAWS") or len(IDIOMS))
CONTENDERS = ("ddp", "own_plan", "forced_plan")
LIMITS = {"timeout": 20, "deadline": 60, "device": "cpu"}


def answer_at_the_last_bucket(held, bucket):
    held.append((bucket.buffer(), answer := torch.futures.Future()))
    if bucket.is_last():
        for gradients, future in held:
            dist.all_reduce(gradients)
            future.set_result(gradients / dist.get_world_size())
        held.clear()
    return answer


def forced_plan(loop, folder):
    def step(net, rank, index):
        net(torch.arange(4)).sum().backward()

    path = plan_to_split(LoopModel(loop, 0), step, folder)
    assert " send-rows " in path.read_text() and path.read_text().count(" all-reduce ") > 1
    return path


def wrap(loop, rank, contender, folder):
    options = {name: name in loop.features for name in (BUCKET_VIEW, FIND_UNUSED, STATIC_GRAPH)}
    if "tiny_buckets" in loop.features and contender != "forced_plan":
        options["bucket_cap_mb"] = TINY_MB
    if contender != "ddp":
        gradplan.patch(plan=forced_plan(loop, folder) if contender == "forced_plan" else None)
    net = DistributedDataParallel(LoopModel(loop, rank), **options)
    if "hook_answers_last" in loop.features:
        net.register_comm_hook([], answer_at_the_last_bucket)
    return net


def assert_observed(actual, expected):
    for (label, value), (wanted_label, wanted) in zip(actual, expected, strict=True):
        assert label == wanted_label
        error = np.abs(value - wanted)
        assert (error <= 2e-5 + 1e-4 * np.abs(wanted)).all(), f"{label}: off by {error.max():.3g}"


def play(rank, loop, contender, expected, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = Trainer(loop, rank, wrap(loop, rank, contender, folder))
        try:
            for _ in trainer.run():
                pass
        except Exception as error:
            error.add_note(f"in step {trainer.index} ({trainer.step.idiom})")
            raise
    assert_observed(trainer.observed, expected[rank])
    assert_same_on_all_ranks(trainer.net.parameters())
    if contender != "ddp":
        assert trainer.net.counts().rounds >= len(loop.steps)
        alarms = [str(warning.message) for warning in caught if "gradplan" in str(warning.message)]
        assert loop.may_warn() or not alarms, f"false alarms: {alarms}"


def play_in_turn(rank, loop, expected, folder):
    gc.freeze()  # Collecting what the fork inherited would copy its pages.
    for contender in CONTENDERS:
        play(rank, loop, contender, expected, folder)
        gc.collect()
        (folder / f"{contender} passed on {rank}").touch()
        dist.barrier()


@on_ranks(2, **LIMITS)
def play_on_two(rank, **job):
    play_in_turn(rank, **job)


@on_ranks(3, **LIMITS)
def play_on_three(rank, **job):
    play_in_turn(rank, **job)


@functools.cache
def first_failure(loop):
    """Who failed and why, or two Nones. Each loop has new processes, so none spoils the next."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        launch = play_on_two if loop.ranks == 2 else play_on_three
        try:
            launch(loop=loop, expected=play_alone(loop), folder=folder)
        except pytest.fail.Exception as error:
            passed = len(list(folder.glob("* passed on *"))) // loop.ranks
            return CONTENDERS[min(passed, len(CONTENDERS) - 1)], str(error)
    return None, None


def report(loop):
    contender, why = first_failure(loop)
    replay = f"SEED={loop.seed} DRAWS=1 pytest tests/dropin/test_differential.py -k wherever"
    return f"{loop}\nReplay with {replay}\n\nUnder {contender}, {why}"


@pytest.mark.parametrize("seed", range(SEED, SEED + DRAWS))
def test_gradplan_matches_wherever_ddp_does(seed):
    loop = draw_loop(seed)
    if first_failure(loop)[0] not in (None, "ddp"):
        pytest.fail(report(loop), pytrace=False)


def test_ddp_matches_most_draws_and_every_idiom():
    # The default draws always count, so that no choice of seeds is too few.
    loops = [draw_loop(seed) for seed in {*range(len(IDIOMS)), *range(SEED, SEED + DRAWS)}]
    matched = [loop for loop in loops if first_failure(loop)[0] != "ddp"]
    others = "\n".join(report(loop) for loop in loops if loop not in matched)
    assert len(matched) >= 0.8 * len(loops), others
    untested = EVERYTHING.difference(*(loop.ingredients() for loop in matched))
    assert not untested, f"no matching draw has {sorted(untested)}\n{others}"
