"""Collects the warnings of a block."""

import contextlib
import warnings


@contextlib.contextmanager
def warnings_with(text):
    """Yields a list that holds, afterwards, each warning that has the text in it."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if text in str(each.message)]
