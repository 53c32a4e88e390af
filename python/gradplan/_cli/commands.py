"""Each command takes its arguments and returns its exit code."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from gradplan import _files
from gradplan._cli import variants
from gradplan._cli.job import CLUSTER, Job, given
from gradplan._cli.terminal import complain, has_colour, progress, show
from gradplan._models import BadInput
from gradplan._planner import Schedule

_DIFFERENT = 1


def _open(path: str) -> Schedule:
    text = sys.stdin.buffer.read() if path == "-" else _files.read_bytes(path)
    try:
        return Schedule.open(text)
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def _check_output(output: str, source: str, config: str | None = None) -> None:
    if output == "-":
        return
    _files.require_writable(output)
    for path in map(
        Path, [source, source.rpartition(":")[0], f"{source}/config.json", config or source]
    ):
        if path.is_file() and Path(output).exists() and path.samefile(output):
            raise BadInput(f"writing '{output}' would overwrite the input")


def _write(path: str, content: bytes) -> None:
    if path == "-":
        sys.stdout.buffer.write(content)
    else:
        _files.write_bytes(path, content)


def plan(arguments: Namespace) -> int:
    outputs = [path for path in (arguments.output, arguments.save_trace) if path is not None]
    places = [path if path == "-" else Path(path).resolve() for path in outputs]
    places += ["-"] if arguments.json else []
    if len(set(places)) < len(places):
        raise BadInput("--output, --save-trace and --json each need a place of their own")
    with progress("Tracing the model"):
        job = Job(arguments)
        for path in outputs:
            _check_output(path, job.model, arguments.config)
        schedule, graph = job.plan()
    with progress("Planning the advice"):
        variants.advise(job, schedule)
    for path, content in (arguments.output, schedule.text()), (arguments.save_trace, graph):
        if path is not None:
            _write(path, content)
    if "-" not in outputs:
        show(schedule.json() if arguments.json else schedule.answer(has_colour(sys.stdout)))
        sys.stdout.flush()
    print(schedule.warnings(has_colour(sys.stderr)), end="", file=sys.stderr)
    return 0


def fit(arguments: Namespace) -> int:
    with progress("Loading the model") as report:
        table = variants.fit(Job(arguments, checkpointing="non-reentrant"), report)
    show(table.json() if arguments.json else table.words())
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
    has_model = arguments.model or arguments.config
    if not has_model and given(arguments):
        raise BadInput("these options need a MODEL")
    try:
        schedule = _open(arguments.file)
    except BadInput as error:
        complain(error)
        return _DIFFERENT
    if not has_model:
        show(f"The plan is sound. {schedule.summary()}\n")
        return 0
    with progress("Tracing the model"):
        planned, _ = Job(arguments).plan()
    changes = schedule.diff(planned, not given(arguments).keys().isdisjoint(CLUSTER))
    show(f"The model has left the plan:\n{changes}" if changes else "The plan fits the model.\n")
    return _DIFFERENT if changes else 0


def diff(arguments: Namespace) -> int:
    changes = _open(arguments.before).diff(_open(arguments.after), True)
    show(changes)
    return _DIFFERENT if changes else 0
