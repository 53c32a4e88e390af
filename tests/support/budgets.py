"""A model, and measures of memory, for the tests of memory budgets."""

import contextvars
import copy
import gc
import random
import re
import warnings

import torch
import torch.utils.checkpoint
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

import gradplan
from support.devices import checking

KINDS = ["reentrant", "non-reentrant", "added"]
KEPT = {"fits"}
LOOSE, TIGHT = "64GiB", 1
WIDTH, WORDS = 32, 200
_checkpoints_are_on = contextvars.ContextVar("on", default=True)


def checkpoint(function, *args, **options):
    """torch's, which `compare` turns off for its reference."""
    if not torch.compiler.is_compiling() and not _checkpoints_are_on.get():
        return function(*args)
    return torch.utils.checkpoint.checkpoint(function, *args, **options)


class Block(nn.Module):
    """Its attention is written out, so that its memory grows with the square of the length."""

    def __init__(self, hidden=4 * WIDTH):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        h = self.norm(x)
        h = (h @ h.mT).softmax(-1) @ h
        return x + self.down(self.drop(nn.functional.gelu(self.up(h))))


class Stack(nn.Module):
    """With the kind "added" or None, it has no checkpoints of its own."""

    def __init__(self, kind, blocks=None):
        super().__init__()
        self.kind = kind
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(blocks or (Block() for _ in range(6)))

    def forward(self, tokens):
        x = self.table(tokens)
        for block in self.blocks:
            if self.kind in ("added", None):
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.kind == "reentrant")
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def tokens(length=24, rows=2):
    return torch.randint(WORDS, (rows, length))


def recomputed(budget):
    """How many segments of the latest step did not keep all that they saved."""
    return sum(reason != "fits" for _, reason in getattr(budget, "_budget", budget).choices())


class KernelCount(TorchDispatchMode):
    def __init__(self, operator):
        super().__init__()
        self.operator, self.count = operator, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator is self.operator
        return operator(*args, **kwargs or {})


def replays_in(loss):
    """Runs backward, and counts the `Block`s that it recomputes."""
    with KernelCount(torch.ops.aten._softmax.default) as kernels:
        loss.backward()
    return kernels.count


def assert_same_state(model, twin, **tolerance):
    with checking():
        for pair in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(*(parameter.grad for parameter in pair), **tolerance)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), **tolerance)


def peak_of(run):
    """The most bytes in use while it runs. On the CPU, `run` must make all tensors that count."""
    gc.collect()
    if torch.get_default_device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated()
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # As torch 2.11 always says.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        with record_function("run"):
            run()
        gc.collect()
    events = profiler.profiler.kineto_results.events()
    changes = [(event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"]
    total = peak = 0
    for _, change in sorted(changes, key=lambda entry: entry[0]):
        total += change
        peak = max(peak, total)
    return peak


def plain_step(model, index):
    model(tokens()).backward()


def compare(make, step=plain_step, sizes=(TIGHT, LOOSE), as_written=False, steps=4, **tolerance):
    """With the same model and no checkpoints. Returns the reasons under the last of the sizes."""
    warnings.filterwarnings("ignore", ".*(cannot be met|None of the inputs)")
    for size in sizes:
        twin = make()
        model = copy.deepcopy(twin)
        if hasattr(twin, "activation_checkpointing_disable"):
            twin.activation_checkpointing_disable()
        budget = gradplan.set_memory_budget(model, size)
        for index in range(steps):
            draws = []
            for each in twin, model:
                _checkpoints_are_on.set(as_written or each is model)
                torch.manual_seed(index)
                random.seed(index)
                each.zero_grad()
                step(each, index)
                with checking():
                    draws.append((torch.rand(1).item(), random.random()))
            assert draws[0] == draws[1]
            assert_same_state(model, twin, **tolerance)
    return {reason for _, reason in budget.choices()}


def in_use():
    """The bytes that count against a budget now."""
    gc.collect()
    budget = gradplan.set_memory_budget(probe := nn.Linear(1, 1), 1)
    probe(torch.ones(1))
    return int(re.search(r"\((\d+) bytes\)", budget.explain())[1])


def stack_of(kind, block):
    return lambda: Stack(kind, [block() for _ in range(3)])


def two_forwards(model, index):
    (model(tokens(10)) * model(tokens(20))).backward()
