import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


def run_demo(*arguments):
    command = [sys.executable, DEMO, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_the_demo_shows_the_failure_the_plan_and_the_training():
    result = run_demo("--steps=10")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Expected to mark a variable ready only once" in result.stdout
    assert "4 reentrant (CheckpointFunctionBackward), in forward 1" in result.stdout
    steps = re.findall(r"loss (\S+) +largest difference between ranks (\S+)", result.stdout)
    losses, gaps = zip(*((float(loss), float(gap)) for loss, gap in steps), strict=True)
    assert losses[0] > losses[1] > losses[2] and set(gaps) == {0}
    assert re.search(r"10 rounds, 0 repairs; (\d+) of \1 buckets", result.stdout)


def test_a_folder_without_a_model_gets_one_line(tmp_path):
    result = run_demo(f"--model={tmp_path}")
    assert result.returncode == 1
    assert result.stderr.startswith("Cannot load") and result.stderr.count("\n") == 1
