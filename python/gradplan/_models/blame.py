"""Turns what another's code raises into one line."""

import contextlib
import json
import traceback
from collections.abc import Iterator
from pathlib import Path

from gradplan._models import BadInput
from gradplan._runtime_folder import torch_folder

_LONGEST_REASON = 400
_LIBRARIES = f"{torch_folder()}/", f"{Path(__file__).parents[1]}/", "<"
_PLUMBING = "contextlib.py", "runpy.py"


def reason_of(error: BaseException) -> str:
    """Its first paragraph, since the first line often only announces the reason."""
    reason = " ".join(str(error).strip().partition("\n\n")[0].split())[:_LONGEST_REASON]
    if isinstance(error.__context__, json.JSONDecodeError):
        return f"{reason.removesuffix('.')}: {error.__context__}"
    return reason


def is_users(filename: str) -> bool:
    """Whether the code is the model's, and not torch's, ours or Python's own."""
    return not filename.startswith(_LIBRARIES) and Path(filename).name not in _PLUMBING


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]


def began_in(package: str, error: BaseException) -> bool:
    """Whether that package's code raised what `error` reports."""
    while isinstance(error, BadInput) and error.__context__:
        error = error.__context__
    return any(package in Path(frame.filename).parts for frame in _frames(error)[-1:])


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        frames = _frames(error)
        place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        kind = type(error).__name__
        raise BadInput(f"{culprit} raised {kind}{place}: {reason_of(error)}") from None
