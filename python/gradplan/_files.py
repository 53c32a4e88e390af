"""Reads and writes plan and trace files."""

import os
import uuid
from pathlib import Path

PathLike = str | os.PathLike[str]


# As in the parser, which would refuse a larger file only once all of it was in memory.
_LARGEST_BYTES = 2**30


def read_bytes(path: PathLike) -> bytes:
    content = bytearray()
    with Path(path).open("rb") as file:
        is_huge = os.fstat(file.fileno()).st_size > _LARGEST_BYTES
        # A pipe has no size, and `read` reserves all that it is asked for.
        while not is_huge and (chunk := file.read(2**20)):
            content += chunk
            is_huge = len(content) > _LARGEST_BYTES
    if is_huge:
        raise ValueError(f"gradplan: '{path}' is larger than the limit of 1 GiB")
    return bytes(content)


def read_text(path: PathLike) -> str:
    """Bytes that are not UTF-8 get through, for the parser to refuse with a line number."""
    return read_bytes(path).decode(errors="replace")


def require_writable(path: PathLike) -> None:
    """Call it before long work whose result goes there."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"cannot write '{path}': it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write '{path}': there is no folder '{target.parent}'")


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: PathLike, content: bytes) -> None:
    """Replaces the file in one step, so that all ranks may write the same path at once."""
    if Path(path).exists() and not Path(path).is_file():
        Path(path).write_bytes(content)
        return
    require_writable(path)
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
