"""Which backward passes are rounds."""

import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradplan import PlannedDataParallel
from support.models import WIDTH, Chain, Parts, cost, data, plain_step
from support.ranks import from_all_ranks, on_ranks
from support.reference import Solo, check_step, check_training, wrap_with_twin


def ranks_agree(net):
    first, *rest = from_all_ranks(next(net.parameters()).grad)
    return all(torch.equal(first, other) for other in rest)


@on_ranks()
def test_the_flag_counts_at_forward_not_at_backward(rank):
    torch.manual_seed(rank)
    net = PlannedDataParallel(Chain())
    with net.no_sync():
        output = net(data())
    cost(output).backward()
    assert net.counts().rounds == 0 and not ranks_agree(net)

    output = net(data())
    with net.no_sync():
        with torch.no_grad():
            net(data())
        cost(output).backward()
    assert net.counts().rounds == 1 and ranks_agree(net)


@on_ranks()
def test_the_flag_is_read_after_the_inner_forward(rank):
    def forward(m, x):
        net.require_backward_grad_sync = False
        return m.layer(x)

    net = PlannedDataParallel(Parts(forward, layer=nn.Linear(WIDTH, 1)))
    cost(net(data())).backward()
    assert net.counts().rounds == 0


@on_ranks()
def test_each_backward_answers_to_its_own_forward(rank):
    def step(net, rank, index):
        with net.no_sync():
            first = net(data())
        second = net(data())
        cost(first).backward()
        cost(second).backward()

    assert check_training(Chain(reentrant=True), step).counts().rounds == 4


@on_ranks()
def test_grad_and_inputs_start_no_round_unless_they_name_a_parameter(rank):
    def step(net, rank, index):
        weight = net.module.layers[1].weight
        for _ in range(rank):
            x = data()
            torch.autograd.grad(cost(net(x)), [x, weight])
            cost(net(x)).backward(inputs=[x])
        cost(net(data())).backward(inputs=[weight])

    assert check_training(Chain(), step).counts().rounds == 4


@pytest.mark.parametrize("source", ["leaf", "computed"])
@on_ranks()
def test_a_rank_that_reaches_no_parameter_takes_part(rank, source):
    def step(net, rank, index):
        x = data() if source == "leaf" else data() * 2
        cost(net(x, [] if index % 2 == rank else None)).backward()

    check_training(Chain(reentrant=True), step)


@on_ranks()
def test_an_output_that_hides_its_tensor_still_carries_the_flag(rank):
    def forward(m, x):
        hidden = m.chain(x)
        return lambda: hidden

    def step(net, rank, index):
        for _ in range(rank):
            with net.no_sync():
                output = net(data())
            cost(output()).backward()
        output = net(data())
        with net.no_sync():
            cost(output()).backward()

    net = check_training(Parts(forward, chain=Chain(reentrant=True)), step, sync_unwrapped=False)
    assert net.counts().buckets_overlapped == net.counts().buckets_launched > 0


@on_ranks()
def test_a_returned_parameter_does_not_revive_an_old_forward(rank):
    def step(net, rank, index):
        if rank == 0:
            net(data())
        with net.no_sync():
            cost(torch.mul(*net(data()))).backward()
        cost(torch.mul(*net(data()))).backward()

    model = Parts(
        lambda m, x: (m.chain(x), m.scale), chain=Chain(), scale=nn.Parameter(torch.ones(1))
    )
    assert check_training(model, step).counts().rounds == 4


@on_ranks()
def test_an_output_changed_in_place(rank):
    model = Parts(lambda m, x: m.layer(x)[1:], layer=nn.Linear(WIDTH, 3))
    check_training(
        model, lambda net, *_: cost(net(data()).mul_(2)).backward(), sync_unwrapped=False
    )


@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks()
def test_a_checkpoint_around_the_wrapper(rank, reentrant):
    def step(net, rank, index):
        with net.no_sync():
            cost(checkpoint(net, data(), use_reentrant=reentrant)).backward()
        cost(checkpoint(net, data(), use_reentrant=reentrant)).backward()

    counts = check_training(Chain(), step, sync_unwrapped=False).counts()
    assert (counts.rounds, counts.repairs) == (4, 0)


@pytest.mark.parametrize("through", ["wrapper", "inner module"])
@on_ranks()
def test_parameters_only_below_the_engines_thread_switch(rank, through):
    def forward(m, x, depth):
        if depth == 0:
            return m.layer(x)
        return checkpoint(forward, m, x, depth - 1, use_reentrant=True)

    def step(net, rank, index):
        cost((net if through == "wrapper" else net.module)(data(), 65 + rank)).backward()

    sys.setrecursionlimit(10_000)
    net = check_training(Parts(forward, layer=nn.Linear(WIDTH, 2)), step, steps=2)
    assert (net.counts().rounds, net.counts().repairs) == (2, 0)


