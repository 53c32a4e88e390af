"""Colour, progress and errors."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TextIO


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(text: str) -> None:
    """In UTF-8 whatever the locale, as the files are."""
    sys.stdout.buffer.write(text.encode(errors="replace"))


def complain(error: Exception) -> None:
    message = str(error).removeprefix("gradplan: ")
    if isinstance(error, OSError) and error.filename is not None:
        message = f"{error.filename}: {error.strerror}"
    message = "".join(c if c.isprintable() else " " for c in message)
    label = "\x1b[31merror:\x1b[0m" if has_colour(sys.stderr) else "error:"
    print(f"gradplan: {label} {message}", file=sys.stderr)


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """On a terminal, one line that counts the seconds and is gone afterwards.

    It gives a function that names the next activity. Without a terminal, each of those gets a line.
    """
    if not sys.stderr.isatty():
        yield lambda following: print(following, file=sys.stderr, flush=True)
        return
    start, done, activities = time.monotonic(), threading.Event(), [activity]

    def tick() -> None:
        line = ""
        while not done.wait(0.5):
            line = f"{activities[-1]} ({time.monotonic() - start:.0f} s)".ljust(len(line))
            print(line, end="\r", file=sys.stderr, flush=True)
        print(" " * len(line), end="\r", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield activities.append
    finally:
        done.set()
        ticker.join()
