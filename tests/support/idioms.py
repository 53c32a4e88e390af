"""What scripts that were written against DDP do between two optimizer steps.

An idiom is a generator over one rank's `Trainer`. It yields where it counts on the wrapper to have
communicated. Real ranks just go on, and the oracle does what was counted on.
"""

import contextlib
import copy
import enum
from collections.abc import Callable
from dataclasses import dataclass

import torch

BUCKET_VIEW = "gradient_as_bucket_view"
FIND_UNUSED = "find_unused_parameters"
STATIC_GRAPH = "static_graph"
BUFFERS = "buffers"


class Expect(enum.Enum):
    MEAN_GRADIENTS = enum.auto()
    BUFFERS_OF_RANK_0 = enum.auto()
    ALL_JOINED = enum.auto()


@dataclass(frozen=True)
class Idiom:
    """`needs` and `not_with` name features of a loop, as far as stock DDP depends on them."""

    run: Callable
    needs: tuple = ()
    not_with: tuple = ()
    checkpoints: tuple = (None, "non_reentrant", "reentrant")
    may_warn: bool = False


IDIOMS = {}
# DDP lets one pass of a round reach a parameter, and a nested pass runs its own callbacks.
NOT_REENTRANT = (None, "non_reentrant")


def idiom(**conditions):
    def register(run):
        IDIOMS[run.__name__] = Idiom(run, **conditions)
        return run

    return register


def queue_callback(callback):
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@idiom()
def ordinary(t):
    t.loss().backward()
    yield Expect.MEAN_GRADIENTS


@idiom()
def accumulation_under_no_sync(t):
    with t.net.no_sync():
        for _ in range(t.for_this_rank([1, 2])):
            t.loss().backward()
    t.observe("local sum", t.gradients())
    yield from ordinary(t)


@idiom()
def accumulation_with_sync(t):
    for _ in range(2):
        yield from ordinary(t)


@idiom()
def clipping(t):
    yield from ordinary(t)
    t.observe("norm", torch.nn.utils.clip_grad_norm_(t.net.parameters(), 0.1))


@idiom()
def validation(t):
    with torch.no_grad():
        t.observe("loss", t.loss())
    yield from ordinary(t)


@idiom()
def cached_loss(t):
    batches = [t.batch() for _ in range(t.shared.randint(1, 3))]
    with torch.no_grad():
        outputs = [t.forward(batch) for batch in batches]
    joint = t.cost(torch.cat([output.requires_grad_() for output in outputs]))
    pending = list(zip(batches, torch.autograd.grad(joint, outputs), strict=True))

    @torch.enable_grad()
    def replay(scale):
        while pending:
            batch, slope = pending.pop()
            with t.net.no_sync() if pending else contextlib.nullcontext():
                (t.forward(batch) * slope * scale).sum().backward()

    stand_in = joint.detach().requires_grad_()
    stand_in.register_hook(replay)
    (stand_in / 2 if t.shared.random() < 0.5 else stand_in).backward()
    yield Expect.MEAN_GRADIENTS


@idiom()
def zero_loss_from_parameters(t):
    loss = t.loss()
    if t.is_chosen():
        loss = sum(parameter.sum() for parameter in t.trainable) * 0
    loss.backward()
    yield Expect.MEAN_GRADIENTS


@idiom(not_with=(BUFFERS,), may_warn=True)
def next_batch_after_nan(t):
    loss = t.loss(offset=torch.tensor(torch.nan if t.is_chosen() else 0.0))
    while not loss.isfinite():
        loss = t.loss()
    loss.backward()
    yield Expect.MEAN_GRADIENTS


def _inspect_on_one_rank(t):
    if t.is_chosen():
        t.cost(t.model(t.batch())).backward()
        t.observe("local gradients", t.gradients())
        t.clear()


@idiom(may_warn=True)
def inner_backward_then_step(t):
    _inspect_on_one_rank(t)
    yield from ordinary(t)


@idiom(may_warn=True)
def inner_backward_then_barrier(t):
    _inspect_on_one_rank(t)
    t.barrier()
    yield from ordinary(t)


