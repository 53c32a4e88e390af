"""Parameters that a model gains after it has been wrapped."""

import copy
import io
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import gradplan
from gradplan import PlannedDataParallel
from support.devices import checking
from support.models import WIDTH, Chain, Parts, cost, data, plain_step
from support.ranks import assert_same_on_all_ranks, from_all_ranks, on_ranks
from support.reference import TINY_MB, Solo, assert_gradients, check_step, mean_gradients, run_step
from support.sharding import assert_alike, layers, pair
from support.warned import warnings_with


def run_parts(model, x):
    return model.head(model.body(x))


def headless():
    torch.manual_seed(0)
    return Parts(run_parts, body=Chain(2), head=nn.Identity())


def train(net, rank, step=plain_step, before=None):
    for index in range(4):
        if before:
            before(net.module)
        net.zero_grad()
        run_step(step, net, rank, index)
        with torch.no_grad():
            for parameter in net.parameters():
                if parameter.grad is not None:
                    parameter -= 0.1 * parameter.grad
    return net.state_dict()


def assert_same_state(actual, wanted):
    with checking():
        torch.testing.assert_close(actual, wanted)


@pytest.mark.parametrize("known_at_wrapping", [False, True])
@pytest.mark.parametrize("teaches", [False, True])
@on_ranks()
def test_an_averaged_copy_may_be_attached_and_rebuilt(rank, known_at_wrapping, teaches):
    def rebuild(model):
        model.average = AveragedModel(model.body)

    def with_teacher(model, x):
        with torch.no_grad():
            target = model.average(x)
        return model.body(x) - target / 2

    def result(wrapper, **options):
        model = headless()
        if teaches:
            model.function = with_teacher
        if known_at_wrapping:
            rebuild(model)
        return train(wrapper(model, find_unused_parameters=True, **options), rank, before=rebuild)

    with warnings_with("after wrapping") as found:
        actual = result(PlannedDataParallel, strict=True)
    assert found == []
    assert_same_state(actual, result(DistributedDataParallel))


def drawn(seed, make=lambda: nn.Linear(WIDTH, WIDTH)):
    torch.manual_seed(100 + seed)
    return make()


def attach(model, seed):
    model.head = drawn(seed)


def attach_in_a_checkpoint(model, seed):
    model.head = drawn(seed, lambda: Chain(2, reentrant=True))


def attach_and_freeze_the_rest(model, seed):
    model.requires_grad_(False)
    attach(model, seed)


def replace(model, seed):
    model.body.layers[1] = drawn(seed)


def replace_with_another_shape(model, seed):
    model.body.layers[1] = drawn(seed, lambda: nn.Linear(WIDTH, 3))


def replace_and_keep(model, seed):
    model.head = model.body.layers[1]
    replace(model, seed)


def drop_one_and_insert_another(model, seed):
    del model.body.layers[1]
    model.body.layers.insert(0, drawn(seed))


def insert_a_copy(model, seed):
    layer = copy.deepcopy(model.body.layers[0])
    torch.manual_seed(seed)
    nn.init.normal_(layer.weight)
    model.body.layers.insert(0, layer)


@pytest.mark.parametrize(
    "options", [{"bucket_cap_mb": TINY_MB}, {"gradient_as_bucket_view": True, "strict": True}]
)
@on_ranks(3)
def test_it_gets_rank_zeros_values_and_is_averaged_and_planned(rank, options):
    changes = [attach, attach_in_a_checkpoint, attach_and_freeze_the_rest, insert_a_copy]
    changes.append(drop_one_and_insert_another)
    for change in [*changes, replace, replace_with_another_shape, replace_and_keep]:
        net, solo = PlannedDataParallel(headless(), **options), Solo(headless())
        for index in range(2):
            check_step(net, solo, plain_step, index)
        change(net.module, seed=rank)
        change(solo.module, seed=0)
        with warnings_with("gradplan") as found:
            for index in range(2, 6):
                check_step(net, solo, plain_step, index)
        assert found == [], change
        assert_same_state(net.state_dict(), solo.state_dict())
        counts = net.counts()
        assert (counts.rounds, counts.plans, counts.repairs) == (6, 2, 0), change


