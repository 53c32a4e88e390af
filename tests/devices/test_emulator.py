"""The emulated accelerator itself. Only ranks import it, since it changes a process for good."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from support.ranks import assert_same_on_all_ranks, from_all_ranks, on_ranks


def read_on_another_stream(repaired):
    main, side = torch.emu.current_stream(), torch.Stream("emu")
    x = torch.ones(8)
    if repaired:
        side.wait_stream(main)
    with side:
        x.sum()
    main.wait_stream(side)


def free_while_another_stream_reads(repaired):
    side = torch.Stream("emu")
    x = torch.ones(8)
    side.wait_stream(torch.emu.current_stream())
    with side:
        x.sum()
    if repaired:
        x.record_stream(side)
    del x
    torch.zeros(8)


def write_to_memory_that_may_be_in_use(repaired):
    main, side = torch.emu.current_stream(), torch.Stream("emu")
    torch.ones(8)
    x = torch.empty(8)
    if repaired:
        side.wait_stream(main)
    with side:
        x.zero_()
    main.wait_stream(side)


def write_before_the_deterministic_fill(repaired):
    main, side = torch.emu.current_stream(), torch.Stream("emu")
    torch.use_deterministic_algorithms(not repaired)
    side.wait_stream(main)
    x = torch.empty(8)
    with side:
        x.zero_()
    main.wait_stream(side)


def read_before_the_collective_ends(repaired):
    x = torch.ones(8)
    work = dist.all_reduce(x[:4], async_op=True)
    x[4:].add_(1)  # Other bytes of the same storage.
    if repaired:
        work.wait()
    x.sum()


def wait_on_the_wrong_stream(repaired):
    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    with torch.emu.stream(None if repaired else torch.Stream("emu")):
        work.wait()
    x.sum()


def overlap_two_communicators(repaired):
    group = None if repaired else dist.new_group()
    dist.all_reduce(torch.ones(8), async_op=True)
    dist.all_reduce(torch.ones(8), group=group)


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (read_on_another_stream, "race: sum"),
        (free_while_another_stream_reads, "reuse after free"),
        (write_to_memory_that_may_be_in_use, "does not follow its allocation"),
        (write_before_the_deterministic_fill, "does not follow empty"),
        (read_before_the_collective_ends, "does not follow allreduce"),
        (wait_on_the_wrong_stream, "does not follow allreduce"),
        (overlap_two_communicators, "communicators overlap"),
    ],
)
@on_ranks(1, device="emu")
def test_a_fault_is_found_and_its_repaired_twin_is_not(rank, fault, finding):
    import emulator

    fault(repaired=False)
    assert finding in "\n".join(emulator.take_findings())
    torch.emu.synchronize()
    fault(repaired=True)
    assert not emulator.take_findings()


@on_ranks(1, device="emu")
def test_syncs_are_counted(rank):
    import emulator

    x = torch.ones(3)
    mask, indices = x > 0, torch.arange(2)
    pinned = torch.empty(3, device="cpu", pin_memory=True)
    emulator.take_syncs()
    x[indices].sum()
    pinned.copy_(x, non_blocking=True)
    x.to("cpu", non_blocking=True).to("emu", non_blocking=True)
    dist.all_reduce(x)
    assert emulator.take_syncs() == {}

    for reason, sync in {
        "_local_scalar_dense": x[0].item,
        "nonzero": x.nonzero,
        "index": lambda: x[mask],
        "copy_": x.cpu,
        "stream": torch.emu.current_stream().synchronize,
        "event": torch.emu.current_stream().record_event().synchronize,
        "device": torch.emu.synchronize,
        "barrier": dist.barrier,
    }.items():
        sync()
        assert emulator.take_syncs() == {reason: 1}
    assert pinned.tolist() == [1, 1, 1]


@on_ranks(1, device="emu")
def test_a_sync_orders_all_streams_unless_it_is_a_check(rank):
    import emulator

    x = torch.ones(())
    emulator.take_syncs()
    with emulator.checking():
        x.item()
    with torch.Stream("emu"):
        x.neg()
    assert emulator.take_findings()
    assert not emulator.take_syncs()

    x.item()
    with torch.Stream("emu"):
        x.neg()
    assert not emulator.take_findings()


@on_ranks(1, device="emu")
def test_sleep_occupies_the_stream_and_not_the_host(rank):
    import emulator

    start, end = (torch.Event("emu", enable_timing=True) for _ in range(2))
    start.record()
    emulator.sleep(60)
    end.record()
    assert emulator.host_seconds() < 1
    assert not end.query()
    assert torch.Stream("emu").query()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)

    end.synchronize()
    assert emulator.host_seconds() > 60
    assert end.query()
    assert start.elapsed_time(end) == pytest.approx(60_000, abs=0.1)
    with pytest.raises(ValueError, match="cannot sleep"):
        emulator.sleep(-1)


@on_ranks(1, device="emu")
def test_speeds_set_the_time_of_a_kernel(rank):
    import emulator

    x = torch.ones(10, 10)
    torch.emu.synchronize()
    emulator.set_speeds(launch=0, flops=1000, memory=800)
    before = emulator.host_seconds()
    x.neg() @ x
    torch.emu.synchronize()
    assert emulator.host_seconds() - before == pytest.approx(1 + 2)


@on_ranks(1, device="emu")
def test_tensors_on_two_devices_do_not_mix(rank):
    for other in ("cpu", "emu:1"):
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2) + torch.ones(2, device=other)
    with pytest.raises(RuntimeError, match="needs dense tensors"):
        dist.all_reduce(torch.ones(4)[::2])


@on_ranks(device="emu")
def test_a_communicator_runs_its_collectives_in_order(rank):
    import emulator

    x = torch.ones(4)
    assert emulator.is_ordered_after_collectives()
    first, second = (dist.all_reduce(x, async_op=True) for _ in range(2))
    first.wait()
    assert not emulator.is_ordered_after_collectives()
    with torch.Stream("emu"):
        second.get_future().wait()
        assert emulator.is_ordered_after_collectives()
    assert not emulator.is_ordered_after_collectives()
    second.wait()
    assert emulator.is_ordered_after_collectives()
    assert x.tolist() == [4] * 4


@on_ranks(device="emu")
def test_collectives_move_data(rank):
    assert from_all_ranks(str(torch.ones(1).device)) == ["emu:0", "emu:1"]
    objects = [rank]
    dist.broadcast_object_list(objects, src=1, group=dist.new_group())
    assert objects == [1]
    gathered = torch.empty(2)
    dist.all_gather_into_tensor(gathered, torch.full((1,), float(rank)))
    assert gathered.tolist() == [0, 1]
    dist.barrier()


@on_ranks(device="emu")
def test_a_timeout_shows_when_the_host_needs_the_result(rank):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.2))
    if rank == 0:
        dist.all_reduce(x := torch.ones(1), group=group)
        with pytest.raises(RuntimeError, match="Timed out"):
            x.item()
    dist.barrier()


@on_ranks(device="emu")
def test_stock_ddp_trains(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 2))
    net = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(net.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("emu", torch.bfloat16):
            output = net(torch.randn(5, 4))
        assert output.dtype == torch.bfloat16
        output.sum().backward()
        optimizer.step()
    assert_same_on_all_ranks([*model.parameters(), *(p.grad for p in model.parameters())])
