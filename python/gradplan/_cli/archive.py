"""Starts the `gradplan-archive` that was built for the installed torch."""

import os
import signal
import sys

from gradplan._cli.terminal import complain
from gradplan._runtime_folder import runtime_folder, torch_folder


def main() -> None:
    try:
        program = runtime_folder() / "gradplan-archive"
    except ImportError as error:
        complain(error)
        sys.exit(2)
    # conda keeps what torch's libraries need in the environment's own folder.
    libraries = [f"{torch_folder()}/lib", os.environ.get("LD_LIBRARY_PATH"), f"{sys.prefix}/lib"]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and so would the program.
    os.execv(program, [program.name, *sys.argv[1:]])
