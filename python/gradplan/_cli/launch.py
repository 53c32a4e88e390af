"""`gradplan run` and `gradplan exec`, which start a job with gradplan in DDP's place."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from gradplan._cli import options
from gradplan._cli.child import exit_as, run_child
from gradplan._cli.terminal import complain
from gradplan._launch.settings import Launch, current_launch
from gradplan._runtime_folder import runtime_folder

_CHECK_FAILED = 1
# As in a shell.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def _add_options(parser: argparse.ArgumentParser) -> None:
    ours = parser.add_argument_group("gradplan's own options")
    ours.add_argument("--plan", metavar="FILE", help="follow a saved plan from the first round")
    ours.add_argument("--strict", action="store_true", help="raise when a step leaves the plan")
    ours.add_argument(
        "--no-sync-unwrapped",
        action="store_true",
        help="as DDP does, skip a backward pass that no forward of the wrapper feeds",
    )
    options.add_memory_budget(ours)
    options.add_shard_optimizer(ours)
    ours.add_argument(
        "--gradient-views", action="store_true", help="as with gradient_as_bucket_view=True"
    )
    ours.add_argument(
        "--report", metavar="DIR", help="write the plan, its page, JSON and a timeline there"
    )
    ours.add_argument(
        "--check",
        metavar="N",
        type=options.count,
        default=0,
        help="in the first N rounds, check each gradient against a plain all-reduce, and the "
        "weights across ranks",
    )


def _require_file(parser: argparse.ArgumentParser, path: str | None) -> None:
    if path is not None and (Path(path).is_dir() or not Path(path).exists()):
        parser.exit(2, f"{parser.prog}: error: there is no file {path!r}\n")


@contextlib.contextmanager
def _launching(arguments: argparse.Namespace) -> Iterator[Launch]:
    """The processes that start inside it get gradplan."""
    if arguments.report is not None:
        Path(arguments.report).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=arguments.report).close()  # Better now than after the job.
    with tempfile.TemporaryDirectory(prefix="gradplan-") as mailbox:
        launch = Launch(
            plan=arguments.plan and str(Path(arguments.plan).resolve()),
            strict=arguments.strict,
            sync_unwrapped=not arguments.no_sync_unwrapped,
            memory_budget=arguments.memory_budget,
            shard_optimizer=arguments.shard_optimizer,
            gradient_views=arguments.gradient_views,
            report=None if arguments.report is None else str(Path(arguments.report).resolve()),
            check=arguments.check,
            mailbox=mailbox,
        )
        if outer := current_launch():
            launch = launch.inside(outer)
        launch.export()
        yield launch


def _say_if_unused(launch: Launch) -> None:
    if launch.has_heard("wrapped"):
        return
    words = (
        "gradplan: no process on this machine built a wrapper, so gradplan did nothing here. "
        "Trainers build none for a single process, or under FSDP or DeepSpeed."
    )
    if launch.memory_budget:
        words += " For a budget without DDP, call gradplan.set_memory_budget(model, size)."
    print(words, file=sys.stderr)


def run(argv: list[str]) -> int:
    runtime_folder()
    from torch.distributed import run as torchrun

    parser = torchrun.get_args_parser()
    parser.prog = "gradplan run"
    parser.description = "Launches a script as torchrun does, with gradplan in DDP's place."
    _add_options(parser)
    arguments = parser.parse_args(argv)
    is_path = not arguments.module and not arguments.no_python
    if is_path and not Path(arguments.training_script).is_dir():  # Python can run a folder.
        _require_file(parser, arguments.training_script)
    _require_file(parser, arguments.plan)
    with _launching(arguments) as launch:
        try:
            torchrun.run(arguments)
        finally:
            _say_if_unused(launch)
        return _CHECK_FAILED if launch.has_heard("check-failed") else os.EX_OK


def execute(argv: list[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="gradplan exec",
        usage="%(prog)s [options] -- COMMAND ...",
        description="Runs a command with gradplan in DDP's place, in every Python process that it "
        "starts.",
    )
    _add_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        parser.error("give a command, as in: gradplan exec -- accelerate launch train.py")
    _require_file(parser, arguments.plan)
    with _launching(arguments) as launch:
        try:
            status = run_child(command)
        except OSError as error:
            complain(error)
            sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN)
        _say_if_unused(launch)
        if status == os.EX_OK and launch.has_heard("check-failed"):
            status = _CHECK_FAILED
    exit_as(status)
