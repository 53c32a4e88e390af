"""Sharded steps give stock DDP's weights and state. What cannot be sharded stays whole."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer

from support.ranks import on_ranks
from support.sharding import adamw, assert_alike, assert_equal, assert_sharded, layers, pair


def matrices(model):
    return [p for p in model.parameters() if p.dim() == 2]


def in_groups(model):
    biases = [p for p in model.parameters() if p.dim() == 1]
    groups = [{"params": matrices(model)}, {"params": biases, "weight_decay": 0, "lr": 0.1}]
    return optim.AdamW(groups, lr=0.01, amsgrad=True)


def eight_bit(model):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(model.parameters(), lr=0.01)


class Counting(optim.AdamW):
    """torch runs the hooks again for the step inside."""

    def step(self, closure=None):
        self.calls = getattr(self, "calls", 0) + 1
        return super().step(closure)


def subclass(model):
    adamw(model)  # Its class's step is hooked only once there has been an instance.
    return Counting(model.parameters(), lr=0.01)


SHARDABLE = {
    "groups": in_groups,
    "subclass": subclass,
    "fused": lambda m: optim.AdamW(m.parameters(), lr=0.01, fused=True),
    "foreach": lambda m: optim.NAdam(m.parameters(), foreach=True),
    "momentum": lambda m: optim.SGD(m.parameters(), lr=0.1, momentum=0.9, nesterov=True),
    "adagrad": lambda m: optim.Adagrad(m.parameters(), initial_accumulator_value=0.1),
    "adafactor": lambda m: optim.Adafactor(m.parameters()),
    "muon": lambda m: optim.Muon(matrices(m)),
}


def train_with_schedule_and_clipping(make_optimizer):
    runs = pair(make_optimizer)
    for run in runs:
        schedule = optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: step / 3)
        for _ in range(4):
            run.backward()
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)
            run.optimizer.step()
            schedule.step()
    assert_sharded(runs[0])
    assert_alike(*runs)
    assert_equal(*([p.grad is None for p in run.model.parameters()] for run in runs))
    return runs


@on_ranks()
def test_optimizers_with_a_schedule_and_clipping(rank):
    for name, make_optimizer in SHARDABLE.items():
        ours, _ = train_with_schedule_and_clipping(make_optimizer)
        assert "stays whole" not in ours.net.explain(), name
    assert "shard" in ours.net.explain()


@on_ranks(device="cpu")
def test_eight_bit_adam_saves_and_loads(rank):
    runs = ours, stock = pair(eight_bit)
    for run in runs:
        run.train(3)
    assert_sharded(ours)
    saved = copy.deepcopy(ours.optimizer.state_dict())
    assert_equal(saved["state"], stock.optimizer.state_dict()["state"])
    for run in runs:
        run.train()
        run.optimizer.load_state_dict(copy.deepcopy(saved))
        run.train(2)
    assert_sharded(ours)
    assert_alike(*runs)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(device="cpu")
def test_a_grad_scaler_that_skips_steps(rank, fused):
    runs = pair(lambda m: optim.AdamW(m.parameters(), fused=fused))
    for run in runs:
        scaler = torch.amp.GradScaler("cpu")
        for step in range(5):
            torch.manual_seed(10 * step + rank)
            run.optimizer.zero_grad()
            loss = run.net(torch.randn(4, 64)).square().mean()
            scaler.scale(loss * (torch.inf if (step, rank) in ((0, 0), (2, 1)) else 1)).backward()
            scaler.step(run.optimizer)
            scaler.update()
    assert_sharded(runs[0])
    assert_alike(*runs)
    assert_equal(*([p.grad for p in run.model.parameters()] for run in runs))
    assert_equal(*([p._version > 1 for p in run.model.parameters()] for run in runs))


@on_ranks()
def test_hooks_and_closures_see_all_gradients_and_the_new_weights(rank):
    runs, seen = pair(), ([], [])
    for run, notes in zip(runs, seen, strict=True):

        def note(*_, model=run.model, notes=notes):
            notes += [t.clone() for p in model.parameters() for t in (p.detach(), p.grad)]

        run.train()
        run.optimizer.register_step_pre_hook(note)
        run.optimizer.register_step_post_hook(note)
        notes += [run.optimizer.step(run.backward), run.optimizer.step(closure=run.backward)]
    assert_equal(*seen)
    assert_sharded(runs[0])
    assert_alike(*runs)


@on_ranks(device="cpu")
def test_parameters_that_join_later_or_are_not_the_wrappers(rank):
    runs = pair(lambda m: adamw(m[2:]))
    for run in runs:
        run.model[2].requires_grad_(False)
        run.scale = nn.Parameter(torch.tensor(1.0 + rank))
        run.optimizer.add_param_group({"params": [run.scale]})
        run.model[2].requires_grad_(True)
        run.train(2)
        run.optimizer.add_param_group({"params": run.model[0].parameters(), "lr": 0.1})
        for _ in range(2):
            run.backward()
            run.scale.grad = run.scale.detach().clone()
            run.optimizer.step()
    assert_equal(*(run.scale for run in runs))
    assert_alike(*runs)
    assert runs[0].held() <= 7


class GlobalNorm(optim.AdamW):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 5)
        return super().step(closure)


class Noisy(optim.AdamW):
    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p.add_(torch.randn_like(p), alpha=1e-3)
        return super().step(closure)


class Careful(optim.AdamW):
    def step(self, closure=None):
        gradients = [p.grad for p in self.param_groups[0]["params"] if p.grad is not None]
        return super().step(closure) if all(g.isfinite().all() for g in gradients) else None


class Tidy(optim.AdamW):
    def step(self, closure=None):
        super().step(closure)
        self.zero_grad()


class Talkative(optim.AdamW):
    def step(self, closure=None):
        dist.all_reduce(torch.ones(1))
        return super().step(closure)


def with_schedule_inside(model):
    optimizer = Counting(model.parameters())
    optimizer.schedule = iter(range(10))
    return optimizer


def with_a_wrapper(model):
    optimizer = adamw(model)
    model.lookahead = {"state": optimizer.state}
    return optimizer


@on_ranks(device="cpu")
def test_what_couples_parameters_stays_whole(rank):
    for name, make_optimizer, why in [
        ("LBFGS", lambda m: optim.LBFGS(m.parameters(), max_iter=3), "may couple"),
        ("GlobalNorm", lambda m: GlobalNorm(m.parameters()), "changes the gradients"),
        ("Noisy", lambda m: Noisy(m.parameters()), "or on chance"),
        ("Careful", lambda m: Careful(m.parameters()), "depends on the others"),
        ("Tidy", lambda m: Tidy(m.parameters()), "changes the gradients"),
        ("Talkative", lambda m: Talkative(m.parameters()), "collectives of its own"),
        ("Counting", with_schedule_inside, "a trial might change"),
        ("AdamW", with_a_wrapper, "holds its dictionary"),
        ("Counting", subclass, "is not known to treat"),
        ("SGD", lambda m: optim.SGD(m.parameters()), "it has none"),
    ]:
        warnings.filterwarnings("ignore", ".*stays whole")
        is_asked_for = None if name == "LBFGS" or "known" in why else True
        runs = pair(make_optimizer, memory_budget=1, shard_optimizer=is_asked_for)
        for run in runs:
            for _ in range(3):

                def mean_loss(run=run):
                    loss = run.backward().detach()
                    dist.all_reduce(loss)
                    return loss

                if name == "LBFGS":
                    run.optimizer.step(mean_loss)
                else:
                    run.train()
        assert_equal(*(run.model.state_dict() for run in runs))
        (line,) = (line for line in runs[0].net.explain().splitlines() if "stays whole" in line)
        assert name in line and why in line, line


@on_ranks(device="cpu")
def test_torchs_own_sharded_optimizer_is_left_alone(rank):
    runs = pair(lambda m: ZeroRedundancyOptimizer(m.parameters(), optim.AdamW), memory_budget=1)
    for run in runs:
        run.train(3)
    assert_equal(*(run.model.state_dict() for run in runs))


@on_ranks(device="cpu")
def test_an_optimizer_on_one_rank_stays_whole(rank):
    runs = pair(lambda m: adamw(m) if rank == 0 else optim.SGD([torch.ones(1)]), memory_budget=1)
    for run in runs:
        for _ in range(3):
            run.model.zero_grad()
            run.backward()
            if rank == 0:
                run.optimizer.step()
            for p in run.model.parameters():
                dist.broadcast(p.detach(), 0)
    assert_alike(*runs)
    assert rank > 0 or "AdamW stays whole, since not every rank steps it" in runs[0].net.explain()


def skip_a_step(run, rank):
    run.backward()
    if rank != 1:
        run.optimizer.step()


def change_the_rate(run, rank):
    run.optimizer.param_groups[0]["lr"] = 0.01 * (1 + rank)


def step_locally(run, rank):
    with run.net.no_sync():
        run.train()


def load_on_one_rank(run, rank):
    saved = copy.deepcopy(run.optimizer.state_dict())
    run.train()
    if rank == 1:
        run.optimizer.load_state_dict(saved)


def run_out_of_inputs(run, rank):
    with run.net.join():
        run.train(rank)
    run.steps = 50


@on_ranks(device="cpu")
def test_ranks_that_step_differently_get_what_they_would_under_ddp(rank):
    for deviate in skip_a_step, change_the_rate, step_locally, load_on_one_rank, run_out_of_inputs:
        runs = pair()
        for run in runs:
            run.train(2)
            warns = (
                pytest.warns(match="stays whole") if run is runs[0] else contextlib.nullcontext()
            )
            with warns:
                deviate(run, rank)
                run.train(2)
            dist.barrier()
        assert_alike(*runs)
        assert runs[0].held() == 10


@on_ranks(device="cpu")
def test_a_step_that_raises_loses_nothing(rank):
    class Failing(optim.AdamW):
        def step(self, closure=None):
            if self.defaults.pop("fails", False):
                raise FloatingPointError
            return super().step(closure)

    runs = pair(lambda m: Failing(m.parameters()))
    warnings.filterwarnings("ignore", ".*no round had averaged")
    for retries in False, True:
        for run in runs:
            run.train()
            run.backward()
            run.optimizer.defaults["fails"] = True
            with pytest.raises(FloatingPointError):
                run.optimizer.step()
            assert len(run.optimizer.state_dict()["state"]) == 10
            if retries:
                run.optimizer.step()
            run.train()
        assert retries or runs[0].held() < 10
        assert_alike(*runs)


@on_ranks(device="cpu")
def test_a_compiled_step_and_a_new_wrapper(rank):
    runs = pair()
    for run in runs:
        run.train()
        step = torch.compile(run.optimizer.step, backend="eager")
        run.net = type(run.net)(run.model)
        for _ in range(2):
            run.backward()
            step()
    assert_sharded(runs[0])
    torch.testing.assert_close(*(run.model.state_dict() for run in runs))


@on_ranks(device="cpu")
def test_the_user_chooses(rank):
    for options, is_sharded in [
        ({"memory_budget": 1}, True),
        ({"memory_budget": 1, "shard_optimizer": False}, False),
        ({"memory_budget": "64GiB"}, False),
        ({"memory_budget": "64GiB", "shard_optimizer": True}, True),
    ]:
        ours, stock = pair(**options)
        ours.train(3)
        stock.train(3)
        assert_alike(ours, stock)
        assert (ours.held() < 10) == is_sharded
        assert bool(ours.optimizer._optimizer_step_pre_hooks) == is_sharded
    with pytest.raises(TypeError, match="True, False or None"):
        pair(make_model=layers, shard_optimizer="no")
