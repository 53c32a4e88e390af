"""What the tracer sees of live autograd, read back from the saved trace and plan."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradplan import PlannedDataParallel
from support.models import WIDTH, Chain, Parts, cost, data, in_backward
from support.programs import gradplan_opt
from support.ranks import on_ranks


def plan_of(model, loss, folder):
    """The lines of the plan, without times and sizes."""
    net = PlannedDataParallel(model)
    loss(net).backward()
    net.save_plan(folder / "plan")
    net.save_trace(folder / "trace")
    plan = (folder / "plan").read_text()
    assert gradplan_opt("--reprint", folder / "trace") == (folder / "trace").read_text()
    assert gradplan_opt(folder / "trace") == plan
    plan = re.sub(r" (at|recompute|saves)=\d+", "", plan)
    return re.sub(r"\n +|\n(?=})", " ", plan).splitlines()


def lines(plan, keyword):
    return [line.removeprefix(f"{keyword} ") for line in plan if line.startswith(f"{keyword} ")]


def linear():
    return nn.Linear(WIDTH, WIDTH, bias=False)


class Rematerialize(torch.autograd.Function):
    """A library's own checkpoint, with nothing in its name to give it away."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(gradient)
        return None, ctx.x.grad


@on_ranks(1)
def test_segments_of_each_kind_and_depth(rank, tmp_path):
    def forward(m, x):
        def outer(h):
            h = Rematerialize.apply(m.inner, m.outer(h))
            return checkpoint(lambda t: m.lazy(t).sigmoid(), h, use_reentrant=False)

        return checkpoint(outer, m.bare(x), use_reentrant=True)

    model = Parts(forward, bare=linear(), outer=linear(), inner=linear(), lazy=linear())
    assert lines(plan_of(model, lambda net: cost(net(data())), tmp_path), "segment") == [
        "reentrant CheckpointFunctionBackward forward=0 "
        "{ @outer.weight @inner.weight @lazy.weight }",
        "non-reentrant SigmoidBackward0 forward=0 depth=1 module=lazy { @lazy.weight }",
        "reentrant RematerializeBackward forward=0 depth=1 module=inner { @inner.weight }",
    ]


@on_ranks(1)
def test_a_plain_model_has_no_findings(rank, tmp_path):
    plan = plan_of(Chain(2), lambda net: cost(net(data())), tmp_path)
    assert lines(plan, "segment") == lines(plan, "shared") == lines(plan, "unused") == []
    assert len(lines(plan, "complete")) == 4


@on_ranks(1)
def test_a_segment_at_the_root_of_backward(rank, tmp_path):
    model = Parts(
        lambda m, x: checkpoint(lambda h: m.a(h).sum(), x, use_reentrant=True), a=linear()
    )
    plan = plan_of(model, lambda net: net(data()), tmp_path)
    assert lines(plan, "segment") == [
        "reentrant CheckpointFunctionBackward forward=0 module=a { @a.weight }"
    ]


@on_ranks(1)
def test_each_way_of_sharing(rank, tmp_path):
    def forward(m, x, full):
        x = checkpoint(m.twice, x, use_reentrant=True)
        return m.head(m.penalized(m.loop(m.loop(m.embed(x))))) if full else x

    names = ["embed", "head", "loop", "twice", "penalized"]
    model = Parts(forward, **{name: linear() for name in names})
    model.head.weight = model.embed.weight

    def loss(net):
        return cost(net(data(), True) + net(data(), False)) + model.penalized.weight.norm()

    plan = plan_of(model, loss, tmp_path)
    assert "parameter embed.weight f32[8,8] alias=head.weight" in plan
    assert lines(plan, "shared") == [
        "tied uses=2 forwards=1 @embed.weight",
        "reused uses=2 forwards=1 @loop.weight",
        "uses=2 forwards=2 @twice.weight",
        "outside uses=2 forwards=1 @penalized.weight",
    ]
    assert "contributions=2 @twice.weight" in lines(plan, "complete")
    assert "contributions=1 @loop.weight" in lines(plan, "complete")


@pytest.mark.parametrize("reentrant", [None, True])
@on_ranks(1)
def test_the_models_collectives(rank, reentrant, tmp_path):
    gather = in_backward(lambda: dist.all_gather([torch.ones(1)], torch.ones(1)), at={0})
    plan = plan_of(Chain(2, reentrant), lambda net: cost(net(data(), None, gather)), tmp_path)
    assert re.findall(r"collective (\w+)", (tmp_path / "trace").read_text()) == ["allgather"]
    assert "contributions=1 @layers.1.weight" in lines(plan, "complete")
    assert "contributions=1 after=1 @layers.0.weight" in lines(plan, "complete")


@on_ranks(1)
def test_names_in_any_script_stay_text(rank, tmp_path):
    layers = nn.ModuleDict({'權重 "x" {#}': linear()})
    model = Parts(lambda m, x: next(iter(m.layers.values()))(x), layers=layers)
    plan = plan_of(model, lambda net: cost(net(data())), tmp_path)
    assert r'parameter "layers.權重 \22x\22 {#}.weight" f32[8,8]' in plan
    assert "權重" in PlannedDataParallel(model, plan=tmp_path / "plan").explain()


@on_ranks(1)
def test_a_long_chain_of_forwards_is_traced_as_a_short_one_is(rank, tmp_path):
    net, x = PlannedDataParallel(Chain(2)), data()
    for call in range(40):
        x = net(x, [1] if call else [0])
    cost(x).backward()
    net.save_trace(tmp_path / "trace")
    trace = (tmp_path / "trace").read_text()
    assert [trace.count(f"reach @layers.{layer}.weight") for layer in range(2)] == [40, 39]
