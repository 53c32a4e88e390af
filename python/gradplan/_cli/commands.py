"""Each command takes its arguments and returns its exit code."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from gradplan import _files
from gradplan._cli import model_options
from gradplan._cli.terminal import complain, has_colour, progress, show
from gradplan._models import BadInput
from gradplan._models.dispatch import trace
from gradplan._planner import Schedule

_DIFFERENT = 1


def _open(path: str) -> Schedule:
    text = sys.stdin.buffer.read() if path == "-" else _files.read_bytes(path)
    try:
        return Schedule.open(text)
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def _make(arguments: Namespace) -> Schedule:
    cap = arguments.bucket_cap_mb and max(1, int(arguments.bucket_cap_mb * 2**20))
    with progress("Tracing the model"):
        graph = trace(arguments.model, model_options.given(arguments))
    try:
        return Schedule.plan(graph, arguments.link, arguments.ranks, cap)
    except ValueError as error:
        raise BadInput(f"{arguments.model}: {error}") from None


def _check_output(output: str, source: str) -> None:
    if output == "-":
        return
    _files.require_writable(output)
    for path in map(Path, [source, source.rpartition(":")[0], f"{source}/config.json"]):
        if path.is_file() and Path(output).exists() and path.samefile(output):
            raise BadInput(f"writing '{output}' would overwrite the input")


def _write(path: str, content: bytes) -> None:
    if path == "-":
        sys.stdout.buffer.write(content)
    else:
        _files.write_bytes(path, content)


def plan(arguments: Namespace) -> int:
    _check_output(arguments.output, arguments.model)
    schedule = _make(arguments)
    _write(arguments.output, schedule.text())
    print(schedule.warnings(has_colour(sys.stderr)), end="", file=sys.stderr)
    if arguments.output != "-":
        show(f"{schedule.summary()}\n")
    return 0


def explain(arguments: Namespace) -> int:
    schedule = _open(arguments.file)
    if arguments.html:
        _check_output(arguments.html, arguments.file)
        _write(arguments.html, schedule.html(os.fsencode(Path(arguments.file).name)).encode())
    elif arguments.json:
        show(schedule.json())
    else:
        show(schedule.words(has_colour(sys.stdout), not arguments.all))
    return 0


def verify(arguments: Namespace) -> int:
    names_target = any([arguments.link, arguments.ranks, arguments.bucket_cap_mb])
    if arguments.model is None and (names_target or model_options.given(arguments)):
        raise BadInput("these options need a MODEL")
    try:
        schedule = _open(arguments.file)
    except BadInput as error:
        complain(error)
        return _DIFFERENT
    if arguments.model is None:
        show(f"The plan is sound. {schedule.summary()}\n")
        return 0
    changes = schedule.diff(_make(arguments), names_target)
    show(f"The model has left the plan:\n{changes}" if changes else "The plan fits the model.\n")
    return _DIFFERENT if changes else 0


def diff(arguments: Namespace) -> int:
    changes = _open(arguments.before).diff(_open(arguments.after), True)
    show(changes)
    return _DIFFERENT if changes else 0