@on_ranks()
def test_a_weight_may_be_untied(rank):
    def tied():
        model = headless()
        model.body.layers[1].weight = model.body.layers[0].weight
        return model

    net, solo = PlannedDataParallel(tied(), strict=True), Solo(tied())
    for index in range(4):
        if index == 1:
            net.module.body.layers[1].weight = drawn(rank).weight
            solo.module.body.layers[1].weight = drawn(0).weight
        check_step(net, solo, plain_step, index)


@on_ranks(device="cpu")
def test_a_cast_may_replace_all_parameters(rank):
    def step(net, rank, index):
        cost(net(data().double())).backward()

    net, solo = PlannedDataParallel(Chain()), Solo(Chain())
    solo.module.load_state_dict(net.module.state_dict())
    check_step(net, solo, plain_step, 0)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    for index in range(2):
        check_step(net.double(), solo.double(), step, index)


@on_ranks()
def test_a_frozen_part_that_is_attached_and_deleted_is_freed(rank):
    net = PlannedDataParallel(headless())
    net.module.teacher = Chain().requires_grad_(False)
    run_step(plain_step, net, rank, 0)
    weight = weakref.ref(net.module.teacher.layers[0].weight.untyped_storage())
    del net.module.teacher
    assert weight() is None


def delete_the_module(model):
    del model.extra


def delete_from_within(model):
    del model.extra.layers[0].weight


def set_to_none(model):
    model.extra.layers[0].weight = None


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True}, {"memory_budget": "64GiB"}, {"shard_optimizer": True}],
)
@on_ranks()
def test_an_adopted_part_is_freed_once_all_ranks_have_deleted_it(rank, options):
    for delete in (delete_the_module, delete_from_within, set_to_none):
        net, solo = PlannedDataParallel(headless(), **options), Solo(headless())
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.0)
        net.module.extra = drawn(rank, Chain)
        weight = weakref.ref(net.module.extra.layers[0].weight.untyped_storage())
        for index in range(6):
            if index == 2 + rank:
                delete(net.module)
            assert (weight() is None) == (index > 3), (delete, index)
            net.zero_grad()
            run_step(plain_step, net, rank, index)
            assert_gradients(net.module.body, mean_gradients(solo, plain_step, index))
            optimizer.step()


@on_ranks()
def test_an_ignored_part_is_freed_when_it_is_deleted(rank):
    model = headless()
    model.extra = nn.Linear(WIDTH, WIDTH, bias=False)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["extra.weight"])
    net = PlannedDataParallel(model)
    weight = weakref.ref(model.extra.weight.untyped_storage())
    del model.extra
    assert weight() is None
    run_step(plain_step, net, rank, 0)


@on_ranks()
def test_a_trained_adapter_may_be_deleted_and_built_again(rank):
    net, solo = PlannedDataParallel(headless()), Solo(headless())
    for lap in range(3):
        attach(net.module, seed=lap + 10 * rank)
        attach(solo.module, seed=lap)
        weight = weakref.ref(net.module.head.weight.untyped_storage())
        for index in range(2):
            check_step(net, solo, plain_step, index)
        net.zero_grad()
        net.module.head, solo.module.head = nn.Identity(), nn.Identity()
        for index in range(2):
            check_step(net, solo, plain_step, index)
        assert weight() is None


@on_ranks()
def test_an_adopted_part_that_trains_on_outside_the_module_is_still_averaged(rank):
    net = PlannedDataParallel(headless())
    attach(net.module, seed=rank)
    run_step(plain_step, net, rank, 0)
    head, net.module.head = net.module.head, nn.Identity()
    for index in range(3):
        head.zero_grad()
        run_step(plain_step, net, rank, index)
        run_step(lambda net, *_: cost(head(net(data()))).backward(), net, rank, index)
        assert_same_on_all_ranks([head.weight.grad])


