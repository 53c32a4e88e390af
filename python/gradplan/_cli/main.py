"""Parses the command line, and turns every failure into one message and an exit code."""

import argparse
import atexit
import gc
import os
import signal
import sys

from gradplan import _build
from gradplan._cli import commands, launch, options
from gradplan._cli.terminal import complain
from gradplan._models import BadInput

_CHECK_FAILED, _TROUBLE = 1, 2
_MODEL = """MODEL is one of:
  file.py:function, package.module:function
                    returns (model, step), where step(model) returns the loss
  NAME, FOLDER      a Hugging Face model, of which only config.json is needed
  ARCHIVE           a TorchScript file. It cannot carry Python's checkpoints: see --checkpoint
  TRACE             a file from --save-trace or save_trace(), or a plan to make again"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradplan",
        description="Plans data-parallel training: whether it fits, and when gradients are sent.",
    )
    parser.add_argument("--version", action="version", version=f"gradplan {_build.VERSION}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    subparsers.add_parser("run", help="launch a script as torchrun does, in DDP's place")
    subparsers.add_parser(
        "exec", help="run any command, such as accelerate launch, in the same way"
    )

    def command(name: str, summary: str, notes: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.\n\n{notes}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(command=getattr(commands, name))
        return subparser

    plan = command("plan", "say whether a job fits and plan it, with no GPU or weights", _MODEL)
    plan.add_argument("model", metavar="MODEL", nargs="?", help="default: that of --config")
    plan.add_argument("-o", "--output", metavar="FILE", help="write the plan, or with - print it")
    plan.add_argument("--save-trace", metavar="FILE", help="to plan again for another device")
    plan.add_argument("--json", action="store_true", help="answer as `explain --json` does")
    options.add_all(plan)

    fit = command("fit", "find the largest batch for each way to run a job", _MODEL)
    fit.add_argument("model", metavar="MODEL", nargs="?", help="default: that of --config")
    fit.add_argument("--json", action="store_true", help="for scripts")
    options.add_all(fit, searches=True)

    explain = command("explain", "say what a plan found and decided", "FILE is a plan or a trace.")
    explain.add_argument("file", metavar="FILE")
    form = explain.add_mutually_exclusive_group()
    form.add_argument("--all", action="store_true", help="list every segment and bucket")
    form.add_argument("--json", action="store_true", help="for scripts")
    form.add_argument(
        "--html", metavar="PAGE", nargs="?", const="-", help="write one self-contained page"
    )

    verify = command(
        "verify",
        "check a plan, and that it still fits a model",
        "Exits with 0 if it does, 1 if it is damaged or does not, and 2 on other trouble.\n"
        f"Give MODEL the options that it was planned with.\n\n{_MODEL}",
    )
    verify.add_argument("file", metavar="FILE")
    verify.add_argument("model", metavar="MODEL", nargs="?")
    options.add_all(verify)

    diff = command(
        "diff",
        "compare two plans in all but their times",
        "Exits with 0 if they are the same, 1 if they differ, and 2 on trouble.",
    )
    diff.add_argument("before", metavar="A")
    diff.add_argument("after", metavar="B")
    return parser


def main() -> None:
    launchers = {"run": launch.run, "exec": launch.execute}
    try:
        if launcher := launchers.get("".join(sys.argv[1:2])):
            status = launcher(sys.argv[2:])
        else:
            arguments = _parser().parse_args()
            status = arguments.command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except launch.CheckError as error:
        complain(error)
        status = _CHECK_FAILED
    except MemoryError:
        complain(BadInput("there is not enough memory for this input"))
        status = _TROUBLE
    except (BadInput, ImportError, ValueError, OSError) as error:
        complain(error)
        status = _TROUBLE
    sys.exit(status)


def run_as_program() -> None:
    """Taking torch and transformers apart takes seconds, and only a user's own code may need it."""
    status = None

    def leave() -> None:
        if isinstance(status, int) and "gradplan._models.function" not in sys.modules:
            sys.stderr.flush()
            os._exit(status)

    if sys.argv[1:2] in (["plan"], ["fit"], ["verify"]):
        atexit.register(leave)  # It runs after those that are registered later.
        # Imports make millions of lasting objects. Scanning those would take a fifth of the time.
        gc.set_threshold(2_000_000)
    try:
        main()
    except SystemExit as end:
        status = end.code
        sys.stdout.flush()
        raise
