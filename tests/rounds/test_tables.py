"""Embedding tables whose dense part goes early, and whose touched rows go late."""

import pytest
import torch
import torch.distributed as dist

from support.models import WIDTH, cost, in_backward
from support.ranks import on_ranks
from support.reference import check_step
from support.tables import ROWS, wrap_split

TABLE_BYTES = ROWS * WIDTH * 4
CHAIN_BYTES = 2 * (WIDTH + 1) * WIDTH * 4


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("tied", [True, False])
@on_ranks(3)
def test_only_touched_rows_go_late(rank, tied, by_columns, tmp_path):
    def step(net, rank, index):
        # Row 0 is looked up on all ranks; 7 rows in all.
        ids = torch.tensor([0, *range(10 * rank + 1, 11 * rank + 2)])
        note = in_backward(lambda: sent_early.append(wrapper.counts().bytes), at={0})
        cost(net(ids, tied, note)).backward()

    sent_early = []
    wrapper, solo = wrap_split(tmp_path, tied, by_columns, strict=True)
    check_step(wrapper, solo, step, 0)
    dense_bytes = TABLE_BYTES if tied else 0
    assert sent_early[-1] >= dense_bytes
    assert wrapper.counts().bytes == dense_bytes + CHAIN_BYTES + ROWS + 7 * WIDTH * 4
    assert wrapper.module.table.weight.grad.layout == torch.strided


def accumulated(net, rank, tied):
    for _ in range(rank + 1):
        with net.no_sync():
            cost(net(torch.randint(ROWS, (5,)), tied)).backward()
    cost(net(torch.randint(ROWS, (2, 3 + rank)), tied)).backward()


def two_forwards(net, rank, tied):
    sum(cost(net(torch.randint(ROWS, (4,)), tied)) for _ in range(1 + rank)).backward()


def projection_differs(net, rank, tied):
    cost(net(torch.randint(ROWS, (4,)), rank == 0)).backward()


def lookup_skipped(net, rank, tied):
    cost(net(None if rank else torch.randint(ROWS, (4,)), tied)).backward()


def table_skipped(net, rank, tied):
    cost(net(None, False)).backward()


def weight_decay(net, rank, tied):
    decay = net.module.table.weight.square().mean()
    (decay + cost(net(torch.randint(ROWS, (4,)), tied))).backward()


def hooks_rewrite_it(net, rank, tied):
    def shift(parameter):
        parameter.grad.data[::7] += rank + 1

    weight = net.module.table.weight
    with weight.register_hook(lambda g: g * 2), weight.register_post_accumulate_grad_hook(shift):
        cost(net(torch.randint(ROWS, (4,)), tied)).backward()


def only_new_tokens_train(net, rank, tied):
    mask = (torch.arange(ROWS) >= ROWS - 2)[:, None]
    with net.module.table.weight.register_hook(lambda g: g * mask):
        cost(net(torch.randint(ROWS, (4,)), tied)).backward()


def retained_graph(net, rank, tied):
    output = net(torch.randint(ROWS, (4,)), tied)
    cost(output).backward(retain_graph=True)
    output.square().sum().backward()


def overflow(net, rank, tied):
    (cost(net(torch.randint(ROWS, (4,)), tied)) * (torch.nan if rank else 1)).backward()


def sparse_on_one_rank(net, rank, tied):
    net.module.table.sparse = rank == 1
    cost(net(torch.randint(ROWS, (4,)), rank == 0 and tied)).backward()
    net.module.table.sparse = False


STEPS = [accumulated, two_forwards, projection_differs, lookup_skipped, table_skipped]
STEPS += [only_new_tokens_train]
STEPS += [weight_decay, hooks_rewrite_it, retained_graph, overflow, sparse_on_one_rank]


@pytest.mark.parametrize(("cap_mb", "by_columns"), [(None, False), (0.01, False), (None, True)])
@pytest.mark.parametrize("tied", [True, False])
@on_ranks()
def test_the_mean_is_right_whatever_the_step_does(rank, tied, cap_mb, by_columns, tmp_path):
    for odd in STEPS:
        net, solo = wrap_split(tmp_path, tied, by_columns, bucket_cap_mb=cap_mb)
        for index in range(2):
            check_step(net, solo, lambda n, r, _, odd=odd: odd(n, r, tied), index, equal_nan=True)
        assert "send-rows" in (tmp_path / "plan").read_text()
        dist.barrier()


@pytest.mark.parametrize("tied", [True, False])
@on_ranks()
def test_zeroing_in_place_and_casting(rank, tied, tmp_path):
    def step(net, rank, index):
        accumulated(net, rank, tied)

    net, solo = wrap_split(tmp_path, tied)
    check_step(net, solo, step, 0)
    gradient = net.module.table.weight.grad
    for index in range(1, 3):
        check_step(net, solo, step, index, set_to_none=False)
        assert net.module.table.weight.grad is gradient
    for index in range(3):
        check_step(net.double(), solo.double(), step, index)


@on_ranks()
def test_a_table_whose_rows_all_change_late_goes_back_to_whole(rank, tmp_path):
    def step(net, rank, index):
        with net.module.table.weight.register_hook(lambda g: g * 0.1):
            cost(net(torch.randint(ROWS, (4,)), True)).backward()

    net, solo = wrap_split(tmp_path, tied=True)
    sent = [0]
    for index in range(6):
        check_step(net, solo, step, index)
        sent.append(net.counts().bytes)
    assert sent[1] > 1.9 * TABLE_BYTES
    assert sent[-1] - sent[-2] == TABLE_BYTES + CHAIN_BYTES
