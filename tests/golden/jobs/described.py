"""The jobs beside this file that need a function, on the meta device. The QLoRA job needs none."""

import torch

from support import jobs


def _described(name):
    job = jobs.JOBS[name]
    with torch.device("meta"):
        model = job.model().train()

    def step(model):
        def net(*args, **kwargs):
            return model(*args, **kwargs)

        net.module = model  # The jobs' losses are written for a wrapper.
        with torch.device("meta"):
            return job.loss(net, 0, 0)

    return model, step


def dpo_lora():
    return _described("dpo-lora")


def speech():
    return _described("speech")


def reward_lora():
    return _described("reward-lora")


def q_learning():
    return _described("q-learning")
