"""Describes this host, and fails if it lacks what the check needs."""

import importlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys

from tools.bench.markdown import table


def _version_of(program: str) -> str:
    if not shutil.which(program):
        sys.exit(f"There is no {program} on the PATH.")
    return subprocess.check_output([program, "--version"], text=True).splitlines()[0]


def describe() -> str:
    for module in ("torch", "numpy", "pytest"):
        if not importlib.util.find_spec(module):
            sys.exit(f"{sys.executable} has no {module}.")
    torch = importlib.import_module("torch")
    facts = {
        "Cores": str(len(os.sched_getaffinity(0))),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Compiler": _version_of(os.environ.get("CXX", "c++")),
        "CMake": _version_of("cmake"),
    }
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. `tests/mock_cuda/run make gpu-check` needs none.")
    facts["GPU"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return table(list(facts), [list(facts.values())])


if __name__ == "__main__":
    print(describe())
