"""`gradplan run`, most of whose arguments are torchrun's."""

import json
from pathlib import Path

from gradplan._cli import options


def run(argv: list[str]) -> None:
    from torch.distributed import run as torchrun

    parser = torchrun.get_args_parser()
    parser.prog = "gradplan run"
    parser.description = "Launches a script as torchrun does, with gradplan in DDP's place."
    ours = parser.add_argument_group("gradplan's own options")
    ours.add_argument("--plan", metavar="FILE", help="follow a saved plan from the first round")
    ours.add_argument("--strict", action="store_true", help="raise when a step leaves the plan")
    ours.add_argument(
        "--no-sync-unwrapped",
        action="store_true",
        help="as DDP does, skip a backward pass that no forward of the wrapper feeds",
    )
    options.add_memory_budget(ours)
    arguments = parser.parse_args(argv)
    if arguments.no_python:
        parser.error("--no-python leaves no Python to patch; call gradplan.patch() in the script")
    script = None if arguments.module else arguments.training_script
    for path in filter(None, [script, arguments.plan]):
        if not Path(path).exists():
            parser.exit(2, f"gradplan run: error: there is no file '{path}'\n")

    job = {
        "target": arguments.training_script,
        "is_module": arguments.module,
        "options": {
            "plan": arguments.plan and str(Path(arguments.plan).resolve()),
            "strict": arguments.strict,
            "sync_unwrapped": not arguments.no_sync_unwrapped,
            "memory_budget": arguments.memory_budget,
        },
    }
    arguments.training_script_args.insert(0, json.dumps(job))
    arguments.training_script, arguments.module, arguments.run_path = "gradplan._rank", True, False
    torchrun.run(arguments)
