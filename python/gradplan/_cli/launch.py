"""`gradplan run` and `gradplan exec`, which start a job with gradplan in DDP's place."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

from gradplan._cli import options
from gradplan._cli.child import exit_as, run_child
from gradplan._cli.terminal import complain
from gradplan._launch.settings import Launch, current_launch
from gradplan._runtime_folder import runtime_folder

# As in a shell.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def _add_options(parser: argparse.ArgumentParser) -> None:
    ours = parser.add_argument_group("gradplan's own options", argument_default=argparse.SUPPRESS)
    ours.add_argument("--plan", metavar="FILE", help="follow a saved plan from the first round")
    ours.add_argument("--strict", action="store_true", help="raise when a step leaves the plan")
    ours.add_argument(
        "--no-sync-unwrapped",
        dest="sync_unwrapped",
        action="store_false",
        help="as DDP does, skip a backward pass that no forward of the wrapper feeds",
    )
    options.add_memory_budget(ours)
    options.add_remedies(ours)
    ours.add_argument(
        "--report", metavar="DIR", help="write the plan, its page, JSON and a timeline there"
    )
    ours.add_argument(
        "--check",
        metavar="N",
        type=options.count,
        help="in the first N rounds, check each gradient against a plain all-reduce, and the "
        "weights across ranks",
    )


def _require_file(parser: argparse.ArgumentParser, path: str) -> None:
    if Path(path).is_dir() or not Path(path).exists():
        parser.exit(2, f"{parser.prog}: error: there is no file {path!r}\n")


@contextlib.contextmanager
def _launching(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Iterator[Launch]:
    """The processes that start inside it get gradplan. An outer launcher's options count too."""
    outer = current_launch() or Launch()
    given = {name: value for name, value in vars(arguments).items() if name in asdict(outer)}
    if "plan" in given:
        _require_file(parser, arguments.plan)
    if "report" in given:
        Path(arguments.report).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=arguments.report).close()  # Better now than after the job.
    given |= {name: str(Path(given[name]).resolve()) for name in given.keys() & {"plan", "report"}}
    with tempfile.TemporaryDirectory(prefix="gradplan-") as mailbox:
        launch = replace(outer, **given, mailboxes=[mailbox, *outer.mailboxes])
        launch.export()
        yield launch


def _say_if_unused(launch: Launch) -> None:
    if launch.times_heard("wrapped") or launch.times_heard("budgeted"):
        return
    if launch.memory_budget:
        why = " or trained a model alone, so the memory budget did nothing here."
        why += " It does not apply under FSDP or DeepSpeed."
    else:
        why = ", so gradplan did nothing here."
        why += " Trainers build none for a single process, or under FSDP or DeepSpeed."
    print(f"gradplan: no process on this machine built a wrapper{why}", file=sys.stderr)


class CheckError(Exception):
    pass


def require_passed_check(launch: Launch) -> None:
    """The script's exit status is not enough, as it may catch a failure or never train."""
    if launch.times_heard("check-failed"):
        raise CheckError("--check failed, although the job went on")
    if launch.times_heard("check-begun") > launch.times_heard("check-ended"):
        raise CheckError("--check has no result, as a process ended abruptly before it gave one")
    if not launch.times_heard("check-passed"):
        raise CheckError("--check checked nothing, as no wrapper averaged any gradients here")


def run(argv: list[str]) -> int:
    runtime_folder()
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import record

    parser = torchrun.get_args_parser()
    parser.prog = "gradplan run"
    parser.description = "Launches a script as torchrun does, with gradplan in DDP's place."
    _add_options(parser)
    arguments = parser.parse_args(argv)
    is_path = not arguments.module and not arguments.no_python
    if is_path and not Path(arguments.training_script).is_dir():  # Python can run a folder.
        _require_file(parser, arguments.training_script)

    @record  # As torchrun's `main`, it writes a failure to TORCHELASTIC_ERROR_FILE.
    def main(launch: Launch) -> None:
        try:
            torchrun.run(arguments)
        finally:
            _say_if_unused(launch)
        if "check" in arguments:
            require_passed_check(launch)

    with _launching(parser, arguments) as launch:
        main(launch)
    return os.EX_OK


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
    with _launching(parser, arguments) as launch:
        try:
            status = run_child(command)
        except OSError as error:
            complain(error)
            sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN)
        _say_if_unused(launch)
        if status == os.EX_OK and "check" in arguments:
            require_passed_check(launch)
    exit_as(status)
