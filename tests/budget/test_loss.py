"""A large cross-entropy runs in chunks when memory is short, with torch's results."""

import ctypes
import itertools
import warnings

import pytest
import torch
import transformers as hf
from torch import nn
from torch.autograd import forward_ad
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import gradplan
from gradplan._budget.budget import MemoryBudget
from support.budgets import LOOSE, TIGHT, peak_of
from support.devices import NO_WORKSPACE, checking
from support.ranks import on_ranks

ROWS, CLASSES = 70, 15_000
"""Just over the least size, and the last chunk is shorter than the others."""


class Logits(nn.Module):
    """Its gradient is that of the logits."""

    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.values = nn.Parameter(torch.linspace(0, 5e4, ROWS * CLASSES).sin().to(dtype))

    def forward(self):
        return self.values.view(2, ROWS // 2, CLASSES) * 4


def labels(ignored=-100):
    rows = torch.arange(ROWS)
    return (rows * 211).masked_fill(rows % 5 == 0, ignored)


def loss_of(logits, **options):
    target = labels(options.get("ignore_index", -100))
    return cross_entropy(logits.view(-1, CLASSES), target, **options)


def is_in_chunks(loss):
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [after for after, _ in node.next_functions if after and after not in nodes]
    return any("gradplan::ChunkedCrossEntropy" in node.name() for node in nodes)


def compare(step, dtype=torch.bfloat16, in_chunks=True, exactly=True):
    """`step` takes the model, and returns its loss and any other tensors to compare."""
    warnings.filterwarnings("ignore", ".*cannot be met")
    results = []
    for has_budget in False, True:
        model = Logits(dtype)
        budget = has_budget and gradplan.set_memory_budget(model, TIGHT)
        loss, *others = step(model)
        assert is_in_chunks(loss) == (has_budget and in_chunks)
        results.append([loss, model.values.grad, *others])
    budget.remove()
    with checking():
        for expected, actual in zip(*results, strict=True):
            relative = 0 if exactly else max(2 * torch.finfo(dtype).eps, 1e-5)
            # Nearly all of a softmax lies far below the usual absolute tolerance.
            absolute = relative and relative * expected.float().abs().mean().item()
            torch.testing.assert_close(actual, expected, rtol=relative, atol=absolute)


def backward(loss):
    loss.backward(torch.linspace(1, 2, loss.numel()).view_as(loss))
    return [loss]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@on_ranks(1)
def test_each_option_gives_torchs_loss_and_gradient(rank, dtype):
    weights = None, torch.linspace(0.5, 2, CLASSES)
    for reduction, weight, smoothing in itertools.product(
        ["mean", "sum", "none"], weights, [0.0, 0.2]
    ):
        ignored = 211 if smoothing else -100
        options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": ignored}

        def step(model, weight=weight, options=options):
            return backward(loss_of(model().float(), weight=weight, **options))

        compare(step, dtype, exactly=weight is None and not smoothing)


@on_ranks(1)
def test_other_types_and_views(rank):
    def under_autocast(model):
        with torch.autocast(torch.get_default_device().type, torch.bfloat16):
            loss = loss_of(model())
        return backward(loss)

    def from_an_offset(model):
        padded = torch.cat([torch.zeros(8, dtype=torch.bfloat16), model().flatten()])
        return backward(loss_of(padded[8:].float()))

    compare(under_autocast)
    compare(from_an_offset)
    compare(lambda model: backward(loss_of(model())))
    compare(lambda model: backward(loss_of(model().float())), torch.float16)
    compare(lambda model: backward(loss_of(model().double())))
    for view in (lambda x: x.view(CLASSES, ROWS).t()), (lambda x: x.view(ROWS, -1)[:, 10:]):

        def step(model, view=view):
            logits = model()
            return backward(cross_entropy(view(logits.float()), labels()))

        compare(step)


@on_ranks(1)
def test_a_batch_with_no_target(rank):
    def step(model, **options):
        loss = cross_entropy(model().float().flatten(0, 1), torch.full([ROWS], -100), **options)
        loss.backward()
        return loss.isnan() + 0 * loss.nan_to_num(), model.values.grad.any()

    compare(step)
    compare(lambda model: step(model, label_smoothing=0.1, weight=torch.ones(CLASSES)))


OBSERVERS = [
    lambda tensor, note: tensor.register_hook(lambda grad: note(grad) or 2 * grad),
    lambda tensor, note: tensor.grad_fn.register_prehook(lambda grads: note(grads[0])),
    lambda tensor, note: tensor.grad_fn.register_hook(lambda grads, _: note(grads[0])),
]


@pytest.mark.parametrize("place", range(3), ids=["logits", "copy", "view"])
@on_ranks(1)
def test_whatever_reads_a_gradient_on_the_way_sees_it(rank, place):
    def forward(model):
        tensors = [logits := model(), copy := logits.float(), copy.view(-1, CLASSES)]
        return cross_entropy(tensors[-1], labels()), tensors[place]

    def retaining(model):
        loss, tensor = forward(model)
        tensor.retain_grad()
        return *backward(loss), tensor.grad

    def capturing(model):
        loss, tensor = forward(model)
        return loss, *torch.autograd.grad(loss, [tensor, model.values])

    def naming(model):
        loss, tensor = forward(model)
        loss.backward(inputs=[tensor])
        return loss, tensor.grad

    for step in retaining, capturing, naming:
        compare(step)
    for register in OBSERVERS:

        def hooking(model, register=register):
            (loss, tensor), seen = forward(model), []
            register(tensor, seen.append)
            return *backward(loss), *seen

        compare(hooking)


@on_ranks(1)
def test_other_kinds_of_backward(rank):
    def twice(model):
        loss = loss_of(model().float(), reduction="none")
        loss.backward(torch.ones(ROWS), retain_graph=True)
        backward(loss)
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            backward(loss)
        return [loss]

    def of_a_gradient(model):
        loss = loss_of(model().float(), label_smoothing=0.1)
        (gradient,) = torch.autograd.grad(loss, model.values, create_graph=True)
        gradient.square().sum().backward()
        return loss, gradient

    def batched(model):
        loss = loss_of(model().float())
        return loss, *torch.autograd.grad(loss, model.values, torch.ones(2), is_grads_batched=True)

    def with_another_reader(model):
        copy = (logits := model()).float()
        return *backward(loss_of(copy) + copy.logsumexp(-1).mean()), logits, copy

    compare(twice)
    compare(batched)
    compare(of_a_gradient, torch.float32, exactly=False)
    compare(with_another_reader, exactly=False)


@on_ranks(1, device="cpu")
def test_compiled_autograd(rank):
    def step(model):
        loss = loss_of(model().float())
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            loss.backward()
        return [loss]

    compare(step)


WRITES = [
    lambda tensor: tensor.mul_(0.5),
    lambda tensor: tensor.data.mul_(0.5),
    lambda tensor: tensor.detach().view(torch.uint8).numpy().fill(0),
    lambda tensor: ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes // 2),
]


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
@on_ranks(1, device="cpu")
def test_a_write_to_the_logits_or_their_copy(rank, is_before):
    for write, place in itertools.product(WRITES, range(2)):

        def step(model, write=write, place=place):
            tensors = [logits := model(), logits.float()]
            if is_before:
                write(tensors[place])
            loss = loss_of(tensors[1])
            if not is_before:
                write(tensors[place])
            return *backward(loss), *tensors

        compare(step)


@on_ranks(1, device="cpu")
def test_bad_arguments_raise_what_torch_raises(rank):
    def overwrite_target(logits):
        loss = cross_entropy(logits, target := labels())
        target.zero_()
        loss.backward()

    mistakes = [
        lambda logits: cross_entropy(logits, labels(CLASSES)),
        lambda logits: cross_entropy(logits, labels(-1), torch.ones(CLASSES)),
        lambda logits: cross_entropy(logits, labels()[1:]),
        lambda logits: cross_entropy(logits, labels().int()),
        lambda logits: cross_entropy(logits, labels(), torch.ones(3)),
        lambda logits: cross_entropy(logits, labels(), torch.ones(CLASSES).double()),
        lambda logits: cross_entropy(logits, labels(), torch.ones(CLASSES).requires_grad_()),
        lambda logits: cross_entropy(logits, labels(), label_smoothing=2.0),
        overwrite_target,
    ]
    plain, model = Logits(), Logits()
    budget = gradplan.set_memory_budget(model, LOOSE)
    errors = []
    for each, mistake in itertools.product([plain, model], mistakes):
        with pytest.raises((IndexError, RuntimeError, ValueError)) as raised:
            mistake(each().float().flatten(0, 1))
        errors.append((raised.type, str(raised.value)))
    assert errors[: len(mistakes)] == errors[len(mistakes) :]
    assert "in chunks" in budget.explain()


@on_ranks(1, device="cpu")
def test_where_it_steps_aside(rank):
    def with_probabilities(model):
        logits = model().float().flatten(0, 1)
        return backward(cross_entropy(logits, logits.detach().softmax(1).roll(1, 0)))

    def with_a_tangent(model):
        logits = model().float()
        with forward_ad.dual_level():
            loss = loss_of(forward_ad.make_dual(logits, logits.detach().roll(1)))
            return *backward(loss), forward_ad.unpack_dual(loss).tangent

    def transformed(model):
        logits = model().float()
        gradient, loss = torch.func.grad_and_value(loss_of)(logits)
        return loss, gradient

    def offloading(model):
        with torch.autograd.graph.save_on_cpu():
            return backward(loss_of(model().float()))

    def compiled(model):
        loss = torch.compile(lambda logits: loss_of(logits.float()), backend="aot_eager")(model())
        return backward(loss)

    def in_a_checkpoint(model):
        return backward(checkpoint(lambda x: loss_of(x.float()), model(), use_reentrant=False))

    for step in with_probabilities, with_a_tangent, transformed, offloading, compiled:
        compare(step, in_chunks=False)
    compare(in_a_checkpoint, in_chunks=False)


@on_ranks(1)
def test_only_the_first_step_of_a_job_that_fits_and_no_other_model(rank):
    model, other = Logits(), Logits()
    budget = gradplan.set_memory_budget(model, LOOSE)
    for index in range(3):
        assert is_in_chunks(*backward(loss_of(model().float()))) == (index == 0)
        assert ("in chunks, as in every first step" in budget.explain()) == (index == 0)

    warnings.filterwarnings("ignore", ".*cannot be met")
    budget = gradplan.set_memory_budget(model, TIGHT)
    for _ in range(2):
        first, second = model(), model()
        assert is_in_chunks(*backward(loss_of(first)))
        assert not is_in_chunks(loss_of(other()))
        assert is_in_chunks(*backward(loss_of(second)))
    assert "in chunks, as the step would otherwise need about" in budget.explain()
    logits = model()
    budget.remove()
    assert not is_in_chunks(loss_of(logits))


@pytest.mark.parametrize("chunks_loss", [False, True])
@on_ranks(1, device="cpu")
def test_a_trace_on_the_meta_device_chooses(rank, chunks_loss):
    with torch.device("meta"):
        model = Logits()
        MemoryBudget(None, False, chunks_loss)._attach(model)
        for _ in range(2):
            loss = loss_of(model().float(), label_smoothing=0.1)
            assert is_in_chunks(*backward(loss)) == chunks_loss


def train(size, keeps_logits=lambda index: False, forwards=1, steps=3):
    """The peak of a causal model with a large vocabulary, and which steps ran in chunks."""
    in_chunks, results = [], []

    def run():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = hf.LlamaConfig(vocab_size=4096, num_hidden_layers=2, use_cache=False, **sizes)
        model = hf.LlamaForCausalLM(config).bfloat16()
        model.gradient_checkpointing_enable()
        if size:
            gradplan.set_memory_budget(model, size)
        ids = torch.randint(4096, (4, 64))
        for index in range(steps):
            model.zero_grad()
            outputs = [model(ids, labels=ids) for _ in range(forwards)]
            loss = sum(output.loss for output in outputs)
            if not keeps_logits(index):
                outputs.clear()
            loss.backward()
            in_chunks.append(is_in_chunks(loss))
            del outputs
        results.extend([loss.tolist(), model.model.embed_tokens.weight.grad.tolist()])

    return peak_of(run), in_chunks, results


@pytest.mark.parametrize("keeps", [False, True], ids=["drops logits", "keeps logits"])
@on_ranks(1, environment=NO_WORKSPACE)
def test_a_causal_model_needs_under_six_tenths_of_its_peak(rank, keeps):
    warnings.simplefilter("error", UserWarning)
    whole, _, expected = train(None, lambda _: keeps)
    for share in 0.6, 0.97, 1.03:
        peak, in_chunks, results = train(int(share * whole), lambda _: keeps)
        assert peak <= share * whole and results == expected
        assert in_chunks == [True, share < 1, share < 1]


@on_ranks(1, environment=NO_WORKSPACE)
def test_a_loss_leaves_room_for_the_forwards_that_follow(rank):
    whole = train(None, forwards=3, steps=1)[0]
    for share in 0.55, 0.8, 0.97:
        assert train(int(share * whole), forwards=3)[0] <= share * whole


@on_ranks(1, environment=NO_WORKSPACE)
def test_a_script_that_begins_to_keep_its_logits_gets_chunks(rank):
    warnings.filterwarnings("ignore", ".*cannot be met")
    size = int(1.03 * train(None, steps=1)[0])
    assert train(size, lambda index: index > 0, steps=4)[1] == [True, False, True, True]
