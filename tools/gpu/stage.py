"""Packs what a GPU host lacks into one folder, which `make gpu-check` reads there."""

import argparse
import re
import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError
from pathlib import Path

from tools.gpu import KIT, ROOT, wheels
from tools.gpu.llvm_kit import stage_llvm

LIMIT_MB = 50


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def check_size(kit: Path) -> None:
    size = megabytes(kit)
    parts = ", ".join(f"{part.name} {megabytes(part):.1f}" for part in sorted(kit.iterdir()))
    print(f"The kit takes {size:.1f} MB ({parts}).")
    if size > LIMIT_MB:
        sys.exit(f"That is over the limit of {LIMIT_MB} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu.stage", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the host's version (default: 3.12)")
    parser.add_argument("--llvm-config", default="llvm-config", help="that of the LLVM to copy")
    arguments = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", arguments.python):
        parser.error(f"--python must be like 3.12, not '{arguments.python}'")
    if not shutil.which(arguments.llvm_config):
        parser.error(f"there is no {arguments.llvm_config}. Run `apt-get install llvm-dev`")

    shutil.rmtree(KIT, ignore_errors=True)
    try:
        stage_llvm(KIT / "llvm", arguments.llvm_config)
        wheels.download(KIT / "wheels", arguments.python)
    except (OSError, PackageNotFoundError, subprocess.CalledProcessError) as error:
        shutil.rmtree(KIT, ignore_errors=True)  # Half a kit would fail only on the host.
        sys.exit(f"Cannot make the kit: {error}")
    check_size(KIT)
    print(f"Copy this tree, with {KIT.relative_to(ROOT)}, to the host. Run `make gpu-check` there.")


if __name__ == "__main__":
    main()
