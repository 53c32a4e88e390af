"""Plays all ranks of a drawn loop in one process, with no wrapper and no process group."""

import contextlib

import torch

from support.idioms import Expect
from support.loop_trainer import LoopModel, Trainer
from support.reference import Solo


class JoinableSolo(Solo):
    join = contextlib.nullcontext


def play_alone(loop):
    """Returns what each rank observed."""
    trainers = [Trainer(loop, r, JoinableSolo(LoopModel(loop, 0))) for r in range(loop.ranks)]
    runs = {trainer: trainer.run() for trainer in trainers}
    active = trainers
    while any((expected := {trainer: next(runs[trainer], None) for trainer in active}).values()):
        busy = [trainer for trainer in active if expected[trainer] is not Expect.ALL_JOINED]
        if not busy:
            _copy(active[-1], trainers, torch.nn.Module.parameters)
            active = trainers
            continue
        active = busy
        (expectation,) = {expected[trainer] for trainer in active}
        if expectation is Expect.MEAN_GRADIENTS:
            _average(active, loop.ranks)
        else:
            _copy(trainers[0], trainers, torch.nn.Module.buffers)
    return [trainer.observed for trainer in trainers]


def _average(trainers, size):
    for replicas in zip(*(trainer.trainable for trainer in trainers), strict=True):
        gradients = [parameter.grad for parameter in replicas if parameter.grad is not None]
        if not gradients:
            continue
        mean = sum(gradients) / size
        for parameter in replicas:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(mean)
            parameter.grad.copy_(mean)


@torch.no_grad()
def _copy(source, trainers, tensors_of):
    for trainer in trainers:
        for ours, theirs in zip(tensors_of(trainer.model), tensors_of(source.model), strict=True):
            ours.copy_(theirs)
