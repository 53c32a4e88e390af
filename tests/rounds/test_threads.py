"""A trainer's other threads and forked workers, against the runtime's locks."""

import contextlib
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from support.models import Chain, cost, data, in_backward, plain_step
from support.ranks import on_ranks
from support.reference import check_step, wrap_with_twin


class InPython(torch.autograd.Function):
    """Asking such a node for its name takes the GIL."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient


def step_through_python(net, rank, index):
    def after_layer(_, x):
        for _ in range(20):
            x = InPython.apply(x)
        return x

    cost(net(data(), after_layer=after_layer)).backward()


# None draws random numbers, which would change the trainer's data.
def collate():
    """Indexing and `torch.tensor` run operators without letting go of the GIL."""
    torch.tensor([[1, 2], [3, 4]], device="cpu")[1][0]


def differentiate():
    x = torch.ones(3, requires_grad=True, device="cpu")
    InPython.apply(x)[1].backward()


@contextlib.contextmanager
def repeated_on_a_thread(chore):
    has_begun, should_stop = threading.Event(), threading.Event()

    def repeat():
        has_begun.set()
        while not should_stop.is_set():
            chore()

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(repeat)
        has_begun.wait()
        try:
            yield
        finally:
            should_stop.set()
        outcome.result()


@pytest.mark.parametrize("chore", [collate, differentiate])
@on_ranks(deadline=120)
def test_a_busy_thread_neither_hangs_the_traced_step_nor_gets_into_the_plan(rank, chore):
    sys.setswitchinterval(1e-5)
    for reentrant in [None, True, False] * 2:
        net, solo = wrap_with_twin(Chain(reentrant=reentrant), strict=True)
        with repeated_on_a_thread(chore):
            check_step(net, solo, step_through_python, 0)
        check_step(net, solo, step_through_python, 1)
        assert "12 of 12 parameters get a gradient" in net.explain()


class Collecting(torch.utils.data.Dataset):
    """Its one item says whether dropping `held` and collecting garbage has freed the wrapper."""

    def __init__(self, net, held):
        self.net, self.held = weakref.ref(net), held

    def __len__(self):
        return 1

    def __getitem__(self, index):
        was_there = self.net() is not None
        self.held.clear()
        gc.collect()
        return was_there and self.net() is None


def run_worker(dataset):
    loader = DataLoader(
        dataset, batch_size=None, num_workers=1, timeout=30, multiprocessing_context="fork"
    )
    with torch.device("cpu"):
        items = iter(loader)
        (worker,) = items._workers
        assert list(items) == [True]
    worker.join()
    assert worker.exitcode == 0


def trained_wrapper():
    net, solo = wrap_with_twin(Chain(reentrant=True))
    for index in range(2):
        check_step(net, solo, plain_step, index)
    return net, solo


@pytest.mark.parametrize("has_successor", [False, True])
@on_ranks(deadline=120)
def test_a_worker_collects_an_old_wrapper(rank, has_successor):
    gc.disable()
    cycle = [trained_wrapper()[0]]
    cycle.append(cycle)
    dataset = Collecting(cycle[0], [])
    successor = trained_wrapper() if has_successor else None
    del cycle
    run_worker(dataset)
    gc.collect()
    check_step(*(successor or trained_wrapper()), plain_step, 2)


@on_ranks(deadline=120)
def test_a_worker_collects_a_wrapper_that_goes_on_training(rank):
    held = [*trained_wrapper()]
    for index in range(2, 4):
        run_worker(Collecting(held[0], held))
        check_step(*held, plain_step, index)


@on_ranks(deadline=120)
def test_a_worker_is_forked_while_the_trainer_waits_in_a_round(rank, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"))
    held = [*trained_wrapper()]
    net, solo = trained_wrapper()
    in_round, worker_succeeded = threading.Event(), threading.Event()

    def fork_meanwhile():
        try:
            assert in_round.wait(60)
            run_worker(Collecting(held[0], held))
            worker_succeeded.set()
        finally:
            store.set("forked", "")

    def step(each, rank, index):
        hook = in_backward(in_round.set, at={0} if each is net else ())
        cost(each(data(), after_layer=hook)).backward()

    # Rank 0 cannot end its round until rank 1 comes, which is after the worker has exited.
    if rank == 0:
        threading.Thread(target=fork_meanwhile).start()
    else:
        store.wait(["forked"])
    check_step(net, solo, step, 2)
    assert rank == 1 or worker_succeeded.is_set()
    check_step(*held, plain_step, 3)