@idiom(not_with=(BUFFERS,))
def deep_copy_on_one_rank(t):
    evaluates, all_copy = t.is_chosen(), t.shared.random() < 0.5
    snapshot = copy.deepcopy(t.net) if evaluates or all_copy else None
    if evaluates:
        t.observe("output", snapshot(t.batch()))
    yield from ordinary(t)


def _backward_with_hook(t, action):
    output = t.forward(t.batch())
    hooked = t.shared.choice([output, t.model.layers[-1].weight])
    with hooked.register_hook(lambda _: action()):
        t.cost(output).backward()


# A bucket's view is being reduced while this callback reads it.
@idiom(not_with=(BUCKET_VIEW,), checkpoints=NOT_REENTRANT)
def first_generation_callback(t):
    _backward_with_hook(t, lambda: queue_callback(lambda: t.observe("local", t.gradients())))
    yield Expect.MEAN_GRADIENTS


@idiom(checkpoints=NOT_REENTRANT)
def second_generation_callback(t):
    def read():
        seen.append(t.gradients())

    seen = []
    _backward_with_hook(t, lambda: queue_callback(lambda: queue_callback(read)))
    t.observe("change after the callback", t.gradients() - seen[0])
    yield Expect.MEAN_GRADIENTS


@idiom()
def join_then_next_epoch(t):
    with t.net.join():
        for _ in range(t.shared.sample(range(4), t.size)[t.rank]):
            yield from ordinary(t)
            t.update()
    yield Expect.ALL_JOINED
    yield from ordinary(t)


@idiom()
def kernel_adds_into_grad(t):
    weight = t.model.layers[-1].weight
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    for _ in range(t.shared.randint(1, 2)):
        t.loss(fused=True).backward()
        yield Expect.MEAN_GRADIENTS


@idiom(not_with=(BUCKET_VIEW,))
def flat_gradient_buffer(t):
    sizes = [parameter.numel() for parameter in t.trainable]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(t.trainable, flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    yield from ordinary(t)
    t.observe("flat buffer", flat)


@idiom(checkpoints=NOT_REENTRANT)
def two_forwards(t):
    (t.loss() + t.loss()).backward()
    yield Expect.MEAN_GRADIENTS


@idiom(checkpoints=("non_reentrant",))
def hooks_restore_a_mode(t):
    def loss_with(gain):
        def select(_=None):
            t.model.gain = gain

        select()
        output = t.forward(t.batch())
        output.register_hook(select)  # The recompute reads the gain again.
        return t.cost(output)

    (loss_with(1.0) + loss_with(-0.5)).backward()
    yield Expect.MEAN_GRADIENTS


@idiom(checkpoints=NOT_REENTRANT)
def gradient_penalty(t):
    offset = torch.zeros(t.model.table.embedding_dim, requires_grad=True)
    loss = t.loss(offset=offset)
    (slope,) = torch.autograd.grad(loss, offset, create_graph=True)
    (loss + slope.square().sum()).backward()
    yield Expect.MEAN_GRADIENTS


@idiom(checkpoints=NOT_REENTRANT)
def weight_penalty(t):
    (sum(parameter.square().mean() for parameter in t.trainable) + t.loss()).backward()
    yield Expect.MEAN_GRADIENTS


@idiom(needs=(FIND_UNUSED,), not_with=(STATIC_GRAPH,))
def freezing_for_a_step(t):
    layer = t.shared.choice(t.model.layers[1:]).requires_grad_(False)
    yield from ordinary(t)
    layer.requires_grad_(True)


@idiom(needs=(FIND_UNUSED,), not_with=(STATIC_GRAPH,))
def dropped_layer(t):
    t.loss(without=t.for_this_rank(range(len(t.model.layers)))).backward()
    yield Expect.MEAN_GRADIENTS


@idiom(needs=(BUFFERS,))
def buffer_from_local_data(t):
    yield from ordinary(t)
    t.model.centre.copy_(t.model.table.weight.detach()[t.batch()].mean(0))
    yield Expect.BUFFERS_OF_RANK_0
    yield from ordinary(t)
    t.observe("buffer", t.model.centre)
