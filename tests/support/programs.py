"""Runs the programs that were installed beside this Python."""

import socket
import subprocess
import sysconfig
from pathlib import Path

SCRIPTS = Path(sysconfig.get_path("scripts"))
ROOT = Path(__file__).parents[2]


def run(program, *arguments, **options):
    command = [SCRIPTS / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, **options)


def output_of(program, *arguments, **options):
    result = run(program, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_opt(*arguments, **options):
    return run("gradplan-opt", *arguments, **options)


def gradplan_opt(*arguments, **options):
    result = run_opt(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
