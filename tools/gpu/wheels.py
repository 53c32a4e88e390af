"""The Python packages that the demo and the jobs' tests import, as wheels."""

import importlib.metadata
import platform
import subprocess
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

# A host's own transformers may be too old for the demo, so ours goes along with all that it needs.
NEEDED = ("transformers", "peft")
_ON_THE_HOST = ("torch", "numpy")
_PLATFORMS = ("manylinux_2_28", "manylinux_2_17", "manylinux2014")


def pins(names: Iterable[str], python: str) -> list[str]:
    """These packages and all that they require under that Python, as installed here."""
    unread = [(name, "") for name in names]
    seen: set[tuple[str, str]] = set()
    while unread:
        name, extra = wanted = unread.pop()
        if wanted in seen or name in _ON_THE_HOST:
            continue
        seen.add(wanted)
        host = {"extra": extra, "python_version": python, "python_full_version": f"{python}.0"}
        for needed in map(Requirement, importlib.metadata.requires(name) or []):
            if needed.marker is None or needed.marker.evaluate(host):
                unread += [(canonicalize_name(needed.name), part) for part in ("", *needed.extras)]
    return sorted({f"{name}=={importlib.metadata.version(name)}" for name, _ in seen})


def download(folder: Path, python: str) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    command += ["--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    command += [f"--platform={name}_{platform.machine()}" for name in _PLATFORMS]
    subprocess.run([*command, f"--dest={folder}", *pins(NEEDED, python)], check=True)


def unpack(folder: Path, site: Path) -> list[str]:
    """Needs no pip. Returns the wheels that it left out, since they are for another Python."""
    usable, left_out = set(sys_tags()), []
    for wheel in sorted(folder.glob("*.whl")):
        if usable.isdisjoint(parse_wheel_filename(wheel.name)[3]):
            left_out.append(wheel.name)
        else:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    return left_out
