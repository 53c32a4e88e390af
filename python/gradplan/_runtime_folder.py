"""Finds the compiled runtime for the installed torch.

Autograd has no stable ABI, so each release of torch needs a runtime of its own.
"""

import importlib.util
import re
import sys
from pathlib import Path

from gradplan import _build

_RUNTIMES = Path(_build.__file__).with_name("_runtimes")
_PREFIX = "torch-"


def torch_folder() -> Path | None:
    """Without importing torch, which is slow."""
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def _torch_release() -> str | None:
    """The builds of a release differ only in what follows the plus. A prerelease keeps all that."""
    folder = torch_folder()
    found = folder and re.search(r"__version__ = '(.+)'", (folder / "version.py").read_text())
    return re.sub(r"^([\d.]+)\+.*", r"\1", found[1]) if found else None


def runtime_folder() -> Path:
    release = _torch_release()
    if release and (folder := _RUNTIMES / f"{_PREFIX}{release}").is_dir():
        return folder
    known = [folder.name.removeprefix(_PREFIX) for folder in _RUNTIMES.iterdir()]
    known.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    raise ImportError(
        f"gradplan was built for torch {', '.join(known)}, but "
        f"{f'torch {release}' if release else 'no torch'} is installed. Run "
        f"`pip install torch=={known[-1]}`, or build gradplan for your torch with "
        "`pip install --no-cache-dir --no-deps --force-reinstall SOURCE`, where SOURCE is its "
        "folder or git URL."
    )


def load_runtime(name: str) -> None:
    """Puts the extension in the place of the module of this name."""
    (path,) = runtime_folder().glob("_native.*.so")
    importlib.import_module("torch")  # It loads the libraries that the extension needs.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    del sys.modules[name]
    sys.modules[name] = extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
