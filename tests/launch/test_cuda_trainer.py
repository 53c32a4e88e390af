"""The job of the README on CUDA and NCCL. Stock DDP can run it with non-reentrant checkpoints."""

from pathlib import Path

import torch

from support.devices import needs_cuda
from support.programs import output_of, run

JOB = "--standalone", "--nproc-per-node=2", Path(__file__).with_name("train_pairs.py")


@needs_cuda
def test_trainer_with_lora_and_two_forwards_under_an_automatic_budget(tmp_path):
    output_of("python", "-m", "torch.distributed.run", *JOB, tmp_path / "stock", "non-reentrant")
    options = "--check=3", "--memory-budget=auto"
    result = run("python", "-m", "gradplan", "run", *options, *JOB, tmp_path / "ours", "reentrant")
    assert result.returncode == 0, result.stderr
    assert "checked 3 rounds. Each gradient equals" in result.stderr
    assert "Stock DDP" not in result.stderr  # The trace has no reentrant checkpoint left to judge.

    stock = torch.load(tmp_path / "stock" / "0.pt")
    first, second = (torch.load(tmp_path / "ours" / f"{rank}.pt") for rank in range(2))
    assert first["backend"] == "nccl" and "recompute of 6 of 6 segments" in first["explanation"]
    assert all((first["end"][name] - w).abs().max() > 1e-5 for name, w in first["start"].items())
    torch.testing.assert_close(first["end"], stock["end"], rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(first["end"], second["end"], rtol=0, atol=0)
