"""Scripts that use other libraries end with the same weights under torchrun and `gradplan run`.

`make test-libraries` installs the libraries and names this file, which plain pytest passes over.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

LAUNCHERS = {"torchrun": ["torch.distributed.run"], "gradplan": ["gradplan", "run"]}
JOBS = {
    "cached_loss": ["train_cached_loss.py"],
    "cached_loss_static_graph": ["train_cached_loss.py", "--static-graph"],
    "adascale": ["train_adascale.py"],
    "nf4_lora": ["train_nf4_lora.py"],
}
DEADLINE = 300


def launch(launcher, job, folder):
    """Returns what the job printed. Its files land in `folder`."""
    script, *arguments = JOBS[job]
    command = [sys.executable, "-m", *LAUNCHERS[launcher], "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", Path(__file__).with_name(script), *arguments]
    folder.mkdir()
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=DEADLINE)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # A killed launcher would leave its ranks behind.
            pytest.fail(f"hung under {launcher}:\n{process.communicate()[0]}", pytrace=False)
    if process.returncode:
        pytest.fail(f"failed under {launcher}:\n{output}", pytrace=False)
    return output


def common_change(folder):
    """What training added to the weights, which shows an error better than the weights do."""
    first, second = (torch.load(folder / f"rank{rank}.pt") for rank in range(2))
    assert torch.equal(first["after"], second["after"]), f"ranks differ under {folder.name}"
    return first["after"] - first["before"]


@pytest.mark.parametrize("job", JOBS)
def test_both_launchers_train_alike(job, tmp_path):
    launch("torchrun", job, tmp_path / "torchrun")
    expected = common_change(tmp_path / "torchrun")
    largest = expected.abs().max().item()
    assert largest > 0.01, "the script hardly trains"

    output = launch("gradplan", job, tmp_path / "gradplan")
    assert "gradplan: planned " in output, f"gradplan ran no round:\n{output}"
    actual = common_change(tmp_path / "gradplan")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * largest)
