"""Steps that use several streams or communicators. On the emulator, any race fails the test."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradplan import PlannedDataParallel
from support.devices import ACCELERATOR
from support.models import WIDTH, Chain, Parts, cost, data, in_backward, plain_step
from support.programs import gradplan_opt
from support.ranks import on_ranks
from support.reference import TINY_MB, Solo, check_step, mean_gradients, run_step, wrap_with_twin
from support.tables import ROWS, plan_to_split

both_ways = pytest.mark.parametrize("as_view", [False, True])


@contextlib.contextmanager
def beside(side):
    """Runs the block on `side`, in order with the current stream, as a careful trainer does."""
    main = torch.accelerator.current_stream()
    side.wait_stream(main)
    with side:
        yield
    main.wait_stream(side)


class TwoTowers(Chain):
    """Each half of the layers is made and run on its own stream, so backward runs both at once."""

    def forward(self, x, side, again=None):
        """Layer `again` also runs before the others, so its backward comes after theirs."""
        main = torch.accelerator.current_stream()
        side.wait_stream(main)
        x.record_stream(side)
        routes = [[0, 1, 2], [3, 4, 5]] if again is None else [[again], [0, 1, 2], [3, 4, 5]]
        outputs = []
        for route in routes:
            with side if route[0] >= 3 else main:
                outputs.append(super().forward(x.detach().requires_grad_(), route))
        main.wait_stream(side)
        for output in outputs:
            output.record_stream(main)
        return functools.reduce(torch.mul, outputs)


def wrap_towers(side, reentrant, **options):
    """An accumulator keeps the stream that it was made on, so these are made on `side`."""
    model = TwoTowers(reentrant=reentrant)
    with beside(side):
        nodes = [torch.autograd.graph.get_gradient_edge(p) for p in model.layers[3:].parameters()]
    net, solo = wrap_with_twin(model, **options)
    del nodes
    return net, solo


def plan_pairs(side, folder):
    """Two layers to a bucket, whatever the times. Layers 3 and 2 then share one, across streams."""
    tracer, _ = wrap_towers(side, True)
    cost(tracer(data(), side)).backward()
    if dist.get_rank() == 0:
        tracer.save_trace(folder / "trace")
        cap = f"--bucket-cap-bytes={2 * (WIDTH + 1) * WIDTH * 4}"
        gradplan_opt(folder / "trace", cap, "--link-latency=60000000", "-o", folder / "plan")
    dist.barrier()
    return folder / "plan"


@both_ways
@pytest.mark.parametrize("cap_mb", [TINY_MB, None])
@on_ranks(device=ACCELERATOR)
def test_a_bucket_holds_gradients_of_two_streams(rank, cap_mb, as_view):
    def step(net, rank, index):
        cost(net(data(), side)).backward()

    side = torch.Stream()
    net, solo = wrap_towers(side, None, bucket_cap_mb=cap_mb, gradient_as_bucket_view=as_view)
    for index in range(8):
        check_step(net, solo, step, index, set_to_none=index % 3 > 0)
    assert net.counts().buckets_overlapped > 0


@both_ways
@pytest.mark.parametrize("late", [2, 3])
@on_ranks(device=ACCELERATOR)
def test_a_late_contribution_on_another_stream_than_packed_it(rank, late, as_view, tmp_path):
    def step(net, rank, index):
        cost(net(data(), side, late if index == 2 else None)).backward()

    side = torch.Stream()
    plan = plan_pairs(side, tmp_path)
    net, solo = wrap_towers(side, True, plan=plan, gradient_as_bucket_view=as_view)
    for index in range(4):
        check_step(net, solo, step, index)
    assert net.counts().repairs == 1


@both_ways
@on_ranks(device=ACCELERATOR)
def test_each_step_runs_on_another_stream(rank, as_view):
    def step(net, rank, index):
        with beside(streams[index % 3]):
            cost(net(data(), [5, *range(6)] if index == 4 else None)).backward()

    streams = [torch.Stream() for _ in range(3)]
    net, solo = wrap_with_twin(Chain(reentrant=True), gradient_as_bucket_view=as_view)
    for index in range(8):
        check_step(net, solo, step, index)


@pytest.mark.parametrize("forwards", [1, 2])
@on_ranks(device=ACCELERATOR)
def test_a_split_table_is_used_on_two_streams(rank, forwards, tmp_path):
    def two_heads(m, ids):
        hidden = m.chain(m.table(ids))
        main = torch.accelerator.current_stream()
        side.wait_stream(main)
        hidden.record_stream(side)
        left = hidden @ m.table.weight.T
        with side:
            # Detached, or the engine's own wait for its gradient would order the two.
            right = hidden.detach().cos() @ m.table.weight.T
        main.wait_stream(side)
        right.record_stream(main)
        return (left + right) / ROWS

    def step(net, rank, index):
        sum(cost(net(torch.randint(ROWS, (4,)))) for _ in range(forwards)).backward()

    side = torch.Stream()
    model = Parts(two_heads, table=nn.Embedding(ROWS, WIDTH), chain=Chain(2))
    net, solo = wrap_with_twin(model, plan=plan_to_split(model, step, tmp_path), bucket_cap_mb=None)
    for index in range(3):
        check_step(net, solo, step, index)
    assert net.counts().repairs == 0


@on_ranks(device=ACCELERATOR)
def test_gradients_are_read_on_a_side_stream_after_zero_grad(rank):
    side = torch.Stream()
    net, solo = wrap_with_twin(Chain())
    copies = []
    for index in range(5):
        run_step(plain_step, net, rank, index)
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            copies.append([parameter.grad.clone() for parameter in net.parameters()])
        for parameter in net.parameters():
            parameter.grad.record_stream(side)
        net.zero_grad()
    torch.accelerator.synchronize()
    for index, gradients in enumerate(copies):
        torch.testing.assert_close(gradients, mean_gradients(solo, plain_step, index))


@pytest.mark.parametrize("waits_at_once", [False, True])
@on_ranks(device=ACCELERATOR)
def test_the_models_collectives_on_another_communicator(rank, waits_at_once):
    def collective():
        works.append(dist.all_reduce(torch.ones(3), group=group, async_op=not waits_at_once))

    def step(net, rank, index):
        cost(net(data(), None, in_backward(collective, at={1, 4}))).backward()
        for work in filter(None, works):
            work.wait()

    works, group = [], dist.new_group()
    net, solo = wrap_with_twin(Chain(reentrant=True))
    for index in range(8):
        check_step(net, solo, step, index)
    assert net.counts().buckets_overlapped > 0


@on_ranks(device=ACCELERATOR)
def test_the_fence_does_not_free_the_input_of_a_collective_from_another_stream(rank):
    def gather():
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            output = torch.empty(2 * 16)
            works.append(dist.all_gather_into_tensor(output, torch.ones(16), group, async_op=True))
            outputs.append(output)

    def scribble():
        with side:
            torch.zeros(16)

    def after_layer(index, x):
        return in_backward(scribble, at={0})(index, in_backward(gather, at={5})(index, x))

    def step(net, rank, index):
        cost(net(data(), None, after_layer)).backward()
        with beside(side):
            works.pop().wait()

    works, outputs, side, group = [], [], torch.Stream(), dist.new_group()
    net, solo = wrap_with_twin(Chain())
    for index in range(3):
        check_step(net, solo, step, index)
    torch.accelerator.synchronize()
    assert net.counts().buckets_overlapped > 0
    assert all(output.eq(1).all() for output in outputs)


@on_ranks(device=ACCELERATOR)
def test_two_wrappers_on_two_communicators(rank):
    model = Parts(lambda m, x: m.second(m.first(x)), first=Chain(4), second=Chain(4))
    wrappers = [
        PlannedDataParallel(half, process_group=group, bucket_cap_mb=TINY_MB)
        for half, group in [(model.first, None), (model.second, dist.new_group())]
    ]
    solo = Solo(copy.deepcopy(model))
    model.first, model.second = wrappers
    for index in range(3):
        check_step(Solo(model), solo, plain_step, index)


@on_ranks(device=ACCELERATOR)
def test_a_collective_on_another_communicator_follows_an_abandoned_round(rank):
    group = dist.new_group()
    net, solo = wrap_with_twin(Chain())
    check_step(net, solo, plain_step, 0)
    with pytest.raises(ZeroDivisionError):
        cost(net(data(), after_layer=in_backward(lambda: 1 / 0, at={1}))).backward()
    dist.all_reduce(torch.ones(3), group=group)
    check_step(net, solo, plain_step, 1)


@pytest.mark.parametrize(("where", "is_fenced"), [("ours", False), ("cpu", False), ("other", True)])
@on_ranks(device="emu")
def test_backward_waits_for_buckets_only_before_another_communicator(rank, where, is_fenced):
    import emulator

    def collective():
        ones = torch.ones(3, device="cpu" if where == "cpu" else "emu")
        before.record()
        works.append(dist.all_reduce(ones, group=groups[where], async_op=True))
        after.record()

    groups = {"ours": None, "cpu": dist.new_group(backend="gloo"), "other": dist.new_group()}
    before, after = (torch.Event("emu", enable_timing=True) for _ in range(2))
    works = []
    net, _ = wrap_with_twin(Chain())
    emulator.set_speeds(latency=1)
    for _ in range(2):
        cost(net(data(), None, in_backward(collective, at={1}))).backward()
        works.pop().wait()
    torch.accelerator.synchronize()
    assert net.counts().buckets_overlapped > 0
    assert (before.elapsed_time(after) > 500) == is_fenced


@pytest.mark.parametrize("wrapper", [DistributedDataParallel, PlannedDataParallel])
@on_ranks(device="cuda", environment={"MOCK_NCCL_DELAY_MS": "20"})
def test_backward_runs_inside_a_coalescing_manager(rank, wrapper):
    def step(net, rank, index):
        loss, ones = cost(net(data())), torch.ones(3)
        with dist._coalescing_manager(device=ones.device):
            loss.backward()
            dist.all_reduce(ones)
        assert ones.tolist() == [2] * 3

    net = wrapper(Chain(), bucket_cap_mb=TINY_MB)
    solo = Solo(copy.deepcopy(net.module))
    for index in range(3):
        check_step(net, solo, step, index)


@on_ranks(device="cuda")
def test_graph_capture_is_refused(rank):
    net, _ = wrap_with_twin(Chain())
    x = data()
    with (
        pytest.raises(NotImplementedError, match="CUDA graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        net(x)
