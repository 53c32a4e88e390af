"""Runs the gradplan-opt that was installed beside this Python."""

import subprocess
import sysconfig
from pathlib import Path

PROGRAM = Path(sysconfig.get_path("scripts")) / "gradplan-opt"


def run_opt(*arguments, **options):
    return subprocess.run([PROGRAM, *arguments], capture_output=True, encoding="utf-8", **options)


def gradplan_opt(*arguments, **options):
    result = run_opt(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout
