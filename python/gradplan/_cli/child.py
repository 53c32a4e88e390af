"""Runs a command so that its caller can hardly tell that another process stands in between."""

import os
import resource
import signal
import sys
from signal import SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2
from typing import NoReturn

_PASSED_ON = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ


def run_child(command: list[str]) -> int:
    """Returns its exit status, or minus the signal that ended it."""
    signal.signal(SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, SIGCHLD})
    child = os.posix_spawnp(
        command[0], command, os.environ, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON
    )
    while True:
        received = signal.sigwaitinfo({*_PASSED_ON, SIGCHLD})
        if received.si_signo == SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        # A terminal sends its Ctrl-C to the child too, and a second would cut its clean-up short.
        elif received.si_pid != 0 or received.si_signo not in (SIGINT, SIGQUIT):
            os.kill(child, received.si_signo)


def exit_as(status: int) -> NoReturn:
    """Takes what `run_child` has returned."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It would replace the child's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    sys.exit(status)
