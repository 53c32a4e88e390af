"""A model, and measures of memory, for the tests of memory budgets."""

import collections
import copy
import gc
import random
import warnings

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.checkpoint import checkpoint

import gradplan
from support.devices import checking

KINDS = ["reentrant", "non-reentrant", "added"]
KEPT = {"fits"}
LOOSE, TIGHT = "64GiB", 1
WIDTH, WORDS = 32, 200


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


def count_recomputes(modules):
    """Returns a queue that gains a module each time that it runs in backward."""
    calls = collections.deque()  # A budget takes back what a recompute adds to a list.

    def note(module, _):
        if torch._C._current_graph_task_id() >= 0:
            calls.append(module)

    for module in modules:
        module.register_forward_pre_hook(note)
    return calls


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


def compare(make, step=plain_step, sizes=(TIGHT, LOOSE), **tolerance):
    """Returns the reasons under the last of the sizes."""
    warnings.filterwarnings("ignore", ".*(cannot be met|None of the inputs)")
    for size in sizes:
        twin = make()
        model = copy.deepcopy(twin)
        budget = gradplan.set_memory_budget(model, size)
        for index in range(6):
            draws = []
            for each in twin, model:
                torch.manual_seed(index)
                random.seed(index)
                each.zero_grad()
                step(each, index)
                with checking():
                    draws.append((torch.rand(1).item(), random.random()))
            assert draws[0] == draws[1]
            assert_same_state(model, twin, **tolerance)
    return {reason for _, reason in budget.choices()}


def stack_of(kind, block):
    return lambda: Stack(kind, [block() for _ in range(3)])


def two_forwards(model, index):
    (model(tokens(10)) * model(tokens(20))).backward()