@on_ranks(3)
def test_the_inner_module_and_a_second_backward_are_rounds(rank):
    def step(net, rank, index):
        cost(net.module(data())).backward()
        output = net(data())
        cost(output).backward(retain_graph=True)
        output.sum().backward()

    store = dist.distributed_c10d._get_default_store()
    net, solo = wrap_with_twin(Chain())
    keys = []
    for index in range(3):
        check_step(net, solo, step, index)
        keys.append(store.num_keys())
        dist.barrier()
    assert net.counts().rounds == 9
    assert len(set(keys)) == 1, "meetings leave keys in the store"


@on_ranks()
def test_sync_unwrapped_off_skips_them_as_ddp_does(rank):
    torch.manual_seed(rank)
    net = PlannedDataParallel(Chain(), sync_unwrapped=False)
    for _ in range(rank + 1):
        cost(net.module(data())).backward()
    assert net.counts().rounds == 0 and not ranks_agree(net)
    plain_step(net, rank, 0)
    assert ranks_agree(net)


@on_ranks()
def test_prepare_for_backward_arms_one_pass(rank):
    net = PlannedDataParallel(Chain())
    with net.no_sync():
        outputs = [net(data()), net(data())]
    net.reducer.prepare_for_backward([])
    for output in outputs:
        cost(output).backward()
        assert net.counts().rounds == 1


@on_ranks()
def test_a_backward_inside_forward_as_lightning_runs_it(rank):
    def forward(m, arm):
        for _ in range(2):
            loss = cost(m.chain(data()))
            arm()
            loss.backward()

    def step(net, rank, index):
        net(lambda: isinstance(net, Solo) or net.reducer.prepare_for_backward([]))

    counts = check_training(Parts(forward, chain=Chain()), step, sync_unwrapped=False).counts()
    assert counts.rounds == 8 and counts.buckets_overlapped > 0


@on_ranks()
def test_a_replaced_wrapper_starts_no_round(rank):
    def step(net, rank, index):
        for _ in range(rank):
            with net.no_sync():
                plain_step(net, rank, index)
                cost(net.module(data())).backward()
        plain_step(net, rank, index)

    old = check_training(Chain(), plain_step, steps=2)
    net, solo = wrap_with_twin(old.module)
    check_step(net, solo, step, 0)
    assert old.counts().rounds == 2
    if rank == 0:
        del old
    check_step(net, solo, step, 1)
    old = None
    for index in range(2, 4):
        check_step(net, solo, step, index)


@on_ranks()
def test_an_unrelated_backward_on_another_thread_is_left_alone(rank):
    bystander = Chain()
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            x = torch.ones(2, WIDTH, requires_grad=True)
            # Restoring the shared generator would change the main thread's data.
            cost(checkpoint(bystander, x, use_reentrant=True, preserve_rng_state=False)).backward()

    thread = threading.Thread(target=churn)
    net, solo = wrap_with_twin(Chain(reentrant=True))
    thread.start()
    try:
        for index in range(20):
            check_step(net, solo, plain_step, index)
    finally:
        stop.set()
        thread.join()
    assert net.counts().rounds == 20


@on_ranks()
def test_a_checkpoint_around_the_wrapper_syncs_if_its_forward_or_its_recompute_does(rank):
    net = PlannedDataParallel(Chain())
    with net.no_sync():
        first, second = (checkpoint(net, data(), use_reentrant=True) for _ in range(2))
        cost(first).backward()
    assert net.counts().rounds == 0
    cost(second).backward()
    assert net.counts().rounds == 1
    synced = checkpoint(net, data(), use_reentrant=True)
    with net.no_sync():
        cost(synced).backward()
    assert net.counts().rounds == 2


@on_ranks()
def test_an_output_that_only_a_checkpoints_closure_holds(rank):
    def step(net, rank, index):
        output = net(data())
        call = (lambda f, x: checkpoint(f, x, use_reentrant=True)) if rank else (lambda f, x: f(x))
        cost(call(lambda x: x * output, data())).backward()

    check_training(Chain(), step, sync_unwrapped=False)


@on_ranks()
def test_forwards_that_share_autocasts_weights_stay_apart(rank):
    net = PlannedDataParallel(Chain())
    with torch.autocast("cpu"):
        synced = net(data())
        with net.no_sync():
            local = net(data())
    with net.no_sync():
        cost(local).backward()
        assert net.counts().rounds == 0
        cost(synced).backward()
        assert net.counts().rounds == 1


@on_ranks()
def test_a_second_backward_that_reaches_no_parameter_takes_part(rank):
    def step(net, rank, index):
        output = net(data() * 2, [] if rank else None)
        cost(output).backward(retain_graph=True)
        output.sum().backward()

    assert check_training(Chain(), step).counts().rounds == 8
