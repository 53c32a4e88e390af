"""Reads and writes plan and trace files."""

import os
import uuid
from pathlib import Path

PathLike = str | os.PathLike[str]


def read_text(path: PathLike) -> str:
    """Bytes that are not UTF-8 get through, for the parser to refuse with a line number."""
    return Path(path).read_text(encoding="utf-8", errors="replace")


def write_text(path: PathLike, text: str) -> None:
    """Replaces the file in one step, so that all ranks may write the same path at once."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        target.write_text(text, encoding="utf-8")
        return
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write '{path}': there is no folder '{target.parent}'")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
