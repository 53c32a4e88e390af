"""A rank or a link fails. Every survivor stops, and says where and with whom."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from gradplan import PlannedDataParallel
from support.models import Chain, cost, data, in_backward, plain_step
from support.mortal_ranks import die, last_words_of_survivors
from support.programs import ROOT, free_port, output_of
from support.ranks import on_ranks
from support.reference import TINY_MB, check_step, wrap_with_twin
from tools.bench import link

TRAINER = "-m", "support.faulty_trainer"
LOST = r"gradplan: round 3, bucket \d+ \('layers\.\d\.\w+'[^)]*\): lost contact with rank {},"


@contextlib.contextmanager
def started(count, folder, fault, timeout, prefixes=None, **settings):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(count), "TIMEOUT": str(timeout)} | settings
    ranks = [
        subprocess.Popen(
            [*(prefixes[rank] if prefixes else []), sys.executable, *TRAINER, folder, fault],
            cwd=ROOT / "tests",
            env=os.environ | shared | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        for rank in range(count)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


def last_words(rank):
    """The wait is far shorter than a long timeout of the group, and far longer than a short one."""
    errors = rank.communicate(timeout=100)[1]
    assert rank.returncode != 0
    return errors


@pytest.mark.parametrize(("fault", "timeout"), [("killed", 600), ("stopped", 5)])
def test_a_rank_that_is_lost_in_backward_is_named_by_the_others(fault, timeout, tmp_path):
    with started(3, tmp_path, fault, timeout) as ranks:
        errors = {rank: last_words(ranks[rank]) for rank in (0, 2)}
    assert re.search(LOST.format(1), errors[0]), errors[0]
    assert re.search(LOST.format(1), errors[2]), errors[2]


def die_in_backward(rank, busy):
    net = PlannedDataParallel(Chain(), bucket_cap_mb=TINY_MB)
    for index in range(2):
        plain_step(net, rank, index)
    dist.barrier()
    if rank in busy:
        time.sleep(4)  # For longer than a rank is given to answer.
    cost(net(data(), after_layer=in_backward(die, at={2} if rank == 1 else ()))).backward()


@pytest.mark.on_ranks(None)
@pytest.mark.parametrize(
    ("count", "busy"), [(8, []), (6, []), (8, [0, 3, 5])], ids=["eight", "six", "busy peers"]
)
def test_only_the_dead_rank_is_named(count, busy):
    for rank, error in last_words_of_survivors(die_in_backward, count, busy=busy).items():
        assert re.search(r"gradplan: round 3, .*: lost contact with rank 1,", error), (rank, error)


def die_before_wrapping(rank, victim, earlier_wraps):
    earlier = [PlannedDataParallel(Chain()) for _ in range(earlier_wraps)]
    for net in earlier:
        plain_step(net, rank, 0)
    dist.barrier()
    if rank == victim:
        die()
    PlannedDataParallel(Chain())


# Only Gloo tells the first all-reduce that a rank has gone. Under NCCL, DDP waits as well.
@pytest.mark.on_ranks("cpu")
@pytest.mark.parametrize(("victim", "earlier_wraps"), [(0, 0), (2, 0), (1, 1)])
def test_a_rank_that_dies_before_wrapping_is_not_waited_for(victim, earlier_wraps):
    options = {"victim": victim, "earlier_wraps": earlier_wraps}
    for error in last_words_of_survivors(die_before_wrapping, 3, **options).values():
        assert "in die_before_wrapping\n    PlannedDataParallel(Chain())" in error, error


def die_before_an_unwrapped_pass(rank, through_inner_module):
    net = PlannedDataParallel(Chain())
    loss = cost(net(data()))
    loss.backward(retain_graph=True)
    dist.barrier()
    if rank == 1:
        die()
    (cost(net.module(data())) if through_inner_module else loss).backward()


@pytest.mark.on_ranks(None)
@pytest.mark.parametrize(("count", "inner"), [(2, False), (5, False), (3, True)])
def test_a_rank_that_dies_before_a_second_backward_is_not_waited_for(count, inner):
    errors = last_words_of_survivors(
        die_before_an_unwrapped_pass, count, through_inner_module=inner
    )
    for error in errors.values():
        assert re.search(r"gradplan: round 2, .*: lost contact with rank 1,", error), error


def test_a_cut_link_stops_both_ends(tmp_path):
    with link.namespaces() as names:
        if names is None:
            pytest.skip("network namespaces need root")
        prefixes = [["ip", "netns", "exec", name] for name in names]
        settings = {"MASTER_ADDR": "10.0.0.1", "GLOO_SOCKET_IFNAME": link.INTERFACE}
        with started(2, tmp_path, "cut", 5, prefixes, **settings) as ranks:
            for other, errors in zip([1, 0], map(last_words, ranks), strict=True):
                assert re.search(LOST.format(other), errors), errors


def test_ctrl_c_on_one_rank_stops_the_other(tmp_path):
    with started(2, tmp_path, "interrupted", 600) as ranks:
        assert "round 3: backward threw on rank 1, but not on all" in last_words(ranks[0])
        assert "KeyboardInterrupt" in last_words(ranks[1])


def test_ctrl_c_ends_a_wait_for_a_stopped_rank(tmp_path):
    with started(2, tmp_path, "stopped", 600) as ranks:
        os.waitpid(ranks[1].pid, os.WUNTRACED)
        time.sleep(1)  # Until rank 0 is waiting. If it is not yet, Python takes the signal itself.
        ranks[0].send_signal(signal.SIGINT)
        assert any("KeyboardInterrupt" in line for line in ranks[0].stderr)


@on_ranks(device="cpu")
def test_a_rank_that_survives_an_interrupted_wait_is_not_waited_for(rank, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    def wait_for(name):
        while not (tmp_path / name).exists():
            time.sleep(0.05)

    net, solo = wrap_with_twin(Chain())
    check_step(net, solo, plain_step, 0)
    if rank == 0:
        signal.signal(signal.SIGALRM, interrupt)
        loss = cost(net(data(), after_layer=in_backward(lambda: signal.alarm(2), at={0})))
        with pytest.raises(KeyboardInterrupt):
            loss.backward()
        (tmp_path / "interrupted").touch()
        wait_for("told")
    else:
        wait_for("interrupted")
        with pytest.raises(RuntimeError, match=r"lost contact with rank 0.*has given up"):
            for index in range(2):
                plain_step(net, rank, index)
        (tmp_path / "told").touch()


def test_a_restart_by_torchruns_agent_resumes(tmp_path, monkeypatch):
    # Or init_process_group could find the first attempt's addresses in the agent's store.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    results = []
    for fault in "none", "killed":
        (folder := tmp_path / fault).mkdir()
        launch = "--standalone", "--nproc-per-node=2", "--max-restarts=1"
        output_of("torchrun", *launch, *TRAINER, folder, fault, cwd=ROOT / "tests")
        results.append(torch.load(folder / "saved.pt"))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on_ranks()
def test_a_rank_that_takes_another_batch_after_a_nan_only_gets_a_warning(rank):
    net, solo = wrap_with_twin(Chain())
    check_step(net, solo, plain_step, 0)
    if rank == 1:
        net(data() * torch.nan)
    with pytest.warns(UserWarning, match="only rank 1 ran a forward"):
        check_step(net, solo, plain_step, 1)
    check_step(net, solo, plain_step, 2)


@on_ranks()
def test_a_backward_skipped_on_all_ranks_is_fine(rank):
    warnings.simplefilter("error")
    net, solo = wrap_with_twin(Chain())
    for index in range(3):
        net(data() * (torch.nan if rank == index else 1))
        if rank == 1:
            x = data()
            torch.autograd.grad(cost(net(x)), x)
        check_step(net, solo, plain_step, index)


@on_ranks(timeout=4)
def test_a_skipped_backward_warns_and_explains_the_later_failure(rank):
    net, solo = wrap_with_twin(Chain())
    check_step(net, solo, plain_step, 0)
    if rank == 1:
        net(data())
    suspicion = "Before round 2, only rank 1 ran a forward"
    with pytest.warns(UserWarning, match=suspicion):
        check_step(net, solo, plain_step, 1)
    if rank == 0:
        with pytest.raises(RuntimeError, match=f"(?s){LOST.format(1)}.*{suspicion}"):
            plain_step(net, rank, 2)


@on_ranks(timeout=4)
def test_uneven_inputs_without_join_raise_at_the_timeout(rank):
    net, solo = wrap_with_twin(Chain())
    for index in range(2):
        check_step(net, solo, plain_step, index)
    if rank == 0:
        with pytest.raises(RuntimeError, match=LOST.format(1)):
            plain_step(net, rank, 2)


@on_ranks(timeout=3)
def test_a_timeout_that_is_raised_after_wrapping_holds(rank):
    net, solo = wrap_with_twin(Chain())
    dist.group.WORLD.set_timeout(timedelta(seconds=60))
    time.sleep(4 * rank)
    check_step(net, solo, plain_step, 0)


@on_ranks()
def test_a_communication_hook_on_one_rank_raises_on_all(rank):
    net = PlannedDataParallel(Chain())
    if rank == 1:
        net.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(RuntimeError, match="no communication hook, but rank 1 has compression"):
        plain_step(net, rank, 0)


@on_ranks()
def test_ranks_with_different_plans_all_raise(rank, tmp_path):
    for cap in 0.0005, 1:
        net = PlannedDataParallel(Chain(), bucket_cap_mb=cap)
        plain_step(net, rank, 0)
        net.save_plan(tmp_path / str(cap))
    dist.barrier()
    with pytest.raises(RuntimeError, match=r"the ranks differ: rank 0 has .* but rank 1 has"):
        PlannedDataParallel(Chain(), plan=tmp_path / ["0.0005", "1"][rank])