@on_ranks()
def test_an_adapter_may_be_deleted_under_a_hook_that_keeps_state_for_each_bucket(rank):
    net = PlannedDataParallel(headless())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    net.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    attach(net.module, seed=rank)
    weight = weakref.ref(net.module.head.weight.untyped_storage())
    for index in range(7):
        if index == 4:
            net.module.head = nn.Identity()
        net.zero_grad()
        run_step(plain_step, net, rank, index)
        assert_same_on_all_ranks(parameter.grad for parameter in net.parameters())
        assert net.explain()
    assert weight() is None
    with net.join():
        run_step(plain_step, net, rank, 7)


@on_ranks()
def test_an_ignored_part_stays_local_when_it_comes_back_under_another_name(rank):
    model = headless()
    model.extra = drawn(rank)
    names = ["extra.weight", "extra.bias"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    net = PlannedDataParallel(model)
    extra, model.extra = model.extra, None
    run_step(plain_step, net, rank, 0)
    model.head = extra
    run_step(plain_step, net, rank, 1)
    assert_same_state(extra.state_dict(), drawn(rank).state_dict())


@on_ranks()
def test_a_peft_adapter_trains_as_one_that_was_there_at_wrapping(rank):
    def adapt(model):
        torch.manual_seed(rank)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0", "1"]))

    def accumulate(net, rank, index):
        with net.no_sync():
            plain_step(net, rank, index)
        plain_step(net, rank, index)

    with gradplan.patch():
        net = DistributedDataParallel(headless())
    net.module = adapt(net.module)
    stock = DistributedDataParallel(adapt(headless()))
    assert_same_state(train(net, rank, accumulate), train(stock, rank, accumulate))


@on_ranks()
def test_one_that_is_rebuilt_after_it_has_trained_is_copied_each_time(rank):
    net, solo = PlannedDataParallel(headless()), Solo(headless())
    net.register_comm_hook(None, lambda state, bucket: allreduce_hook(state, bucket))
    for index in range(4):
        attach(net.module, seed=10 * index + rank)
        attach(solo.module, seed=10 * index)
        check_step(net, solo, plain_step, index)


@pytest.mark.parametrize("place", ["inside", "after"])
@on_ranks()
def test_one_that_is_reduced_by_hand_trains_as_under_ddp(rank, place):
    def step(net, rank, index):
        output = net(data())
        cost(net.module.late(output) if place == "after" else output).backward()
        for parameter in net.module.late.parameters():
            dist.all_reduce(parameter.grad.div_(2))

    def result(wrapper):
        net = wrapper(headless())
        net.module.late = Chain(1)
        if place != "after":
            net.module.function = lambda model, x: model.late(model.body(x))
        return train(net, rank, step)

    actual = result(PlannedDataParallel)
    assert_same_state(actual, result(DistributedDataParallel))
    assert_same_on_all_ranks(actual.values())


@on_ranks(3)
def test_one_that_no_forward_could_copy_is_taken_in_by_its_first_round(rank):
    def grow(model, x):
        if isinstance(model.head, nn.Identity):
            with torch.random.fork_rng():
                attach(model, seed=0)
        return run_parts(model, x)

    def inner_step(net, rank, index):
        plain_step(net.module, rank, index)

    for step in plain_step, inner_step:
        for as_view in False, True:
            net = PlannedDataParallel(headless(), gradient_as_bucket_view=as_view)
            solo = Solo(headless())
            for index in range(6):
                if index == 2:
                    net.module.function = grow
                    attach(solo.module, seed=0)
                check_step(net, solo, step, index)

    net = PlannedDataParallel(headless())
    net.module.head = nn.LazyLinear(WIDTH)
    assert_same_on_all_ranks(train(net, rank).values())


@on_ranks(3)
def test_it_stays_local_until_the_last_rank_has_it(rank):
    net = PlannedDataParallel(headless())
    with warnings_with("after wrapping") as found:
        for index in range(5):
            if index == [1, 0, 3][rank]:
                attach(net.module, seed=rank)
            net.zero_grad()
            run_step(plain_step, net, rank, index)
            shared = net if index >= 3 else net.module.body
            assert_same_on_all_ranks(t for p in shared.parameters() for t in (p, p.grad))
    assert_same_state(net.module.head.state_dict(), drawn(0).state_dict())
    assert len(found) == (rank < 2) and all("'head.weight' (and 1 more)" in text for text in found)


@on_ranks()
def test_one_that_differs_between_ranks_trains_as_under_ddp_or_raises_if_strict(rank):
    def with_own_head(wrapper, **options):
        net = wrapper(headless(), **options)
        net.module.head = drawn(rank, lambda: nn.Linear(WIDTH, 2 + rank))
        return net

    with warnings_with("stays local") as found:
        actual = train(with_own_head(PlannedDataParallel), rank)
    assert len(found) == 1
    assert_same_state(actual, train(with_own_head(DistributedDataParallel), rank))

    net = PlannedDataParallel(headless(), strict=True)
    if rank == 1:
        attach(net.module, seed=0)
    with pytest.raises(RuntimeError, match=r"'head\.weight' .* stays local"):
        run_step(plain_step, net, rank, 0)
    assert_same_on_all_ranks(parameter.grad for parameter in net.module.body.parameters())


@on_ranks()
def test_a_rank_may_evaluate_alone_with_a_copy_that_only_it_has(rank):
    net = PlannedDataParallel(headless())
    if rank == 0:
        net.module.average = drawn(0)
        net(data())
    dist.barrier()
    run_step(plain_step, net, rank, 0)
    assert_same_on_all_ranks(parameter.grad for parameter in net.module.body.parameters())


@pytest.mark.parametrize("inside", [False, True])
@on_ranks()
def test_it_is_averaged_with_uneven_inputs(rank, inside):
    wanted = headless()
    attach(wanted, seed=0)
    stock, net = DistributedDataParallel(wanted), PlannedDataParallel(headless())
    if not inside:
        attach(net.module, seed=rank)
    for wrapper in stock, net:
        with wrapper.join():
            if inside and wrapper is net:
                attach(net.module, seed=0)
            optimizer = torch.optim.SGD(wrapper.parameters(), lr=0.1)
            for index in range(3 * rank):
                optimizer.zero_grad()
                run_step(plain_step, wrapper, rank, index)
                optimizer.step()
    assert_same_state(net.state_dict(), stock.state_dict())


@on_ranks()
def test_it_may_join_an_optimizer_whose_state_is_sharded(rank):
    ours, stock = pair()
    for run in ours, stock:
        run.train(3)
        run.model.append(layers(1))
        run.optimizer.add_param_group({"params": list(run.model[-1].parameters())})
    stock.net._remove_autograd_hooks()
    stock.net = DistributedDataParallel(stock.model)
    for run in ours, stock:
        run.train(3)
    assert_alike(ours, stock)


@on_ranks()
def test_an_ignored_one_or_one_with_its_own_wrapper_is_left_alone(rank):
    model = headless()
    model._ddp_params_and_buffers_to_ignore = ["head.0.weight"]
    net = PlannedDataParallel(model, strict=True)
    inner = PlannedDataParallel(Chain(1))
    model.head = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), inner)
    run_step(plain_step, net, rank, 0)
    assert_same_on_all_ranks(parameter.grad for parameter in inner.parameters())
    assert not torch.equal(*from_all_ranks(model.head[0].weight.grad))


@on_ranks(device="cpu")
def test_copies_and_a_new_wrapper_average_it(rank):
    net = PlannedDataParallel(headless(), strict=True)
    model = net.module
    model.head = nn.Linear(WIDTH, WIDTH)
    pending = net(data())
    assert not model.head.weight._backward_hooks
    assert not model.head.weight._post_accumulate_grad_hooks
    torch.save(net, file := io.BytesIO())
    file.seek(0)
    copies = [copy.deepcopy(net), torch.load(file, weights_only=False)]
    del net
    cost(pending).backward()
    for wrapper in [*copies, PlannedDataParallel(model, strict=True)]:
        assert_same_on_all_ranks(train(wrapper, rank).values())
