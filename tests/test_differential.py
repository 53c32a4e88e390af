"""Wherever stock DDP trains a random loop as one process would, gradplan does too.

SEED is the first draw, and DRAWS is their number.
"""

import functools
import os
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradplan
from support.idioms import BUCKET_VIEW, FIND_UNUSED, IDIOMS
from support.loop_trainer import LoopModel, Trainer
from support.loops import EVERYTHING, draw_loop
from support.oracle import play_alone
from support.ranks import assert_same_on_all_ranks, on_ranks, preload
from support.reference import TINY_MB
from support.tables import plan_to_split

SEED = int(os.environ.get("SEED") or 0)
DRAWS = int(os.environ.get("DRAWS") or len(IDIOMS))
LIMITS = {"timeout": 20, "deadline": 90, "device": "cpu"}

preload("support.oracle", "support.loops", "support.tables")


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
    assert "\ntable split " in path.read_text() and path.read_text().count("\nbucket ") > 1
    return path


def wrap(loop, rank, contender, folder):
    options = {name: name in loop.features for name in (BUCKET_VIEW, FIND_UNUSED)}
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
        torch.testing.assert_close(
            value, wanted, rtol=1e-4, atol=2e-5, msg=lambda m, at=label: f"{at}: {m}"
        )


def play(rank, loop, contender, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = Trainer(loop, rank, wrap(loop, rank, contender, folder))
        try:
            for _ in trainer.run():
                pass
        except Exception as error:
            error.add_note(f"in step {trainer.index} ({trainer.step.idiom})")
            raise
    assert_observed(trainer.observed, torch.load(folder / "expected")[rank])
    assert_same_on_all_ranks(trainer.net.parameters())
    if contender != "ddp":
        assert trainer.net.counts().rounds >= len(loop.steps)
        alarms = [str(warning.message) for warning in caught if "gradplan" in str(warning.message)]
        assert loop.may_warn() or not alarms, f"false alarms: {alarms}"


@on_ranks(2, **LIMITS)
def play_on_two(rank, **job):
    play(rank, **job)


@on_ranks(3, **LIMITS)
def play_on_three(rank, **job):
    play(rank, **job)


observed_alone = functools.cache(play_alone)


@functools.cache
def failure(loop, contender):
    """None if it matches the oracle. Each run has new processes, so none can spoil the next."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save(observed_alone(loop), folder / "expected")
        launch = play_on_two if loop.ranks == 2 else play_on_three
        try:
            launch(loop=loop, contender=contender, folder=folder)
        except pytest.fail.Exception as error:
            return str(error)
    return None


@pytest.mark.parametrize("contender", ["own_plan", "forced_plan"])
@pytest.mark.parametrize("seed", range(SEED, SEED + DRAWS))
def test_gradplan_matches_wherever_ddp_does(seed, contender):
    loop = draw_loop(seed)
    if not failure(loop, "ddp") and (why := failure(loop, contender)):
        replay = f"SEED={seed} DRAWS=1 pytest tests/test_differential.py -k {contender}"
        pytest.fail(f"{loop}\nReplay with {replay}\n\n{why}", pytrace=False)


def test_ddp_matches_most_draws_and_every_idiom():
    loops = [draw_loop(seed) for seed in range(SEED, SEED + max(DRAWS, len(IDIOMS)))]
    matched = [loop for loop in loops if not failure(loop, "ddp")]
    others = "\n".join(f"{loop}\n{why}" for loop in loops if (why := failure(loop, "ddp")))
    assert len(matched) >= 0.8 * len(loops), others
    untested = EVERYTHING.difference(*(loop.ingredients() for loop in matched))
    assert not untested, f"no matching draw has {sorted(untested)}\n{others}"
