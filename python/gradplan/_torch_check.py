"""Autograd has no stable ABI, so the extension must not load into another torch."""

import importlib.util
import re
import sys
from pathlib import Path


def _installed_version() -> str | None:
    """Without importing torch, which is slow."""
    if "torch" not in sys.modules:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            return None
        record = Path(spec.origin).with_name("version.py")
        found = record.is_file() and re.search(r"__version__ = ['\"](.+)['\"]", record.read_text())
        if found:
            return found[1]
    return str(importlib.import_module("torch").__version__)


def require_torch(built_for: str) -> None:
    installed = _installed_version()
    if installed != built_for:
        raise ImportError(
            f"gradplan was built for torch {built_for}, but "
            f"{f'torch {installed}' if installed else 'no torch'} is installed. Run "
            f"`pip install torch=={built_for.partition('+')[0]}`, or build gradplan again with "
            "`pip install --no-cache-dir --no-deps --force-reinstall SOURCE`, where SOURCE is its "
            "folder or git URL."
        )
