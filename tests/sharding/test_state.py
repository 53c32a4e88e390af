"""Any one rank may read, save or load the whole of a sharded state."""

import collections
import copy
import gc
import io
import time
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.programs import run as run_program
from support.ranks import on_ranks
from support.sharding import adamw, assert_alike, assert_equal, assert_sharded, layers, pair


def trained(steps=2, **options):
    runs = pair(**options)
    for run in runs:
        run.train(steps)
    return runs


@on_ranks(5, device="cpu")
def test_each_rank_reads_all_while_the_others_train_on(rank):
    ours, stock = pair()
    wanted = []
    for _ in range(6):
        stock.train()
        wanted.append(copy.deepcopy(stock.optimizer.state_dict()["state"]))
    for step in range(6):
        ours.train()
        if step in (rank, 5):
            time.sleep(0.05)
            torch.testing.assert_close(
                ours.optimizer.state_dict()["state"], wanted[step], rtol=1e-3, atol=1e-7
            )
    assert_sharded(ours)


@on_ranks()
def test_a_save_is_in_host_memory_while_the_owner_waits_in_its_next_round(rank):
    ours, stock = trained()
    if rank == 0:
        time.sleep(0.3)
        for _ in range(16):  # The owner goes through all of torch's streams.
            saved = ours.optimizer.state_dict()["state"]
        assert all(tensor.is_cpu for entry in saved.values() for tensor in entry.values())
        assert_equal(saved, stock.optimizer.state_dict()["state"])
    ours.train()
    assert_sharded(ours)


@on_ranks()
def test_a_save_follows_the_step_of_an_owner_that_has_not_waited_for_its_device(rank):
    ours, stock = trained()
    stock.train(8)
    ours.train(8)
    if rank == 0:
        saved = ours.optimizer.state_dict()["state"]
        assert_equal(saved, stock.optimizer.state_dict()["state"])
    else:
        time.sleep(1)


@on_ranks()
def test_the_state_acts_as_a_whole_dictionary(rank):
    runs, seen = trained(), ([], [])
    for run, notes in zip(runs, seen, strict=True):
        state, parameters = run.optimizer.state, list(run.model.parameters())
        assert len(state) == 10 and list(state) == parameters and parameters[3] in state
        assert all(state[p]["exp_avg"].device == p.device for p in parameters)
        notes += [entry["exp_avg_sq"].clone() for entry in state.values()]
        torch._foreach_mul_([entry["exp_avg"] for entry in state.values()], 0.5)
        for entry in list(state.values()):
            entry["exp_avg"] = entry["exp_avg"] + 1
        del state[parameters[0]], state[parameters[2]]
        assert state.get(parameters[0]) is None and state.pop(parameters[2], 7) == 7
        notes += [entry["exp_avg"].clone() for entry in state.values()]
        run.train()
        file = io.BytesIO()
        torch.save(run.optimizer, file)
        assert b"gradplan" not in file.getvalue()
        twin = copy.deepcopy(run.optimizer)
        notes += [twin.state[p] for p in twin.param_groups[0]["params"]]
        run.optimizer.state.clear()
        assert not run.optimizer.state_dict()["state"]
        run.train()
    assert_equal(*seen)
    assert_sharded(runs[0])
    assert_alike(*runs)


@pytest.mark.parametrize("change", ["write", "clear", "load", "drop"])
@on_ranks(device="cpu")
def test_a_slow_save_gets_the_state_that_the_owner_has_since_changed(rank, change):
    ours, stock = trained()
    if rank == 1:
        if change == "write":
            for entry in ours.optimizer.state.values():
                entry["exp_avg"].zero_()
        elif change == "clear":
            ours.optimizer.state.clear()
        elif change == "load":
            ours.optimizer.load_state_dict(adamw(ours.model).state_dict())
        else:
            gone = weakref.ref(next(iter(ours.optimizer.state.entries.values()))["exp_avg"])
            del ours
            gc.collect()
            assert gone() is None
    dist.barrier()
    if rank == 0:
        assert_alike(ours, stock)
    dist.barrier()


@on_ranks()
def test_loading_keeps_only_a_share(rank):
    runs = ours, stock = trained()
    saved = copy.deepcopy(stock.optimizer.state_dict())
    for run in runs:
        run.train()
        run.optimizer.load_state_dict(copy.deepcopy(saved))
    assert_sharded(ours)
    assert_alike(*runs)
    for run in runs:
        run.train(2)
    assert_sharded(ours)
    assert_alike(*runs)


@on_ranks(device="cpu")
def test_a_state_that_the_script_sets_aside_stays_whole(rank):
    runs = trained()
    warnings.filterwarnings("ignore", ".*stays whole")
    for run in runs:
        earlier, run.optimizer.state = run.optimizer.state, collections.defaultdict(dict)
        run.train()
        run.optimizer.state = earlier
        run.train()
    assert_alike(*runs)


@on_ranks(device="cpu")
def test_a_step_before_any_round_and_a_layer_without_state(rank):
    runs = pair()
    for run in runs:
        for parameter in run.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        run.optimizer.step()
        run.train(2)
        run.optimizer.state.clear()
        run.optimizer.register_step_pre_hook(lambda *_, first=run.model[:4]: first.zero_grad())
        run.train()
        assert [int(entry["step"]) for entry in run.optimizer.state.values()] == [1] * 6
        run.train()
    assert runs[0].held() < 6
    assert_alike(*runs)


@on_ranks(device="cpu")
def test_a_saved_plan_shards_too(rank, tmp_path):
    ours, _ = trained()
    ours.net.save_plan(path := tmp_path / f"{rank}.plan")
    runs = trained(plan=path, make_model=layers)
    assert_sharded(runs[0])
    assert_alike(*runs)


def run_until_saved(folder, ending):
    script = Path(__file__).with_name("save_last.py")
    result = run_program("python", script, folder, ending)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_rank_0_saves_after_the_others_have_ended(tmp_path):
    assert "exit codes [0, 0, 0]" in run_until_saved(tmp_path, "end")
    assert len(torch.load(tmp_path / "state.pt")["state"]) == 10


def test_a_rank_that_is_killed_during_a_save_leaves_an_error_and_no_file(tmp_path):
    output = run_until_saved(tmp_path, "kill")
    assert "cannot read the state of AdamW that rank 2 owns" in output
    assert not (tmp_path / "state.pt").exists()


def test_ranks_that_fail_together_can_save_on_their_way_out(tmp_path):
    assert "exit codes [1, 1, 1]" in run_until_saved(tmp_path, "fail")
    assert len(torch.load(tmp_path / "state.pt")["state"]) == 10


def test_a_rank_that_ends_too_early_keeps_nobody_waiting(tmp_path):
    assert "exit codes [1, 1, 3]" in run_until_saved(tmp_path, "early")
