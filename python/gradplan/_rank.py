"""What `gradplan run` starts on each rank: the trainer's script, as Python would run it."""

import json
import runpy
import sys
from pathlib import Path

from gradplan._patch import patch


def main() -> None:
    job = json.loads(sys.argv.pop(1))
    patch(**job["options"])
    if job["is_module"]:
        runpy.run_module(job["target"], run_name="__main__", alter_sys=True)
        return
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(job["target"]).resolve().parent)
    runpy.run_path(job["target"], run_name="__main__")


if __name__ == "__main__":
    main()
