"""Builds gradplan with CMake alone, into an environment that borrows this Python's packages.

The host's Python stays as it is, and tests find the programs beside the interpreter as usual.
"""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from tools.gpu import ROOT
from tools.gpu.shell import Failed, Shell

# Each compiler that reads torch's headers takes up to 2 GB.
_COMPILER_BYTES = 2e9


def python_in(folder: Path) -> Path:
    return folder / "env" / "bin" / "python"


def _jobs() -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    most = max(1, min(len(os.sched_getaffinity(0)), int(memory / _COMPILER_BYTES)))
    return os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(most)


def make_environment(folder: Path) -> Path:
    """Returns its site-packages, which comes before the host's."""
    prefix = python_in(folder).parents[1]
    venv.create(prefix, clear=True, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(prefix)}))
    # `system_site_packages` would miss those of a Python that is itself in an environment.
    borrowed = [*filter(None, sys.path), str(ROOT), str(ROOT / "tests")]
    (site / "host.pth").write_text("\n".join(borrowed) + "\n")
    return site


def build(kit: Path, folder: Path, shell: Shell) -> str:
    from tools.gpu import wheels  # It needs `packaging`, which is there only if pytest is.

    if not (kit / "llvm" / "LLVMConfig.cmake").is_file():
        raise Failed(f"There is no kit in {kit}. Run `make gpu-stage` elsewhere, and copy it here.")
    tree, jobs = folder / "cmake", _jobs()
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_INSTALL_RPATH": kit / "llvm" / "lib",
        "LLVM_DIR": kit / "llvm",
        "Python_EXECUTABLE": sys.executable,
        "GRADPLAN_PYTHON": True,
        "GRADPLAN_LIBRARY": False,
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    if shutil.which("ninja") and not (tree / "CMakeCache.txt").exists():
        options.append("-GNinja")
    shell.run("cmake", "-S", ROOT, "-B", tree, *options)
    shell.run("cmake", "--build", tree, "--parallel", jobs)

    site = make_environment(folder)
    shutil.copytree(ROOT / "python" / "gradplan", site / "gradplan")
    for component, prefix in (("python", site), ("programs", python_in(folder).parents[1])):
        shell.run("cmake", "--install", tree, "--component", component, "--prefix", prefix)
    left_out = wheels.unpack(kit / "wheels", site)
    shell.run(python_in(folder), "-c", "from gradplan import PlannedDataParallel")
    text = f"Built against the kit's LLVM, with up to {jobs} compiler(s) at once."
    if left_out:
        text += f" These wheels are for another Python, and were left out: {', '.join(left_out)}."
    return text
