"""Code that recognises DDP by its exact type or by its name."""

import abc
import copy
import functools
import io
import json
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradplan
from gradplan import PlannedDataParallel
from support.models import Chain, cost, data, plain_step
from support.ranks import on_ranks
from support.reference import Solo, check_step, wrap_with_twin

NAME = "DistributedDataParallel"


@functools.singledispatch
def dispatched(model):
    return "other"


dispatched.register(nn.Module, lambda model: "module")
dispatched.register(DistributedDataParallel, lambda model: "wrapper")


def verdicts(net, wanted=DistributedDataParallel):
    kind, name = type(net), net.__class__.__name__
    return [
        kind in (nn.DataParallel, wanted),
        kind in {nn.DataParallel, wanted},
        wanted in {kind: None},
        kind == wanted,
        wanted == kind,
        kind != wanted,
        kind == nn.DataParallel,
        name == NAME,
        name != NAME,
        name in ("DataParallel", NAME),
        name == "DataParallel",
        NAME in name,
        name.startswith("Distributed"),
        name.endswith(NAME),
        "distributed" in name.lower(),
        net._get_name() == NAME,
        NAME in str(kind),
        dispatched(net),
    ]


@on_ranks()
def test_a_wrapper_and_its_copies_are_recognised_as_ddp_is(rank):
    stock = DistributedDataParallel(Chain())
    with gradplan.patch():
        original = DistributedDataParallel(Chain())
    for net in (original, copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert verdicts(net) == verdicts(stock)
        assert type(net) is PlannedDataParallel and type(net).__name__ == "PlannedDataParallel"
        assert repr(net).startswith("PlannedDataParallel(")
        check_step(net, Solo(copy.deepcopy(net.module)), plain_step, 0)


@pytest.mark.parametrize("order", [list, reversed])
@on_ranks(1)
def test_stock_ddp_is_never_an_instance_of_ours(rank, order):
    for wrapper in order([DistributedDataParallel, PlannedDataParallel]):
        net = wrapper(Chain())
        assert isinstance(net, DistributedDataParallel)
        for ours in (PlannedDataParallel, PlannedDataParallel.__base__):
            assert isinstance(net, ours) == (wrapper is PlannedDataParallel)
            assert issubclass(wrapper, ours) == (wrapper is PlannedDataParallel)


def test_the_name_is_saved_as_plain_text():
    name = PlannedDataParallel.__name__
    torch.save({"arch": name}, file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=True)["arch"]
    for text in (loaded, copy.deepcopy(name), json.loads(json.dumps(name)), f"<{name}>"[1:-1]):
        assert type(text) is str and text == "PlannedDataParallel"
    assert name in {"PlannedDataParallel"} and getattr(gradplan, name) is PlannedDataParallel
    assert pickle.loads(pickle.dumps(PlannedDataParallel)) is PlannedDataParallel


class Labelling(abc.ABCMeta):
    def label(cls):
        return cls.__name__.upper()


class Plain(DistributedDataParallel):
    pass


class Labelled(DistributedDataParallel, metaclass=Labelling):
    pass


class Direct(PlannedDataParallel, metaclass=abc.ABCMeta):
    pass


@pytest.mark.parametrize("subclass", [Plain, Labelled, Direct])
@on_ranks()
def test_a_subclass_passes_for_itself_and_not_for_ddp(rank, subclass):
    unpatched = subclass(Chain())
    with gradplan.patch():
        original = subclass(Chain())
    for net in (original, copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert type(net) == subclass and type(net) != DistributedDataParallel  # noqa: E721
        for wanted in (subclass, DistributedDataParallel):
            assert verdicts(net, wanted) == verdicts(unpatched, wanted)
        assert subclass is not Labelled or type(net).label() == "LABELLED"
        check_step(net, Solo(copy.deepcopy(net.module)), plain_step, 0)
        assert net.counts().rounds == 1
    assert isinstance(unpatched, PlannedDataParallel) == (subclass is Direct)


def test_a_subclass_may_be_abstract_and_have_virtual_subclasses():
    class Abstract(PlannedDataParallel, abc.ABC):
        @abc.abstractmethod
        def step(self): ...

    with pytest.raises(TypeError, match="abstract"):
        Abstract(Chain())
    Abstract.register(Solo)
    assert issubclass(Solo, Abstract) and isinstance(Solo(Chain()), Abstract)


@on_ranks()
def test_compiled_code_recognises_it_too(rank):
    def loss(net, x):
        by_type = type(net) in (nn.DataParallel, DistributedDataParallel)
        by_name = type(net).__name__ == NAME
        return cost(net(x)) * (1 + by_type + 2 * by_name)

    compiled = torch.compile(loss, backend="eager")

    def step(net, rank, index):
        (4 * cost(net(data())) if isinstance(net, Solo) else compiled(net, data())).backward()

    net, solo = wrap_with_twin(Chain(2))
    for index in range(2):
        check_step(net, solo, step, index)
