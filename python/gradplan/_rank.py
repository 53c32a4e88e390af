"""What `gradplan run` starts on each rank: the trainer's script, as Python would run it."""

import atexit
import json
import runpy
import sys
from pathlib import Path

from gradplan._budget import torch_checkpoint
from gradplan._patch import patch


def _say_if_budget_was_unused() -> None:
    """A trainer builds no DDP for a single process."""
    if not torch_checkpoint.is_installed():
        print(
            "gradplan: --memory-budget had no effect, as no DDP wrapper ran a forward. "
            "Call gradplan.set_memory_budget(model, size) in the script.",
            file=sys.stderr,
        )


def main() -> None:
    job = json.loads(sys.argv.pop(1))
    patch(**job["options"])
    if job["options"]["memory_budget"]:
        atexit.register(_say_if_budget_was_unused)
    if job["is_module"]:
        runpy.run_module(job["target"], run_name="__main__", alter_sys=True)
        return
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(job["target"]).resolve().parent)
    runpy.run_path(job["target"], run_name="__main__")


if __name__ == "__main__":
    main()
