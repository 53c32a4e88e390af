"""The ways to give a budget, to a live run and to a plan."""

import copy
import io
import json
import warnings

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import gradplan
from gradplan._models import Recipe
from gradplan._models.step import trace_step
from gradplan._planner import Schedule, Target
from support.budgets import KINDS, LOOSE, Block, Stack, count_recomputes, peak_of, tokens
from support.programs import output_of
from support.ranks import on_ranks


def recomputes_in_third_step(net, model):
    calls = count_recomputes(block.norm for block in model.blocks)
    for _ in range(3):
        calls.clear()
        net(tokens()).backward()
    return len(calls)


@on_ranks(1)
def test_each_way_to_write_a_size(rank):
    for size in 2**36, 6.4e10, "64GiB", "64 GB", "68719476736", "auto":
        model = Stack("reentrant")
        gradplan.set_memory_budget(model, size)
        assert recomputes_in_third_step(model, model) == 0
    for size in 0, -1, "", "lots", float("nan"), "1e400GiB", True, [1]:
        with pytest.raises((TypeError, ValueError), match="memory budget"):
            gradplan.PlannedDataParallel(Stack(None), memory_budget=size)
    with pytest.raises(ValueError, match="not a memory budget"):
        gradplan.patch(memory_budget="lots")


@on_ranks(1)
def test_it_belongs_to_one_model_and_can_be_removed(rank):
    model, other = Stack("reentrant"), Stack("reentrant")
    budget = gradplan.set_memory_budget(model, LOOSE)
    assert recomputes_in_third_step(model, model) == 0
    assert recomputes_in_third_step(other, other) == 6
    assert "6 of 6 segments" in budget.explain() and "blocks.{0..5}" in budget.explain()
    budget.remove()
    assert recomputes_in_third_step(model, model) == 6


@on_ranks(1, device="cpu")
def test_a_copy_has_a_budget_of_its_own(rank):
    model = Stack("added")
    gradplan.set_memory_budget(model, LOOSE)
    model(tokens()).backward()
    assert not any("forward" in vars(block) for block in model.blocks)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    wrapper = gradplan.PlannedDataParallel(Stack("added"), memory_budget=LOOSE)
    for net in copy.deepcopy(model), torch.load(file, weights_only=False), copy.deepcopy(wrapper):
        calls = count_recomputes(b.norm for b in getattr(net, "module", net).blocks)
        for _ in range(3):
            net(tokens()).backward()
        assert len(calls) == 6


@on_ranks()
def test_patch_passes_it_on(rank):
    with gradplan.patch(memory_budget=LOOSE):
        net = DistributedDataParallel(Stack("reentrant"))
    assert recomputes_in_third_step(net, net.module) == 0


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1, device="cpu")
def test_a_compiled_model_still_trains(rank, kind):
    warnings.simplefilter("ignore")
    model = Stack(kind, [Block(), Block()]).eval()
    twin, batch = copy.deepcopy(model), tokens()
    twin(batch).backward()
    inside = gradplan.PlannedDataParallel(
        torch.compile(model, backend="eager"), memory_budget=LOOSE
    )
    outside = gradplan.PlannedDataParallel(copy.deepcopy(model), memory_budget=LOOSE)
    for net in inside, torch.compile(outside, backend="eager"):
        for _ in range(3):
            net.zero_grad()
            net(batch).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (net, twin)))


def test_gradplan_run_passes_it_on(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "blocks = [torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(3)]\n"
        "net = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*blocks))\n"
        "for _ in range(2):\n"
        "    net(torch.ones(2)).sum().backward()\n"
        "print(net.explain())\n"
    )
    words = output_of(
        "gradplan", "run", "--standalone", "--memory-budget=1GiB", tmp_path / "train.py"
    )
    assert "budget of 1.0 GiB spares the recompute of 3 of 3 segments" in words


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1, device="cpu")
def test_a_plan_predicts_what_a_live_run_keeps(rank, kind):
    def plan(budget):
        with torch.device("meta"):
            model, batch = Stack(kind), tokens(128)
        graph = trace_step(model, lambda: model(batch), Recipe("cpu", memory_budget=str(budget)))
        target = Target(ranks=1, optimizer="none", memory_budget=str(budget))
        return json.loads(Schedule.plan(graph, target).json())

    def run():
        net = gradplan.PlannedDataParallel(Stack(kind), memory_budget=budget)
        calls = count_recomputes(block.norm for block in net.module.blocks)
        for _ in range(4):
            calls.clear()
            net.zero_grad()
            net(tokens(128)).backward()
        recomputes.append(len(calls))

    frugal, recomputes = plan(1), []
    assert not frugal["budget"]["met"]
    assert frugal["budget"]["least_bytes"] == frugal["memory"]["peak_bytes"]
    budget = frugal["budget"]["least_bytes"] + int(3.5 * frugal["segments"][0]["saved_bytes"])
    report = plan(budget)
    assert report["speed"]["step_us"] < frugal["speed"]["step_us"]
    assert frugal["memory"]["peak_bytes"] < report["memory"]["peak_bytes"] <= budget
    assert peak_of(run) <= budget
    assert recomputes == [sum(not c["keeps_activations"] for c in report["budget"]["choices"])]


def test_a_plan_names_a_segment_that_changes_buffers():
    with torch.device("meta"):
        model, batch = Stack("non-reentrant"), tokens()
        model.blocks[1].drop = torch.nn.BatchNorm1d(24)
    graph = trace_step(model, lambda: model(batch), Recipe(memory_budget="auto"))
    schedule = Schedule.plan(graph, Target(memory_budget="auto"))
    choices = json.loads(Schedule.open(schedule.text()).json())["budget"]["choices"]
    recomputed = [(c["module"], c["reason"]) for c in choices if not c["keeps_activations"]]
    assert recomputed == [("blocks.1", "changes-state")]
