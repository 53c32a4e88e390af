"""Two network namespaces joined by a veth pair, whose speed can be set."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator

INTERFACE = "bench0"
# A smaller burst costs so much CPU that nothing overlaps.
_BURST_BYTES = 128 * 1024


def _run(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True)


@contextlib.contextmanager
def namespaces() -> Iterator[list[str] | None]:
    """Yields their names, or None where they cannot be made, as without root."""
    names = [f"gradplan-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                _run("ip", "netns", "add", name)
                cleanup.callback(_run, "ip", "netns", "delete", name)
            ends = [("name", INTERFACE, "netns", name) for name in names]
            _run("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1])
            for rank, name in enumerate(names):
                _run("ip", "-n", name, "address", "add", f"10.0.0.{rank + 1}/24", "dev", INTERFACE)
                _run("ip", "-n", name, "link", "set", INTERFACE, "up")
                _run("ip", "-n", name, "link", "set", "lo", "up")
        except (OSError, subprocess.CalledProcessError):
            usable = False
        else:
            usable = shutil.which("tc") is not None
        yield names if usable else None


def unshape() -> None:
    """Lifts the limit that an earlier run left, if any."""
    subprocess.run(["tc", "qdisc", "delete", "dev", INTERFACE, "root"], capture_output=True)


def shape(bytes_per_second: float) -> None:
    """Limits what this namespace sends."""
    rate = f"{int(bytes_per_second * 8)}bit"
    tbf = ("tbf", "rate", rate, "burst", str(_BURST_BYTES), "limit", str(64 * 2**20))
    _run("tc", "qdisc", "replace", "dev", INTERFACE, "root", *tbf)
