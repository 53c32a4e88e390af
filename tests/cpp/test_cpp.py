"""The library for C++ trainers, on two ranks with no Python in them."""

import os
import re
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from support.archives import Scripted, save_archive
from support.devices import IS_MOCK, needs_cuda
from support.programs import ROOT, free_port, output_of, run

BUILD = ROOT / os.environ.get("GRADPLAN_BUILD", "build/cmake")
EXAMPLE = ROOT / "examples" / "cpp"


def on_two_ranks(*command, **settings):
    """Without torchrun's agent, so that rank 0 serves the store."""
    settings |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen(command, env=os.environ | settings | place, **options)
        for place in ({"RANK": rank, "LOCAL_RANK": rank} for rank in "01")
    ]
    try:
        # Both at once, or a rank could block on a full pipe while the other waits for it.
        with ThreadPoolExecutor() as readers:
            outputs = list(readers.map(lambda rank: rank.communicate(timeout=300)[0], ranks))
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(outputs)
    return outputs[0]


def test_the_api(tmp_path):
    archive = save_archive(Scripted(), tmp_path / "script.pt")
    output_of("gradplan-archive", archive, "--checkpoint=blocks.*", "-o", tmp_path / "script.plan")
    output = on_two_ranks(BUILD / "tests/cpp/trainer_tests", GRADPLAN_FIXTURES=str(tmp_path))
    assert re.search(r"PASSED  \] [1-9]", output)


@needs_cuda
@pytest.mark.skipif(not IS_MOCK, reason="it reads the mock's log of NCCL")
def test_on_gpus_it_heeds_the_memory_fraction_and_shuts_nccl_down(tmp_path):
    library = BUILD / "libgradplan.so"
    if not library.exists() or b"cannot use GPUs" in library.read_bytes():
        pytest.skip("the library was built without the CUDA Toolkit, or not at all")
    chosen = "--gtest_filter=Cuda.*", "--gtest_also_run_disabled_tests"
    settings = {
        "MOCK_NCCL_LOG": str(tmp_path),
        "PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.5",
    }
    output = on_two_ranks(BUILD / "tests/cpp/trainer_tests", *chosen, **settings)
    assert "A memory budget of 7.6 GiB" in output and "was not called" not in output
    endings = [log.read_text().splitlines()[-1].split()[2] for log in tmp_path.iterdir()]
    assert endings == ["destroy"] * 2


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Built as a project of its own, against an installed package that has been moved since."""
    folder = tmp_path_factory.mktemp("example")
    output_of("cmake", "--install", BUILD, "--component=library", "--prefix", folder / "staged")
    prefix = (folder / "staged").rename(folder / "prefix")
    output_of("cmake", "-S", EXAMPLE, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", folder / "build")
    return folder / "build" / "train"


def reference_weights():
    """One process plays both ranks, with no checkpoints. Python draws as LibTorch does."""
    streams, models = [], []
    for rank in range(2):
        torch.manual_seed(rank)
        blocks = {"table": nn.Embedding(64, 32)} | {
            f"block{i}": nn.Linear(32, 32) for i in range(3)
        }
        models.append(nn.ModuleDict(blocks))
        streams.append(torch.get_rng_state())
    model = models[0]
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for _ in range(20):
        optimizer.zero_grad()
        for rank in [0, 0, 1, 1]:
            torch.set_rng_state(streams[rank])
            tokens = torch.randint(64, (32,))
            x = model.table(tokens)
            for i in range(3):
                x = x + torch.dropout(model[f"block{i}"](x).tanh(), 0.1, True)
            logits = x @ model.table.weight.T / 32
            (nn.functional.cross_entropy(logits, (tokens + 1) % 64) / 2).backward()
            streams[rank] = torch.get_rng_state()
        optimizer.step()
    return model.state_dict()


def test_the_example_saves_a_plan_follows_it_and_matches_one_process(example, tmp_path):
    plan, weights = tmp_path / "plan", tmp_path / "weights.pt"
    assert "20 rounds, 1 plans made, 0 repairs" in on_two_ranks(example, plan)
    launch = "--standalone", "--nproc-per-node=2", "--no-python"
    output = output_of("torchrun", *launch, example, plan, weights)
    assert re.search(r"20 rounds, 0 plans made, 0 repairs, ([1-9]\d*) of \1 buckets", output)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trained = dict(torch.jit._serialization.load(weights).state_dict())
    torch.testing.assert_close(trained, dict(reference_weights()), rtol=1e-4, atol=1e-4)


def test_the_example_loads_no_python(example):
    libraries = subprocess.run(["ldd", example], capture_output=True, text=True, check=True).stdout
    names = [line.split()[0] for line in libraries.splitlines()]
    assert "libgradplan.so" in names and not [name for name in names if "libpython" in name]
    assert "libtorch_python.so" not in names


def test_a_rank_started_alone_says_how_to_start_it(example, tmp_path):
    result = run(example, tmp_path / "plan", env={})
    assert result.returncode == 1 and "WORLD_SIZE is not set" in result.stderr
