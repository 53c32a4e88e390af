"""Which buffers sync, and when, step for step against stock DDP."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from support.models import Parts
from support.ranks import on_ranks


def scale(model, amount):
    for buffer in model.buffers():
        buffer += amount
    return model.weight * amount


def model_with(**buffers):
    model = Parts(scale, weight=nn.Parameter(torch.ones(())))
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


def own(rank, size=1):
    return torch.full((size,), 100.0 * (rank + 1))


# Each yields its wrapper wherever a step is to run.
def none_at_first(wrapper, rank):
    net = wrapper(model_with(cache=None))
    yield net
    net.module.cache = own(rank, size=2 + rank)
    yield net


def registered_later(wrapper, rank):
    net = wrapper(model_with())
    net.module.register_buffer("late", own(rank))
    yield net
    net._assign_modules_buffers()
    yield net


def added_to_others(wrapper, rank):
    net = wrapper(model_with(first=own(rank), second=None))
    yield net
    net.module.second = own(rank)
    net.module._buffers["third"] = own(rank)
    yield net


def owner_deleted(wrapper, rank):
    model = model_with(kept=own(rank))
    part = model.part = model_with(dropped=own(rank)).requires_grad_(False)
    net = wrapper(model)
    yield net
    del model.part
    part.dropped = own(rank, size=2 + rank)
    yield net


def shared_and_ignored(wrapper, rank):
    model = model_with(first=(shared := own(rank)), second=shared, third=own(rank))
    model._ddp_params_and_buffers_to_ignore = ["first"]
    yield wrapper(model)


def ignored_later(wrapper, rank):
    net = wrapper(model_with(first=own(rank), second=own(rank)))
    net.parameters_to_ignore = {"first"}
    yield net


def never_copied(wrapper, rank):
    model = model_with(cache=own(rank, size=2 + rank))
    is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    switch = "forward_sync_buffers" if is_new else "broadcast_buffers"
    yield wrapper(model, init_sync=False, **{switch: False})


def copied_before_and_after(wrapper, rank):
    net = wrapper(model_with(cache=None))
    early = copy.deepcopy(net)
    early.module.cache, net.module.cache = own(rank, size=2 + rank), own(rank)
    yield early
    yield copy.deepcopy(net)


def joined_with_a_throw(wrapper, rank):
    net = wrapper(model_with(total=own(rank)))
    with net.join(throw_on_early_termination=True):
        yield net
    yield net


@pytest.mark.parametrize(
    "story",
    [
        none_at_first,
        registered_later,
        added_to_others,
        owner_deleted,
        shared_and_ignored,
        ignored_later,
        never_copied,
        copied_before_and_after,
        joined_with_a_throw,
    ],
)
@on_ranks()
def test_buffers_sync_as_under_ddp(rank, story):
    def history(wrapper):
        seen = []
        for net in story(wrapper, rank):
            for _ in range(2):
                net(rank + 1.0).backward()
                values = {name: buffer.tolist() for name, buffer in net.named_buffers()}
                seen.append(
                    (values, list(net.named_module_buffers), net.will_sync_module_buffers())
                )
        return seen

    assert history(PlannedDataParallel) == history(DistributedDataParallel)
