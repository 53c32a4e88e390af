"""Colour, progress and errors."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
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
def progress(activity: str) -> Iterator[None]:
    """On a terminal, one line that counts the seconds and is gone afterwards."""
    if not sys.stderr.isatty():
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def tick() -> None:
        line = ""
        while not done.wait(0.5):
            line = f"{activity} ({time.monotonic() - start:.0f} s)"
            print(line, end="\r", file=sys.stderr, flush=True)
        print(" " * len(line), end="\r", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
